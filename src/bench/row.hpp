#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moeferry::bench {

inline constexpr const char* kFloorName = "floor";
inline constexpr const char* kOurName = "moeferry";

/// What makes two measurements comparable.
struct Shape {
  std::string device;  ///< cpu or cuda.
  int ranks = 0;
  int experts = 0;
  int top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t tokens = 0;  ///< Of the rank that sends most.
  double skew = 1;

  bool operator==(const Shape&) const = default;
};

struct Traffic {
  std::int64_t delivered = 0;     ///< Bytes of one row for each token and destination rank, over all ranks.
  std::int64_t cross_rank = 0;    ///< The part of them that leaves its rank.
  std::int64_t busiest_link = 0;  ///< The most of those that enter or leave any one rank.
};

/// One line of a report: ours, the floor's or a peer's.
struct Row {
  std::string name;
  Shape shape;
  std::string layout = "rank";  ///< rank or expert.
  std::string output;           ///< zero-copy or owned; ours only.
  std::string payload = "fp8";  ///< fp8, bf16 or quantize.
  std::string combine_wire = "bf16";
  std::string timing;  ///< graph, host-wait or no-wait.
  int sms = 0;

  double dispatch_us = 0;
  double combine_us = 0;
  /// A dispatch and a combine, when the two take turns.
  double alternating_us = 0;
  Traffic dispatch_bytes;
  Traffic combine_bytes;
  std::int64_t arena_bytes = 0;
  /// Why there are no times.
  std::string failure;

  double total_us() const { return dispatch_us + combine_us; }
  /// What dispatch puts on the wire.
  std::string wire() const { return payload == "bf16" ? "bf16" : "fp8"; }
};

struct Report {
  std::string hardware;
  /// What the hardware cannot show.
  std::string caveat;
  std::vector<Row> rows;

  /// The floor of `row`'s shape, payload and, where there is a choice, SM budget.
  const Row* floor_of(const Row& row) const;
  bool passed() const;
};

/// The name, and whatever tells `row` from other rows of its shape.
std::string label(const Row& row);

std::string render_table(const Report& report);
std::string render_json(const Report& report);
std::string render_html(const Report& report);

/// Reads {"rows": [...]}. Throws InvalidArgument, naming the file, the row and the field.
std::vector<Row> read_peers(const std::string& path);

}  // namespace moeferry::bench
