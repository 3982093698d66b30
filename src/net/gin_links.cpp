#include "net/gin_links.hpp"

#include <algorithm>
#include <numeric>

#include "core/text.hpp"
#include "moeferry/error.hpp"

namespace moeferry {
namespace {

/// For each rank, the ranks that it has links with, ascending.
std::vector<std::vector<int>> list_peers(const Topology& topology) {
  std::vector<std::vector<int>> peers(topology.ranks());
  for (int source = 0; source < topology.ranks(); ++source) {
    for (int node = 0; node < topology.nodes(); ++node) {
      if (node == topology.node_of(source)) continue;
      const int carrier = topology.carrier(source, node);
      peers[source].push_back(carrier);
      peers[carrier].push_back(source);
    }
  }
  for (std::vector<int>& list : peers) {
    std::ranges::sort(list);
    list.erase(std::unique(list.begin(), list.end()), list.end());
  }
  return peers;
}

}  // namespace

GinLinks::GinLinks(const Topology& topology, int rank, bool maskable) {
  const std::vector<std::vector<int>> peers = list_peers(topology);
  for (const int peer : peers[rank]) {
    const auto there = std::ranges::lower_bound(peers[peer], rank) - peers[peer].begin();
    links_.push_back({peer, static_cast<int>(links_.size()), static_cast<int>(there)});
  }
  for (int one = 0; one < topology.ranks(); ++one) {
    most_links_ = std::max(most_links_, static_cast<int>(peers[one].size()));
    for (const int other : peers[one]) common_distance_ = std::gcd(common_distance_, one - other);
  }
  has_trips_ = maskable || contexts() * signals_per_context() <= kSignalsOfACard;
}

const GinLinks::Link& GinLinks::to(int peer) const {
  const auto link = std::ranges::lower_bound(links_, peer, {}, &Link::peer);
  if (link == links_.end() || link->peer != peer) {
    throw InvalidArgument(text("rank ", peer, " neither carries this rank's tokens nor is carried by it"));
  }
  return *link;
}

int GinLinks::stripes() const noexcept {
  // The process may have other uses for some of the card's.
  constexpr int kSignalBudget = kSignalsOfACard / 2;
  return 2 * kParities * signals_with(2 * kParities) <= kSignalBudget ? 2 : 1;
}

}  // namespace moeferry
