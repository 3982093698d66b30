#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/backend.hpp"
#include "group/mesh.hpp"

namespace moeferry {

struct TrialSetup {
  /// Copies between the host and an arena after the work on the stream, and waits for that. Any thread.
  using Copy = std::function<void(void* to, const void* from, std::size_t bytes, Stream stream)>;

  Mesh& mesh;
  const Links& links;
  const ChunkLayout& chunks;  ///< Follows the arena that was made last.
  Copy copy;
  Seconds patience;
};

/// Collective. Sends known bytes through `gin`, both ways on every link, and checks them. If they arrive in
/// time on all ranks, the arena is zeroed again. Otherwise every rank halts its back end and `gin`, and
/// throws. A put may then still be on its way, so that arena must never be used.
void run_trial(const TrialSetup& setup, const std::shared_ptr<Backend>& backend,
               const std::shared_ptr<NetTransport>& gin);

}  // namespace moeferry
