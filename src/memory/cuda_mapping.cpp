#include "memory/cuda_mapping.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/text.hpp"
#include "system/wire.hpp"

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

Allocation::Allocation(int device, std::size_t bytes, Sharing sharing, bool for_network)
    : by_fabric_(sharing == Sharing::kByFabric) {
  CUmemAllocationProp properties = shareable_on(device);
  if (by_fabric_) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
  properties.allocFlags.gpuDirectRDMACapable = for_network && has_gpudirect_rdma(device) ? 1 : 0;
  driver_.check(driver_.create(&handle_, bytes, &properties, 0),
                text("allocate ", bytes, " bytes that ",
                     by_fabric_ ? "other machines can map, which takes an IMEX channel" : "peers can map")
                    .c_str());
}

Allocation::Allocation(int device, std::size_t bytes, Where where) : is_private_(true) {
  CUmemAllocationProp properties = shareable_on(device);
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
  if (where == Where::kHost) {
    driver_.check(driver_.attribute(&numa_node_, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device),
                  "find the host memory next to the GPU");
    // A machine without NUMA reports -1.
    numa_node_ = std::max(numa_node_, 0);
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    properties.location.id = numa_node_;
  }
  driver_.check(driver_.create(&handle_, bytes, &properties, 0), text("allocate ", bytes, " bytes").c_str());
}

Allocation::Allocation(const MemoryHandle& exported) : by_fabric_(!exported.descriptor) {
  if (by_fabric_) {
    std::optional<CUmemFabricHandle> fabric = from_bytes<CUmemFabricHandle>(exported.fabric);
    if (!fabric) throw SystemError("a peer's fabric handle has the wrong size");
    driver_.check(driver_.import_handle(&handle_, &*fabric, CU_MEM_HANDLE_TYPE_FABRIC),
                  "import a peer's fabric handle, which takes the same IMEX channel on both machines");
    return;
  }
  void* fd = reinterpret_cast<void*>(static_cast<std::uintptr_t>(exported.descriptor.get()));
  driver_.check(driver_.import_handle(&handle_, fd, kHandleType),
                "import a peer's memory, whose GPU must be visible to this process");
}

Allocation::~Allocation() { driver_.release(handle_); }

MemoryHandle Allocation::exported() const {
  if (by_fabric_) {
    CUmemFabricHandle fabric{};
    driver_.check(driver_.export_handle(&fabric, handle_, CU_MEM_HANDLE_TYPE_FABRIC, 0),
                  "export a fabric handle, which takes an IMEX channel");
    return {.fabric = bytes_of(fabric)};
  }
  int fd = -1;
  driver_.check(driver_.export_handle(&fd, handle_, kHandleType, 0), "export memory to the peers");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return {.descriptor = UniqueFd(fd)};
}

Mappings::Mappings(int device, std::size_t stride, int ranks)
    : device_(device), stride_(stride), mapped_(ranks) {
  driver_.check(driver_.reserve(&first_, stride * ranks, granule_of(device), 0, 0),
                text("reserve addresses for ", ranks, " times ", stride, " bytes").c_str());
}

Mappings::~Mappings() {
  for (std::size_t rank = 0; rank < mapped_.size(); ++rank) {
    for (const ByteRange& part : mapped_[rank])
      driver_.unmap(first_ + stride_ * rank + part.begin, part.size());
  }
  driver_.unreserve(first_, stride_ * mapped_.size());
}

std::byte* Mappings::map(int rank, const Allocation& allocation) {
  map(rank, {0, static_cast<std::int64_t>(stride_)}, allocation);
  return place_of(rank);
}

void Mappings::map(int rank, ByteRange part, const Allocation& allocation) {
  const CUdeviceptr address = first_ + stride_ * rank + part.begin;
  // This also fails for an allocation that is smaller than the peer said.
  driver_.check(driver_.map(address, part.size(), 0, allocation.handle(), 0),
                text("map the memory of rank ", rank).c_str());
  mapped_[rank].push_back(part);
  const auto allow = [&](CUmemLocationType kind, int id) {
    CUmemAccessDesc access{};
    access.location.type = kind;
    access.location.id = id;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return driver_.set_access(address, part.size(), &access, 1);
  };
  driver_.check(allow(CU_MEM_LOCATION_TYPE_DEVICE, device_),
                text("give GPU ", device_, " peer access to the memory of rank ", rank).c_str());
  // The driver may let the CPU make a copy that has host memory on both sides.
  if (allocation.numa_node() >= 0)
    driver_.check(allow(CU_MEM_LOCATION_TYPE_HOST_NUMA, allocation.numa_node()), "map memory on the host");
}

void Mappings::unmap(int rank) {
  for (std::vector<ByteRange>& parts = mapped_[rank]; !parts.empty(); parts.pop_back()) {
    driver_.check(driver_.unmap(first_ + stride_ * rank + parts.back().begin, parts.back().size()),
                  text("unmap the memory of rank ", rank).c_str());
  }
}

}  // namespace moeferry
