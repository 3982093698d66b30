#include "suites.hpp"

#include <array>
#include <bit>
#include <cstdlib>

#include "net/transports.hpp"

namespace moeferry::verify {
namespace {

constexpr int kRanksOnNodes = 4;

std::vector<Nodes> nodes_for(const std::string& name, Suites suite) {
  constexpr std::array kKinds{Nodes::kHalves, Nodes::kLastApart, Nodes::kInterleaved, Nodes::kEachAlone,
                              Nodes::kUneven};
  if (std::getenv("MOEFERRY_TEST_ALL_NODES") != nullptr) return {kKinds.begin(), kKinds.end()};
  if (suite == kCudaNodes) return {Nodes::kHalves};
  if (suite == kGlooNodes) return {kKinds.begin(), kKinds.begin() + 3};
  // By name, so that a new case moves no other.
  unsigned turn = std::countr_zero(unsigned{suite});
  for (const char letter : name) turn += letter;
  return {kKinds[turn % 3]};
}

std::string engine_for(DeviceKind device) {
  if (device == DeviceKind::kCpu && gin_stand_in) return "gin";
  const char* asked = std::getenv("MOEFERRY_TRANSPORT");
  if (asked != nullptr && *asked != '\0' && asked != std::string_view("auto")) return asked;
  if (device == DeviceKind::kCpu) return "host";
  // Ranks that share a GPU get GIN only from the plugin of tests/gin.
  return std::getenv("NCCL_GIN_PLUGIN") != nullptr ? "gin" : "nccl";
}

}  // namespace

std::map<std::string, Case>& all_cases() {
  static std::map<std::string, Case> cases;
  return cases;
}

void Sitting::place(Seat& seat) const {
  if (!nodes) return;
  seat.node = node_name(*nodes, seat.group.rank(), ranks);
  // A case would also pass on one node, or on another engine.
  seat.inspect = [labels = node_labels(*nodes, ranks),
                  engine = engine_for(seat.device)](const Exchange& exchange) {
    const Topology& topology = exchange.topology();
    require_equal(std::string(name_of(topology.network())), engine, "the network (", topology.why_not_gin(),
                  ")");
    for (int rank = 0; rank < exchange.size(); ++rank) {
      require_equal(topology.node_of(rank), labels[rank], "the node of rank ", rank);
    }
  };
}

std::vector<Sitting> sittings_of(Suites suite) {
  std::vector<Sitting> all;
  for (const auto& [name, test] : all_cases()) {
    const Needs& needs = test.needs;
    if ((needs.suites & suite) == 0) continue;
    if ((suite & kNodes) == 0) {
      all.push_back({name, &test, needs.ranks});
      continue;
    }
    // Each further process takes NCCL longer to set up.
    if (suite == kCudaNodes && needs.nodes.empty() && needs.ranks > kRanksOnNodes) continue;
    const int ranks = needs.nodes.empty() ? std::max(needs.ranks, kRanksOnNodes) : needs.ranks;
    for (const Nodes nodes : needs.nodes.empty() ? nodes_for(name, suite) : needs.nodes) {
      all.push_back({text(name, '_', describe(nodes, ranks)), &test, ranks, nodes});
    }
  }
  return all;
}

}  // namespace moeferry::verify
