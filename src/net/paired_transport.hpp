#pragma once

#include <memory>

#include "core/net_transport.hpp"

namespace moeferry {

/// Sends counted batches over `nccl` and all others over `gin`. Notify messages are never counted, so they
/// arrive even if ranks disagree about the host wait. Counted batches are never stranded, so nothing
/// restarts.
std::shared_ptr<NetTransport> pair_transports(std::shared_ptr<NetTransport> gin,
                                              std::shared_ptr<NetTransport> nccl);

}  // namespace moeferry
