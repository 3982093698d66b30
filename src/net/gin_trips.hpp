#pragma once

#include <memory>

#include "core/net_transport.hpp"
#include "memory/cuda_scopes.hpp"
#include "net/gin_links.hpp"
#include "net/gin_puts.hpp"

namespace moeferry::gin {

/// What trips need of the GIN transport: their kernels, loaded, and a GinPuts on the device. Make it while
/// its device is selected.
class TripPort {
 public:
  TripPort(int device, const Port& port, const GinLinks& links);

  Puts puts() const noexcept;
  /// As NetTransport::flush_puts().
  void flush();

 private:
  int device_;
  SideStream stream_;
  /// Ends the flush kernel with NCCL 2.30, whose flush has no timeout. Pinned.
  std::shared_ptr<std::uint32_t> gives_up_;
  std::shared_ptr<gpu::GinPuts> puts_;
};

}  // namespace moeferry::gin
