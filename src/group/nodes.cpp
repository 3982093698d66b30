#include "group/nodes.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

constexpr std::array kTransports{Transport::kAuto, Transport::kMemory, Transport::kNccl, Transport::kGin,
                                 Transport::kHost};

Transport transport_of_environment() {
  const std::string name = environment("MOEFERRY_TRANSPORT");
  if (name.empty()) return Transport::kAuto;
  for (const Transport transport : kTransports) {
    if (name == name_of(transport)) return transport;
  }
  throw InvalidArgument(
      text("MOEFERRY_TRANSPORT is \"", name, "\"; it must be auto, memory, nccl, gin or host"));
}

/// Why one of two ranks cannot map the other; empty if both can.
std::string what_blocks(const std::vector<Reach>& reach, int a, int b) {
  if (reach[a].maps[b] && reach[b].maps[a]) return {};
  if (reach[a].maps[b] || (reach[a].obstacle.empty() && !reach[b].maps[a])) std::swap(a, b);
  // Only a rank that is in another domain is not even tried.
  const std::string& obstacle = reach[a].obstacle.empty() ? reach[b].obstacle : reach[a].obstacle;
  return text("rank ", a, " cannot map the memory of rank ", b, " (",
              obstacle.empty() ? "they differ in NVLink domain or node name" : obstacle, ")");
}

/// Why `ranks` cannot all share by fabric handle; empty if they can.
std::string what_blocks_fabric(const Site& site, const std::vector<int>& ranks) {
  for (const int a : ranks) {
    for (const int b : ranks) {
      if (!site.fabric[a].maps[b]) return what_blocks(site.fabric, a, b);
    }
  }
  return {};
}

/// Why ranks `a` and `b` cannot share a node; empty if they can, or if only a third machine is in the way.
std::string what_separates(const Site& site, int a, int b) {
  if (site.machines[a] == site.machines[b]) return site.reach.empty() ? "" : what_blocks(site.reach, a, b);
  std::string apart = text("ranks ", a, " and ", b, " differ in machine, network namespace or node name");
  if (site.fabric.empty()) return apart;
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(site.machines); ++rank) {
    if (site.machines[rank] == site.machines[a] || site.machines[rank] == site.machines[b])
      ranks.push_back(rank);
  }
  const std::string obstacle = what_blocks_fabric(site, ranks);
  return obstacle.empty() ? "" : text(apart, ", and by fabric handle ", obstacle);
}

/// The nodes of several machines. A machine joins whole, so that the fabric never parts ranks that would
/// otherwise share a node.
std::vector<std::vector<int>> join_machines(const Site& site) {
  std::vector<std::vector<int>> nodes;
  const Topology machines(site.machines);
  for (int machine = 0; machine < machines.nodes() && !site.fabric.empty(); ++machine) {
    const std::vector<int>& ranks = machines.ranks_of(machine);
    const auto all_map = [&](const std::vector<int>& from, const std::vector<int>& to) {
      return std::ranges::all_of(from, [&](int a) {
        return std::ranges::all_of(to, [&](int b) { return site.fabric[a].maps[b]; });
      });
    };
    if (!all_map(ranks, ranks)) continue;
    auto home = std::ranges::find_if(
        nodes, [&](const std::vector<int>& node) { return all_map(node, ranks) && all_map(ranks, node); });
    if (home == nodes.end()) home = nodes.emplace(home);
    home->insert(home->end(), ranks.begin(), ranks.end());
  }
  std::erase_if(nodes, [&](const std::vector<int>& node) {
    return site.machines[node.front()] == site.machines[node.back()];
  });
  return nodes;
}

/// Labels each rank with the lowest rank of its node.
std::vector<int> find_cliques(const Site& site) {
  std::vector<int> labels(site.machines.size(), -1);
  for (const std::vector<int>& node : join_machines(site)) {
    for (const int rank : node) labels[rank] = node.front();
  }
  std::vector<std::vector<int>> cliques;
  for (int rank = 0; rank < std::ssize(site.machines); ++rank) {
    if (labels[rank] >= 0) continue;
    auto home = std::ranges::find_if(cliques, [&](const std::vector<int>& clique) {
      return site.machines[clique.front()] == site.machines[rank] &&
             std::ranges::all_of(clique,
                                 [&](int member) { return what_separates(site, member, rank).empty(); });
    });
    if (home == cliques.end()) home = cliques.emplace(home);
    home->push_back(rank);
    labels[rank] = home->front();
  }
  return labels;
}

