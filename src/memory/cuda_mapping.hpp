#pragma once

// CUDA's virtual memory API. Everything here runs under an InContext of its device.

#include <cstddef>
#include <vector>

#include "memory/address_space.hpp"
#include "memory/cuda_driver.hpp"
#include "memory/cuda_scopes.hpp"

namespace moeferry {

/// As OnDevice, and also binds the device's context to the thread, which the driver API does not do itself.
class InContext {
 public:
  explicit InContext(int device) : on_device_(device) {
    check_cuda(cudaSetDevice(device), "select the exchange's device");
  }

 private:
  OnDevice on_device_;
  BesideCaptures beside_captures_;
};

bool has_gpudirect_rdma(int device);

/// Sizes of allocations and mappings on `device` are multiples of this.
std::size_t granule_of(int device);

class Allocation final : public Physical {
 public:
  enum class Where { kDevice, kHost };

  /// Memory that peers can import. `for_network` lets a network card reach it, if the device can.
  Allocation(int device, std::size_t bytes, Sharing sharing, bool for_network);
  /// Private memory, on `device` or on the host next to it.
  Allocation(int device, std::size_t bytes, Where where);
  explicit Allocation(const MemoryHandle& exported);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() override;

  MemoryHandle exported() const;
  CUmemGenericAllocationHandle handle() const noexcept { return handle_; }
  bool is_private() const noexcept { return is_private_; }
  bool takes_device_memory() const noexcept override { return numa_node_ < 0; }
  /// Where on the host it lies; -1 if it is on a GPU.
  int numa_node() const noexcept { return numa_node_; }

 private:
  const CudaDriver& driver_ = CudaDriver::get();
  CUmemGenericAllocationHandle handle_ = 0;
  bool by_fabric_ = false;
  bool is_private_ = false;
  int numa_node_ = -1;
};

/// A range of addresses with a place for each rank. Destroying it does not wait for work that uses them.
class Mappings {
 public:
  Mappings(int device, std::size_t stride, int ranks);
  Mappings(const Mappings&) = delete;
  Mappings& operator=(const Mappings&) = delete;
  ~Mappings();

  std::byte* place_of(int rank) const noexcept {
    return reinterpret_cast<std::byte*>(first_ + stride_ * rank);
  }
  /// Lets the device read and write all of `allocation` at the place of `rank`, or at a part of it.
  std::byte* map(int rank, const Allocation& allocation);
  void map(int rank, ByteRange part, const Allocation& allocation);
  /// Unmaps all that is mapped at the place of `rank`.
  void unmap(int rank);

 private:
  const CudaDriver& driver_ = CudaDriver::get();
  int device_;
  std::size_t stride_;
  CUdeviceptr first_ = 0;
  std::vector<std::vector<ByteRange>> mapped_;  ///< By rank.
};

}  // namespace moeferry
