#include "cuda/resources.hpp"

#include <cstring>
#include <system_error>
#include <thread>

#include "memory/cuda_status.hpp"

namespace moeferry::gpu {

std::shared_ptr<Resources> Resources::create(const BackendSetup& setup) {
  const OnDevice on_device(setup.device.index);
  std::shared_ptr<Resources> made(new Resources(setup));
  const std::vector<std::int32_t>& table = setup.placement.words();
  const std::size_t table_bytes = table.size() * sizeof(std::int32_t);

  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, sizeof(Private) + table_bytes), "allocate the exchange's state");
  made->local = static_cast<Private*>(memory);
  made->placement = reinterpret_cast<std::int32_t*>(made->local + 1);
  const SideStream stream;
  check_cuda(cudaMemsetAsync(memory, 0, sizeof(Private), stream.get()), "clear the exchange's state");
  if (table_bytes > 0) {
    check_cuda(
        cudaMemcpyAsync(made->placement, table.data(), table_bytes, cudaMemcpyHostToDevice, stream.get()),
        "copy the placement");
  }
  stream.wait("set up the exchange's state");

  check_cuda(cudaHostAlloc(&memory, sizeof(Monitor), cudaHostAllocMapped | cudaHostAllocPortable),
             "allocate the exchange's status words");
  made->monitor = static_cast<Monitor*>(std::memset(memory, 0, sizeof(Monitor)));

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

void keep_alive_with(cudaGraph_t graph, const std::shared_ptr<Resources>& resources) {
  using Share = std::shared_ptr<Resources>;
  // CUDA calls this on a thread of its own, which may not call CUDA.
  const auto drop = [](void* share) {
    try {
      std::thread([share] { delete static_cast<Share*>(share); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a leak is the only safe way out.
    }
  };
  auto share = std::make_unique<Share>(resources);
  cudaUserObject_t object = nullptr;
  check_cuda(cudaUserObjectCreate(&object, share.get(), drop, 1, cudaUserObjectNoDestructorSync),
             "tie the exchange to a graph");
  share.release();  // NOLINT(bugprone-unused-return-value): `object` owns it now.
  const cudaError_t status = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (status != cudaSuccess) cudaUserObjectRelease(object);
  check_cuda(status, "tie the exchange to a graph");
}

}  // namespace moeferry::gpu
