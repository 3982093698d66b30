#include "memory/cuda_mapping.hpp"

#include <fcntl.h>

#include <cstdint>

#include "core/text.hpp"

namespace moeferry {
namespace {

constexpr CUmemAllocationHandleType kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp shareable_on(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kHandleType;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  return properties;
}

}  // namespace

bool has_gpudirect_rdma(int device) {
  int supported = 0;
  return CudaDriver::get().attribute(&supported, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                                     device) == CUDA_SUCCESS &&
         supported != 0;
}

std::size_t granule_of(int device) {
  const CudaDriver& driver = CudaDriver::get();
  const CUmemAllocationProp properties = shareable_on(device);
  std::size_t granule = 0;
  // NCCL registers only memory that has the recommended granularity.
  driver.check(driver.granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
               "find the page size");
  return granule;
}

Allocation::Allocation(int device, std::size_t bytes, bool for_network) {
  CUmemAllocationProp properties = shareable_on(device);
  properties.allocFlags.gpuDirectRDMACapable = for_network && has_gpudirect_rdma(device) ? 1 : 0;
  driver_.check(driver_.create(&handle_, bytes, &properties, 0),
                text("allocate ", bytes, " bytes that peers can map").c_str());
}

Allocation::Allocation(const UniqueFd& exported) {
  void* fd = reinterpret_cast<void*>(static_cast<std::uintptr_t>(exported.get()));
  driver_.check(driver_.import_handle(&handle_, fd, kHandleType),
                "import a peer's memory, whose GPU must be visible to this process");
}

Allocation::~Allocation() { driver_.release(handle_); }

UniqueFd Allocation::exported() const {
  int fd = -1;
  driver_.check(driver_.export_handle(&fd, handle_, kHandleType, 0), "export memory to the peers");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd(fd);
}

Mappings::Mappings(int device, std::size_t stride, int ranks)
    : device_(device), stride_(stride), ranks_(ranks) {
  mapped_.reserve(ranks);
  driver_.check(driver_.reserve(&first_, stride * ranks, granule_of(device), 0, 0),
                text("reserve addresses for ", ranks, " times ", stride, " bytes").c_str());
}

Mappings::~Mappings() {
  for (const CUdeviceptr address : mapped_) driver_.unmap(address, stride_);
  driver_.unreserve(first_, stride_ * ranks_);
}

std::byte* Mappings::map(int rank, const Allocation& allocation) {
  const CUdeviceptr address = first_ + stride_ * rank;
  // This also fails for an allocation that is smaller than the peer said.
  driver_.check(driver_.map(address, stride_, 0, allocation.handle(), 0),
                text("map the memory of rank ", rank).c_str());
  mapped_.push_back(address);
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device_;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  driver_.check(driver_.set_access(address, stride_, &access, 1),
                text("give GPU ", device_, " peer access to the memory of rank ", rank).c_str());
  return reinterpret_cast<std::byte*>(address);
}

}  // namespace moeferry
