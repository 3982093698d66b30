#include "core/links.hpp"

#include <algorithm>

namespace moeferry {
namespace {

int box_of(const Topology& topology, int source, int node) {
  const int carrier = topology.carrier(source, node);
  int box = 0;
  for (int other = 0; other < source; ++other) box += topology.carrier(other, node) == carrier ? 1 : 0;
  return box;
}

int size_of_node(const Topology& topology, int node) {
  return static_cast<int>(topology.ranks_of(node).size());
}

}  // namespace

Links::Links(const Topology& topology, int rank) {
  const int home = topology.node_of(rank);
  std::vector<std::int16_t> boxes_taken(topology.ranks());
  for (int source = 0; source < topology.ranks(); ++source) {
    const int carrier = topology.carrier(source, home);
    locations.push_back({static_cast<std::int16_t>(topology.node_of(source)),
                         static_cast<std::int16_t>(topology.rail_of(source)),
                         static_cast<std::int16_t>(carrier), boxes_taken[carrier]++});
    const bool is_rail = source < size_of_node(topology, home);
    locations.back().on_rail = static_cast<std::int16_t>(is_rail ? topology.ranks_of(home)[source] : rank);
    if (carrier == rank && source != rank) sources.push_back({source, locations.back().box, home});
  }
  for (int node = 0; node < topology.nodes(); ++node) {
    if (node != home) carriers.push_back({topology.carrier(rank, node), node, box_of(topology, rank, node)});
  }
  for (const NodeLink& link : carriers)
    locations[link.peer].box_there = static_cast<std::int16_t>(link.peer_box);
}

int most_carried(const Topology& topology) {
  int smallest = topology.ranks();
  for (int node = 0; node < topology.nodes(); ++node)
    smallest = std::min(smallest, size_of_node(topology, node));
  int sources = 0;
  for (int node = 0; node < topology.nodes(); ++node)
    sources += ceil_div(size_of_node(topology, node), smallest);
  return sources;
}

int largest_node(const Topology& topology) {
  int largest = 0;
  for (int node = 0; node < topology.nodes(); ++node)
    largest = std::max(largest, size_of_node(topology, node));
  return largest;
}

}  // namespace moeferry
