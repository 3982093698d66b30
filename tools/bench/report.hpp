#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "moeferry/topology.hpp"
#include "moeferry/types.hpp"

namespace moeferry::bench {

inline constexpr const char* kFloorName = "floor";
inline constexpr const char* kOurName = "moeferry";

/// What a command ran on.
struct Setting {
  std::string hardware;
  DeviceKind device = DeviceKind::kCpu;
  int ranks = 0;
  /// Empty if the command started its ranks itself.
  std::string launcher;
  /// The node name of each rank.
  std::vector<std::string> node_names;
  /// Has no ranks if no exchange could be made.
  Topology topology;

  /// The name of a node's machine, or of all its machines where NVLink joins several.
  std::string machines_of(int node) const {
    std::vector<std::string> names;
    std::string list;
    for (const int rank : topology.ranks_of(node)) {
      if (std::ranges::count(names, node_names[rank]) != 0) continue;
      list += (names.empty() ? "" : ", ") + node_names[rank];
      names.push_back(node_names[rank]);
    }
    return list;
  }
};

/// What makes two measurements comparable.
struct Shape {
  std::string device;  ///< cpu or cuda.
  int ranks = 0;
  int experts = 0;
  int top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t tokens = 0;  ///< The tokens of the rank that sends most.
  double skew = 1;
  int nodes = 1;

  bool operator==(const Shape&) const = default;
};

/// Bytes of the rows of one call, over all ranks, counted from the routing.
struct Traffic {
  std::int64_t delivered = 0;     ///< A row for each token and destination rank.
  std::int64_t scale_up = 0;      ///< The delivered rows that pass between two ranks of a node.
  std::int64_t scale_out = 0;     ///< A row for each token and destination node other than its own.
  std::int64_t busiest_link = 0;  ///< The most of `scale_up` that enters or leaves any one rank.
  /// Not counted but read from the exchanges: what they sent between nodes, with metadata and padding.
  std::int64_t network = 0;
};

/// One line of a report: ours, the floor's or a peer's.
struct Row {
  std::string name;
  Shape shape;
  std::string layout = "rank";  ///< rank or expert; a peer's may also be slab.
  std::string output;           ///< zero-copy, owned or pooled; ours only.
  std::string payload = "fp8";  ///< fp8, bf16 or quantize.
  std::string combine_wire = "bf16";
  std::string timing;  ///< graph, host-wait or no-wait.
  int sms = 0;

  double dispatch_us = 0;
  double combine_us = 0;
  /// The time of one dispatch and one combine, when the two alternate.
  double alternating_us = 0;
  Traffic dispatch_bytes;
  Traffic combine_bytes;
  std::int64_t arena_bytes = 0;
  /// Why the measurement failed; empty if it did not.
  std::string failure;

  /// In GB/s for each rank; 0 if unknown.
  double rate(std::int64_t bytes, double microseconds) const {
    return microseconds > 0 ? 1e-3 * static_cast<double>(bytes) / shape.ranks / microseconds : 0;
  }
  double total_us() const { return dispatch_us + combine_us; }
  /// What dispatch puts on the wire.
  std::string wire() const { return payload == "bf16" ? "bf16" : "fp8"; }
};

struct Report {
  Setting setting;
  /// Notes on what this hardware cannot show, printed under the table.
  std::string caveat;
  std::vector<Row> rows;

  /// The floor of `row`'s shape, payload and, if it has one, SM budget.
  const Row* floor_of(const Row& row) const {
    const Row* found = nullptr;
    for (const Row& floor : rows) {
      if (floor.name != kFloorName || !floor.failure.empty()) continue;
      if (floor.shape != row.shape || floor.wire() != row.wire()) continue;
      if (floor.sms == row.sms) return &floor;
      if (found == nullptr && row.sms == 0) found = &floor;
    }
    return found;
  }
  bool passed() const {
    return std::ranges::all_of(rows, [](const Row& row) { return row.failure.empty(); });
  }
};

struct SelftestCheck {
  std::string name;
  std::string ranks_are;  ///< threads or processes.
  double seconds = 0;
  std::string failure;
};

struct SelftestReport {
  Setting setting;
  std::int64_t soak_round_trips = 0;
  /// The checks that ran. Only the last can have failed.
  std::vector<SelftestCheck> checks;

  bool passed() const { return checks.empty() || checks.back().failure.empty(); }
};

/// The name, and whatever tells `row` from other rows of its shape.
std::string label(const Row& row);

/// The nodes, and the path between any two ranks.
std::string render_topology(const Setting& setting);
std::string render_table(const Report& report);
std::string render_html(const Report& report);
std::string render_json(const Report& report);
std::string render_json(const SelftestReport& report);

/// Reads {"rows": [...]}. Throws InvalidArgument, naming the file, the row and the field.
std::vector<Row> read_peers(const std::string& path);

}  // namespace moeferry::bench
