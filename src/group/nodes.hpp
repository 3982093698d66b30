#pragma once

// Which ranks form a node, and what joins the nodes. All ranks decide this alike, from the same facts.

#include <string>
#include <vector>

#include "moeferry/topology.hpp"
#include "moeferry/types.hpp"

namespace moeferry {

/// What one rank found when it tried to map its peers' memory.
struct Reach {
  /// For each peer, whether this rank can use its memory.
  std::vector<bool> maps;
  /// The reason for the first mapping that failed.
  std::string obstacle;
};

struct Site {
  /// A label for each rank, equal for ranks that can hand each other descriptors.
  std::vector<int> machines;
  /// What each rank can map. Empty if all ranks of a machine map each other.
  std::vector<Reach> reach;
  /// The same by fabric handle. Empty if that was not tried.
  std::vector<Reach> fabric;
  /// With `fabric`: a label for each rank, equal for ranks that NVLink should join; or -1.
  std::vector<int> domains;
  DeviceKind device = DeviceKind::kCpu;
  /// The ranks whose group has no Network.
  std::vector<int> without_network;
};

/// Takes MOEFERRY_TRANSPORT for kAuto. Throws InvalidArgument if `device` has no such transport.
Transport resolve_transport(Transport given, DeviceKind device);

/// Machines whose ranks all map each other by fabric handle are one node. Any other rank joins the first node
/// of its machine whose ranks it maps and is mapped by, or else founds one.
/// Throws InvalidArgument if that cannot give what the resolved `demand` or `maskable` needs.
Topology choose_topology(const Site& site, Transport demand, bool maskable);

/// Why `topology` splits the machine of `rank` into several nodes. Empty if it does not, or if `rank` is not
/// that machine's lowest.
std::string why_machine_splits(const Site& site, const Topology& topology, int rank);
/// Why `topology` keeps machines of one NVLink domain apart. Empty if it does not.
std::string why_domain_splits(const Site& site, const Topology& topology);
bool joins_machines(const Site& site, const Topology& topology);

}  // namespace moeferry
