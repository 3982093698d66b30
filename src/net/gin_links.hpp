#pragma once

#include <vector>

#include "core/links.hpp"
#include "moeferry/topology.hpp"

namespace moeferry {

/// The ranks of other nodes with which one rank exchanges chunks: its carriers, and those that it carries.
/// Each link has signals of its own. They are scarce, so links are numbered densely at either end.
class GinLinks {
 public:
  struct Link {
    int peer;
    int here;   ///< The link's number at this rank.
    int there;  ///< The link's number at the peer.
  };

  static constexpr int kParities = 2;
  /// On each context, for the chunks of rounds. Trips have one more for each set of boxes, over all contexts.
  static constexpr int kRoundSignals = 2;

  /// An EFA card has this many for all its users.
  static constexpr int kSignalsOfACard = 512;

  GinLinks(const Topology& topology, int rank, bool maskable = false);

  /// The link to `peer`. Throws InvalidArgument if there is none.
  const Link& to(int peer) const;
  const std::vector<Link>& all() const noexcept { return links_; }

  // The functions below return the same on all ranks.

  /// The number of GIN contexts over which a large chunk is striped; even and odd rounds each have that many.
  /// A GPU may have a network card for each stripe.
  int stripes() const noexcept;
  int contexts() const noexcept { return kParities * stripes(); }
  int signals_per_context() const noexcept { return signals_with(contexts()); }
  /// False where their signals would not fit on an EFA card, unless masks need them.
  bool has_trips() const noexcept { return has_trips_; }
  int first_trip_signal() const noexcept { return kRoundSignals * most_links_; }
  /// Whether the two ranks of every link are a multiple of `stride` apart.
  bool follow_rails(int stride) const noexcept { return common_distance_ % stride == 0; }

 private:
  int signals_with(int contexts) const noexcept {
    return (kRoundSignals + (has_trips_ ? ceil_div(TripLayout::kSets, contexts) : 0)) * most_links_;
  }

  std::vector<Link> links_;
  int most_links_ = 0;
  int common_distance_ = 0;
  bool has_trips_ = true;
};

}  // namespace moeferry
