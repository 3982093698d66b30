#include "memory/cuda_arena.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "memory/cuda_driver.hpp"
#include "memory/cuda_status.hpp"

namespace moeferry {
namespace {

/// A reference to physical memory, which lives until every process has dropped its references and mappings.
class Allocation {
 public:
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    if (handle != 0) CudaDriver::get().release(handle);
  }

  CUmemGenericAllocationHandle handle = 0;
};

class Mappings {
 public:
  Mappings(int device, std::size_t arena_bytes, int ranks)
      : device_(device), stride_(arena_bytes), ranks_(ranks) {
    driver_.check(driver_.reserve(&first_, stride_ * ranks_, 0, 0, 0), "reserve addresses for the arenas");
  }
  Mappings(const Mappings&) = delete;
  Mappings& operator=(const Mappings&) = delete;

  ~Mappings() {
    try {
      const OnDevice on_device(device_);
      const BesideCaptures beside_captures;
      // Unlike cudaFree, unmapping does not wait for the kernels that still read a view.
      log_cuda(cudaDeviceSynchronize(), "finish its work before an arena was freed");
      for (int rank = 0; rank < mapped_; ++rank) driver_.unmap(address(rank), stride_);
      driver_.unreserve(first_, stride_ * ranks_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without its device, the memory is gone already.
    }
  }

  void append(const Allocation& allocation) {
    const CUdeviceptr at = address(mapped_);
    // This also fails for an allocation that is smaller than the peer said.
    driver_.check(driver_.map(at, stride_, 0, allocation.handle, 0), "map an arena");
    const std::string doing = text("give GPU ", device_, " access to the memory of rank ", mapped_++,
                                   " (the ranks' GPUs need NVLink or PCIe peer access)");
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device_;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    driver_.check(driver_.set_access(at, stride_, &access, 1), doing.c_str());
  }

  CUdeviceptr address(int rank) const { return first_ + stride_ * rank; }

 private:
  const CudaDriver& driver_ = CudaDriver::get();
  int device_;
  std::size_t stride_;
  int ranks_;
  int mapped_ = 0;
  CUdeviceptr first_ = 0;
};

void check_device(int device) {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "count the GPUs");
  if (device < 0 || device >= count) {
    throw InvalidArgument(text("the device is cuda:", device, ", but this process sees ", count, " GPUs"));
  }
}

/// Rounds `bytes` up to what was allocated.
UniqueFd create_shareable(int device, std::size_t& bytes, Allocation& allocation) {
  const CudaDriver& driver = CudaDriver::get();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  std::size_t granule = 0;
  driver.check(driver.granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
               "find the page size");
  bytes = round_up(bytes, granule);
  driver.check(driver.create(&allocation.handle, bytes, &properties, 0),
               text("allocate an arena of ", bytes, " bytes").c_str());
  int fd = -1;
  driver.check(driver.export_handle(&fd, allocation.handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
               "export an arena");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd(fd);
}

}  // namespace

Arenas map_cuda_arenas(Mesh& mesh, int device, std::int64_t bytes) {
  auto stride = static_cast<std::size_t>(bytes);
  Allocation own;
  UniqueFd own_fd;
  cudaDeviceProp properties{};
  mesh.together([&] {
    check_device(device);
    const OnDevice on_device(device);
    // The driver calls below need this thread to have the device's context.
    check_cuda(cudaSetDevice(device), "select the exchange's device");
    check_cuda(cudaGetDeviceProperties(&properties, device), "describe the GPU");
    if (properties.major < 8) {
      throw InvalidArgument(text("cuda:", device, " has compute capability ", properties.major, ".",
                                 properties.minor, "; 8.0 or later is needed"));
    }
    own_fd = create_shareable(device, stride, own);
  });

  Arenas arenas;
  const std::vector<cudaUUID_t> gpus = mesh.all_gather(properties.uuid);
  arenas.ranks_on_device =
      static_cast<int>(std::count_if(gpus.begin(), gpus.end(), [&](const cudaUUID_t& gpu) {
        return std::memcmp(gpu.bytes, properties.uuid.bytes, sizeof(gpu.bytes)) == 0;
      }));

  const std::vector<UniqueFd> fds = mesh.share(own_fd.get());
  mesh.together([&] {
    const OnDevice on_device(device);
    const CudaDriver& driver = CudaDriver::get();
    const auto mappings = std::make_shared<Mappings>(device, stride, mesh.size());
    arenas.mappings = mappings;
    for (int rank = 0; rank < mesh.size(); ++rank) {
      Allocation imported;
      if (rank != mesh.rank()) {
        void* fd = reinterpret_cast<void*>(static_cast<std::uintptr_t>(fds[rank].get()));
        driver.check(
            driver.import_handle(&imported.handle, fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            text("import the arena of rank ", rank, " (its GPU must be visible to this process)").c_str());
      }
      mappings->append(rank == mesh.rank() ? own : imported);
      arenas.base.push_back(reinterpret_cast<std::byte*>(mappings->address(rank)));
    }
    const SideStream stream;
    check_cuda(cudaMemsetAsync(arenas.base[mesh.rank()], 0, stride, stream.get()), "clear the arena");
    stream.wait("clear the arena");
  });
  return arenas;
}

}  // namespace moeferry
