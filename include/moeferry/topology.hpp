#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moeferry {

/// What carries rows between two ranks.
enum class Transport : std::int32_t {
  kAuto,    ///< Only in options: peer memory where it works, else kGin, else kNccl; kHost on CPUs.
  kMemory,  ///< The ranks map each other's memory.
  kNccl,    ///< NCCL's send and receive.
  kGin,     ///< Kernels write to the network themselves, through NCCL's device API.
  kHost,    ///< The group's Network, such as Gloo or MPI.
};

/// "auto", "memory", "nccl", "gin" or "host".
const char* name_of(Transport transport) noexcept;

/// Which ranks share a *node*: a set of ranks that all map each other's memory. GPUs of one machine that
/// cannot do so count as separate nodes, and machines that NVLink joins can be one.
///
/// A topology is a plain value: no function communicates or waits, and references last as long as the object.
/// A rank or node that is out of range throws std::out_of_range.
class Topology {
 public:
  Topology() = default;
  /// Ranks with equal `labels` share a node. Nodes are numbered in the order of their lowest ranks.
  /// A `host_wait_network` of kAuto stands for `network`.
  explicit Topology(const std::vector<int>& labels, Transport network = Transport::kAuto,
                    Transport host_wait_network = Transport::kAuto, std::string why_not_gin = {});

  int ranks() const noexcept { return static_cast<int>(node_of_.size()); }
  int nodes() const noexcept { return static_cast<int>(members_.size()); }
  int node_of(int rank) const { return node_of_.at(rank); }
  /// The ranks of `node`, ascending.
  const std::vector<int>& ranks_of(int node) const { return members_.at(node); }
  /// A rank's place among those of its node.
  int rail_of(int rank) const { return rail_of_.at(rank); }
  /// The rank through which the tokens of `source` enter and leave `node`: the one on the same rail, modulo
  /// the node's size. In its own node that is `source` itself.
  int carrier(int source, int node) const;

  /// What joins the nodes; kMemory if there is only one.
  Transport network() const noexcept { return network_; }
  /// What carries the rows of a dispatch with a host wait. It differs from network() only where kAuto has
  /// taken kGin, and is then kNccl.
  Transport host_wait_network() const noexcept { return host_wait_network_; }
  /// Why GPUs on several nodes do without kGin; otherwise empty. It is the same on all ranks.
  const std::string& why_not_gin() const noexcept { return why_not_gin_; }
  /// kMemory if the two ranks share a node, else network().
  Transport path(int from, int to) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> rail_of_;
  std::vector<std::vector<int>> members_;
  Transport network_ = Transport::kMemory;
  Transport host_wait_network_ = Transport::kMemory;
  std::string why_not_gin_;
};

}  // namespace moeferry
