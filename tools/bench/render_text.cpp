#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "bench/report.hpp"

namespace moeferry::bench {
namespace {

struct Column {
  const char* title;
  int decimals;
  double value;
};

std::vector<Column> columns_of(const Report& report, const Row& row) {
  const Row* floor = report.floor_of(row);
  const auto multiple = [&](auto time) {
    return floor != nullptr ? std::invoke(time, row) / std::invoke(time, *floor) : 0;
  };
  return {{"dispatch", 1, row.dispatch_us},
          {"x", 2, multiple(&Row::dispatch_us)},
          {"up GB/s", 2, row.rate(row.dispatch_bytes.scale_up, row.dispatch_us)},
          {"out GB/s", 2, row.rate(row.dispatch_bytes.scale_out, row.dispatch_us)},
          {"combine", 1, row.combine_us},
          {"x", 2, multiple(&Row::combine_us)},
          {"up GB/s", 2, row.rate(row.combine_bytes.scale_up, row.combine_us)},
          {"out GB/s", 2, row.rate(row.combine_bytes.scale_out, row.combine_us)},
          {"total", 1, row.total_us()},
          {"x", 2, multiple(&Row::total_us)},
          {"in turn", 1, row.alternating_us},
          {"link MB", 2, 1e-6 * (row.dispatch_bytes.busiest_link + row.combine_bytes.busiest_link)}};
}

std::string heading(const Shape& s) {
  return fmt::format("{} tokens per rank: {} ranks on {}{}, {} experts, top-{}, hidden {}{}", s.tokens,
                     s.ranks, s.device, s.nodes == 1 ? "" : fmt::format(" in {} nodes", s.nodes), s.experts,
                     s.top_k, s.hidden, s.skew == 1 ? "" : fmt::format(", skew {:g}", s.skew));
}

// A column in which no row has a value is left out.
std::string render_shape(const Report& report, const Shape& shape, std::size_t label_width) {
  std::vector<std::string> lines = {std::string(2 + label_width, ' ')};
  std::vector<std::vector<Column>> table;
  std::string failures;
  for (const Row& row : report.rows) {
    if (row.shape != shape) continue;
    if (!row.failure.empty()) {
      failures += fmt::format("  {}: FAILED\n{}", label(row), row.failure);
      continue;
    }
    lines.push_back(fmt::format("  {:<{}}", label(row), label_width));
    table.push_back(columns_of(report, row));
  }
  for (std::size_t column = 0; !table.empty() && column < table.front().size(); ++column) {
    if (std::ranges::none_of(table, [&](const auto& row) { return row[column].value > 0; })) continue;
    std::vector<std::string> cells = {table.front()[column].title};
    for (const std::vector<Column>& row : table) {
      const Column& cell = row[column];
      cells.push_back(cell.value > 0 ? fmt::format("{:.{}f}", cell.value, cell.decimals) : "-");
    }
    const std::size_t width = 2 + std::ranges::max(cells, {}, &std::string::size).size();
    for (std::size_t i = 0; i < lines.size(); ++i) lines[i] += fmt::format("{:>{}}", cells[i], width);
  }
  std::string out = "\n" + heading(shape) + "\n";
  if (table.empty()) lines.clear();
  for (const std::string& line : lines) out += line + "\n";
  return out + failures;
}

// Formats ascending ranks as runs, such as "0-3,8".
std::string runs_of(const std::vector<int>& ranks) {
  std::string out;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    out += fmt::format("{}{}", first == 0 ? "" : ",", ranks[first]);
    if (last > first) out += fmt::format("-{}", ranks[last]);
  }
  return out;
}

}  // namespace

std::string label(const Row& row) {
  std::string text = row.name;
  for (const std::string& part : {row.name == kFloorName ? "" : row.layout, row.output, row.payload,
                                  std::string(row.combine_wire == "fp8" ? "fp8-combine" : ""), row.timing}) {
    if (!part.empty()) text += " " + part;
  }
  return row.sms > 0 && (row.shape.device == "cuda" || row.sms > 1) ? fmt::format("{} sms={}", text, row.sms)
                                                                    : text;
}

std::string render_topology(const Setting& setting) {
  const Topology& topology = setting.topology;
  std::string out;
  for (int node = 0; node < topology.nodes(); ++node) {
    const std::vector<int>& ranks = topology.ranks_of(node);
    out += fmt::format("node {} ({}): rank{} {}\n", node, setting.machines_of(node),
                       ranks.size() == 1 ? "" : "s", runs_of(ranks));
  }
  if (topology.nodes() == 0) return out;
  const char* const network = name_of(topology.network());
  const bool one_path = topology.nodes() == 1 || topology.nodes() == topology.ranks();
  out += one_path ? fmt::format("paths: {} between all ranks\n", network)
                  : fmt::format("paths: memory inside a node, {} between nodes\n", network);
  if (topology.host_wait_network() != topology.network())
    out += fmt::format("a dispatch with a host wait: {}\n", name_of(topology.host_wait_network()));
  if (!topology.why_not_gin().empty()) out += fmt::format("why not gin: {}\n", topology.why_not_gin());
  return out;
}

std::string render_table(const Report& report) {
  std::vector<Shape> shapes;
  std::size_t label_width = 0;
  for (const Row& row : report.rows) {
    if (std::ranges::count(shapes, row.shape) == 0) shapes.push_back(row.shape);
    label_width = std::max(label_width, label(row).size());
  }
  std::string out = report.setting.hardware + "\n" + render_topology(report.setting);
  for (const Shape& shape : shapes) out += render_shape(report, shape, label_width);
  out +=
      "\nTimes are median microseconds per call on the slowest rank; x is the multiple of the floor.\n"
      "up and out: bytes of rows, counted from the routing, for the mean rank and over the call's whole "
      "time.\n"
      "  up (scale-up, peer memory): a row for each token and destination rank that is not the one through\n"
      "  which the token enters that node. out (scale-out, network): a row for each token and other node.\n"
      "in turn: a dispatch and a combine when they alternate. link MB: the busiest rank's scale-up, for "
      "both.\n";
  return report.caveat.empty() ? out : out + report.caveat + "\n";
}

}  // namespace moeferry::bench
