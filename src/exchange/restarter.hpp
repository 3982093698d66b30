#pragma once

#include <string>

#include "core/hop.hpp"
#include "exchange/standing.hpp"
#include "group/mesh.hpp"

namespace moeferry {

/// Keeps this rank's status up to date, and restarts the hop once every rank has said that it is stranded.
/// Before that, a restart could cut off the greetings from which a slower rank learns that the call failed.
class Restarter {
 public:
  /// Throws what the hop throws.
  void advance(Mesh& mesh, Hop& hop, const Standing& mine);
  /// Until the restart, an engine complains of parcels that do not pair up, and of peers that restart first.
  bool awaits_peers(const Standing& mine) const { return begun_ < mine.stranded; }

 private:
  Word told_ = 0;
  Word begun_ = 0;
  std::string invitation_;
};

}  // namespace moeferry
