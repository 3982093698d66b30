#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "core/backend.hpp"
#include "protocol/monitor.hpp"
#include "relay/leg.hpp"

namespace moeferry::gpu {

/// The memory that an exchange's kernels touch. A captured graph shares it, and can outlive the exchange.
class Resources {
 public:
  static std::shared_ptr<Resources> create(const BackendSetup& setup);
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  Private* local = nullptr;
  std::int32_t* placement = nullptr;
  Location* locations = nullptr;
  /// These two are pinned, and at the same address on the device.
  Monitor* monitor = nullptr;
  RoundRows* round_rows = nullptr;
  cudaMemPool_t pool = nullptr;

 private:
  explicit Resources(const BackendSetup& setup)
      : device_(setup.device.index), mappings_(setup.arenas.mappings) {}

  int device_;
  std::shared_ptr<void> mappings_;
};

}  // namespace moeferry::gpu
