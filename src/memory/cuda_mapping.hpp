#pragma once

// CUDA's virtual memory API. Everything here runs under an InContext of its device.

#include <cstddef>
#include <vector>

#include "memory/cuda_driver.hpp"
#include "memory/cuda_scopes.hpp"
#include "system/unique_fd.hpp"

namespace moeferry {

/// As OnDevice, and also binds the device's context to the thread, which the driver API does not do itself.
class InContext {
 public:
  explicit InContext(int device) : on_device_(device) {
    check_cuda(cudaSetDevice(device), "select the exchange's device");
  }

 private:
  OnDevice on_device_;
};

bool has_gpudirect_rdma(int device);

/// Sizes of allocations and mappings on `device` are multiples of this.
std::size_t granule_of(int device);

/// A reference to physical memory, which lives until every process has dropped its references and mappings.
class Allocation {
 public:
  /// `for_network` lets a network card reach it, if the device can.
  Allocation(int device, std::size_t bytes, bool for_network);
  explicit Allocation(const UniqueFd& exported);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  UniqueFd exported() const;
  CUmemGenericAllocationHandle handle() const noexcept { return handle_; }

 private:
  const CudaDriver& driver_ = CudaDriver::get();
  CUmemGenericAllocationHandle handle_ = 0;
};

/// A range of addresses with a place for each rank. Destroying it does not wait for work that uses them.
class Mappings {
 public:
  Mappings(int device, std::size_t stride, int ranks);
  Mappings(const Mappings&) = delete;
  Mappings& operator=(const Mappings&) = delete;
  ~Mappings();

  /// Lets the device read and write `allocation` at the place of `rank`.
  std::byte* map(int rank, const Allocation& allocation);

 private:
  const CudaDriver& driver_ = CudaDriver::get();
  int device_;
  std::size_t stride_;
  int ranks_;
  CUdeviceptr first_ = 0;
  std::vector<CUdeviceptr> mapped_;
};

}  // namespace moeferry
