#pragma once

#include <vector>

#include "group/endpoint.hpp"
#include "group/mesh.hpp"

namespace moeferry {

struct Survivors {
  /// Their ranks in the old mesh, ascending, and their cards for the new one.
  std::vector<int> ranks;
  std::vector<Card> cards;
};

/// Agrees with the other ranks that call this on who is left.
///
/// Ranks that died or left are dropped at once, ranks that the mesh's fault blames after a short grace, and
/// other silent ones at the deadline. A silent rank may still be alive, so only a majority can drop it; else
/// this throws PeerTimeout, as it does on a rank that was dropped. Keep `mesh` until the new one is linked.
Survivors vote(Mesh& mesh, const Card& mine, const WaitLimits& limits);

}  // namespace moeferry