/// Throws unless all ranks that share a node in `wanted` also share one in `found`.
void require_together(const Site& site, const Topology& found, const Topology& wanted,
                      const std::string& need) {
  std::vector<int> apart;
  std::string reason;
  for (int rank = 0; rank < found.ranks(); ++rank) {
    const int home = found.node_of(wanted.ranks_of(wanted.node_of(rank)).front());
    if (found.node_of(rank) == home) continue;
    apart.push_back(rank);
    for (const int member : found.ranks_of(home)) {
      if (reason.empty()) reason = what_separates(site, member, rank);
    }
  }
  if (!apart.empty()) throw InvalidArgument(text(need, ", but ", reason), apart);
}

}  // namespace

Transport resolve_transport(Transport given, DeviceKind device) {
  if (std::ranges::count(kTransports, given) == 0) {
    throw InvalidArgument(text("transport is ", static_cast<int>(given), ", which names no transport"));
  }
  const Transport transport = given == Transport::kAuto ? transport_of_environment() : given;
  const bool on_cpu = device == DeviceKind::kCpu;
  if (on_cpu ? transport == Transport::kNccl || transport == Transport::kGin
             : transport == Transport::kHost) {
    throw InvalidArgument(text(given == Transport::kAuto ? "MOEFERRY_TRANSPORT" : "transport", " is ",
                               transport,
                               on_cpu ? ", which needs GPUs; CPU ranks take auto, memory or host"
                                      : ", which is for CPU ranks; GPUs take auto, memory, nccl or gin"));
  }
  return transport;
}

std::string why_machine_splits(const Site& site, const Topology& topology, int rank) {
  const Topology machines(site.machines);
  const std::vector<int>& mates = machines.ranks_of(machines.node_of(rank));
  if (rank != mates.front()) return {};
  for (const int mate : mates) {
    if (topology.node_of(mate) == topology.node_of(rank)) continue;
    for (const int member : topology.ranks_of(topology.node_of(rank))) {
      if (std::string reason = what_separates(site, member, mate); !reason.empty()) return reason;
    }
  }
  return {};
}

std::string why_domain_splits(const Site& site, const Topology& topology) {
  for (int rank = 0; rank < std::ssize(site.domains); ++rank) {
    if (site.domains[rank] < 0) continue;
    const auto first =
        static_cast<int>(std::ranges::find(site.domains, site.domains[rank]) - site.domains.begin());
    if (site.machines[rank] == site.machines[first] || topology.node_of(rank) == topology.node_of(first))
      continue;
    for (const int member : topology.ranks_of(topology.node_of(first))) {
      if (std::string reason = what_separates(site, member, rank); !reason.empty()) return reason;
    }
  }
  return {};
}

bool joins_machines(const Site& site, const Topology& topology) {
  for (int rank = 0; rank < topology.ranks(); ++rank) {
    if (site.machines[rank] != site.machines[topology.ranks_of(topology.node_of(rank)).front()]) return true;
  }
  return false;
}

Topology choose_topology(const Site& site, Transport demand, bool maskable) {
  const Transport usual = site.device == DeviceKind::kCpu ? Transport::kHost : Transport::kNccl;
  Topology topology(find_cliques(site), demand == Transport::kAuto ? usual : demand);
  const Topology one_node(std::vector<int>(site.machines.size()));
  if (demand == Transport::kMemory) {
    require_together(site, topology, one_node, "the transport memory needs all ranks on one node");
  } else if (demand != Transport::kAuto) {
    require_together(site, topology, Topology(site.machines),
                     text("the transport ", demand, " needs peer memory inside each machine"));
  }
  if (maskable)
    require_together(site, topology, one_node,
                     "maskable needs GPUs with transport gin, or all ranks on one node");
  if (topology.network() == Transport::kHost && !site.without_network.empty()) {
    throw InvalidArgument(
        text("CPU ranks on ", topology.nodes(),
             " nodes need a Network such as Gloo or MPI, but the group of ", name_ranks(site.without_network),
             " has none; ", what_separates(site, 0, topology.ranks_of(1).front())),
        site.without_network);
  }
  return topology;
}

}  // namespace moeferry
