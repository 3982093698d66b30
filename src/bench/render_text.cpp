#include <fmt/format.h>

#include <algorithm>

#include "bench/row.hpp"

namespace moeferry::bench {
namespace {

std::string multiple(double time, const Row* floor, double floor_time) {
  return floor != nullptr ? fmt::format("{:.2f}", time / floor_time) : "-";
}

std::string rate(const Row& row, const Traffic& traffic, double microseconds) {
  if (traffic.delivered == 0) return "-";
  return fmt::format("{:.1f}", 1e-3 * traffic.delivered / row.shape.ranks / microseconds);
}

std::string heading(const Shape& s) {
  return fmt::format("{} tokens per rank: {} ranks on {}, {} experts, top-{}, hidden {}{}", s.tokens, s.ranks,
                     s.device, s.experts, s.top_k, s.hidden,
                     s.skew == 1 ? "" : fmt::format(", skew {:g}", s.skew));
}

std::string render_shape(const Report& report, const Shape& shape, std::size_t label_width) {
  const auto line = [&](const auto&... cells) {
    return fmt::format(
        fmt::runtime("  {1:<{0}} {2:>9} {3:>6} {4:>7} {5:>9} {6:>6} {7:>7} {8:>9} {9:>6} {10:>9} {11:>8}\n"),
        label_width, cells...);
  };
  const auto tenths = [](double value) { return value > 0 ? fmt::format("{:.1f}", value) : "-"; };
  std::string out = "\n" + heading(shape) + "\n";
  out += line("", "dispatch", "x", "GB/s", "combine", "x", "GB/s", "total", "x", "in turn", "link MB");
  for (const Row& row : report.rows) {
    if (row.shape != shape) continue;
    if (!row.failure.empty()) {
      out += fmt::format("  {}: FAILED\n{}", label(row), row.failure);
      continue;
    }
    const Row* floor = report.floor_of(row);
    const Row& base = floor != nullptr ? *floor : row;
    const std::int64_t link_bytes = row.dispatch_bytes.busiest_link + row.combine_bytes.busiest_link;
    out +=
        line(label(row), tenths(row.dispatch_us), multiple(row.dispatch_us, floor, base.dispatch_us),
             rate(row, row.dispatch_bytes, row.dispatch_us), tenths(row.combine_us),
             multiple(row.combine_us, floor, base.combine_us), rate(row, row.combine_bytes, row.combine_us),
             tenths(row.total_us()), multiple(row.total_us(), floor, base.total_us()),
             tenths(row.alternating_us), link_bytes > 0 ? fmt::format("{:.2f}", 1e-6 * link_bytes) : "-");
  }
  return out;
}

}  // namespace

const Row* Report::floor_of(const Row& row) const {
  const Row* found = nullptr;
  for (const Row& floor : rows) {
    if (floor.name != kFloorName || !floor.failure.empty()) continue;
    if (floor.shape != row.shape || floor.wire() != row.wire()) continue;
    if (floor.sms == row.sms) return &floor;
    if (found == nullptr && row.name != kOurName) found = &floor;
  }
  return found;
}

bool Report::passed() const {
  return std::ranges::all_of(rows, [](const Row& row) { return row.failure.empty(); });
}

std::string label(const Row& row) {
  std::string text = row.name;
  for (const std::string& part : {row.name == kFloorName ? "" : row.layout, row.output, row.payload,
                                  std::string(row.combine_wire == "fp8" ? "fp8-combine" : ""), row.timing}) {
    if (!part.empty()) text += " " + part;
  }
  return row.sms > 0 && (row.shape.device == "cuda" || row.sms > 1) ? fmt::format("{} sms={}", text, row.sms)
                                                                    : text;
}

std::string render_table(const Report& report) {
  std::vector<Shape> shapes;
  std::size_t label_width = 0;
  for (const Row& row : report.rows) {
    if (std::ranges::count(shapes, row.shape) == 0) shapes.push_back(row.shape);
    label_width = std::max(label_width, label(row).size());
  }
  std::string out = report.hardware + "\n";
  for (const Shape& shape : shapes) out += render_shape(report, shape, label_width);
  out +=
      "\nTimes are median microseconds per call on the slowest rank; x is the multiple of the floor.\n"
      "GB/s: bytes per rank and second, at one row for each token and destination rank.\n"
      "in turn: a dispatch and a combine when they alternate. link MB: what the busiest link carries for "
      "both.\n";
  return report.caveat.empty() ? out : out + report.caveat + "\n";
}

}  // namespace moeferry::bench
