#include "cuda/resources.hpp"

#include <cstring>

#include "memory/cuda_scopes.hpp"

namespace moeferry::gpu {

std::shared_ptr<Resources> Resources::create(const BackendSetup& setup) {
  const OnDevice on_device(setup.device.index);
  std::shared_ptr<Resources> made(new Resources(setup));
  const std::vector<Location> locations = Links(setup.topology, setup.rank).locations;
  const std::vector<std::int32_t>& table = setup.placement.words();
  const std::size_t location_bytes = locations.size() * sizeof(Location);
  const std::size_t table_bytes = table.size() * sizeof(std::int32_t);

  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, sizeof(Private) + location_bytes + table_bytes),
             "allocate the exchange's state");
  made->local = static_cast<Private*>(memory);
  made->locations = reinterpret_cast<Location*>(made->local + 1);
  made->placement = reinterpret_cast<std::int32_t*>(made->locations + locations.size());
  const SideStream stream;
  const auto upload = [&](void* to, const void* from, std::size_t bytes) {
    if (bytes == 0) return;
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream.get()),
               "copy the exchange's tables");
  };
  check_cuda(cudaMemsetAsync(memory, 0, sizeof(Private), stream.get()), "clear the exchange's state");
  upload(made->locations, locations.data(), location_bytes);
  upload(made->placement, table.data(), table_bytes);
  stream.wait("set up the exchange's state");

  const std::size_t pinned_bytes = sizeof(Monitor) + most_carried(setup.topology) * sizeof(RoundRows);
  check_cuda(cudaHostAlloc(&memory, pinned_bytes, cudaHostAllocMapped | cudaHostAllocPortable),
             "allocate the exchange's status words");
  made->monitor = static_cast<Monitor*>(std::memset(memory, 0, pinned_bytes));
  made->round_rows = reinterpret_cast<RoundRows*>(made->monitor + 1);

  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location.type = cudaMemLocationTypeDevice;
  pool.location.id = setup.device.index;
  check_cuda(cudaMemPoolCreate(&made->pool, &pool), "create a memory pool");
  // By default a pool returns its memory at every synchronisation, and each call would map it anew.
  std::uint64_t keep = UINT64_MAX;
  check_cuda(cudaMemPoolSetAttribute(made->pool, cudaMemPoolAttrReleaseThreshold, &keep),
             "set up a memory pool");
  return made;
}

Resources::~Resources() {
  try {
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    log_cuda(cudaFree(local), "free the exchange's state");
    log_cuda(cudaFreeHost(monitor), "free the exchange's status words");
    if (pool) log_cuda(cudaMemPoolDestroy(pool), "destroy a memory pool");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without its device, the memory is gone already.
  }
}

}  // namespace moeferry::gpu
