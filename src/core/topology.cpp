#include "moeferry/topology.hpp"

#include <array>
#include <map>
#include <utility>

namespace moeferry {

const char* name_of(Transport transport) noexcept {
  constexpr std::array kNames{"auto", "memory", "nccl", "gin", "host"};
  const auto index = static_cast<std::size_t>(transport);
  return index < kNames.size() ? kNames[index] : "an unknown transport";
}

Topology::Topology(const std::vector<int>& labels, Transport network, Transport host_wait_network,
                   std::string why_not_gin) {
  std::map<int, int> node_of_label;
  for (const int label : labels) {
    const auto [entry, is_new] = node_of_label.emplace(label, nodes());
    if (is_new) members_.emplace_back();
    std::vector<int>& members = members_[entry->second];
    rail_of_.push_back(static_cast<int>(members.size()));
    members.push_back(ranks());
    node_of_.push_back(entry->second);
  }
  if (nodes() <= 1) return;
  network_ = network;
  host_wait_network_ = host_wait_network == Transport::kAuto ? network : host_wait_network;
  why_not_gin_ = std::move(why_not_gin);
}

int Topology::carrier(int source, int node) const {
  const std::vector<int>& members = ranks_of(node);
  return members[rail_of(source) % members.size()];
}

Transport Topology::path(int from, int to) const {
  return node_of(from) == node_of(to) ? Transport::kMemory : network_;
}

}  // namespace moeferry
