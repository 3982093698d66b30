// The model against the library's sizes, and the manual's tables against the model.

#include "model.hpp"

#include <gtest/gtest.h>

#include <bitset>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>

#include "case.hpp"

namespace moeferry::verify {
namespace {

constexpr int kTableRanks[] = {16, 32, 64, 128, 256};

Topology in_nodes_of_eight(int ranks) {
  std::vector<int> labels(ranks);
  for (int rank = 0; rank < ranks; ++rank) labels[rank] = rank / 8;
  return Topology(labels);
}

Options table_options(std::int64_t tokens) {
  return {
      .device = {DeviceKind::kCuda}, .num_experts = 256, .hidden = 7168, .top_k = 8, .max_tokens = tokens};
}

// The model leaves out the alignment of the parts, which can tip an arena into one more page.
TEST(Model, GivesTheMemoryOfARank) {
  std::vector<Topology> topologies = {Topology(node_labels(Nodes::kLastApart, 9)),
                                      Topology(node_labels(Nodes::kUneven, 6)),
                                      Topology(node_labels(Nodes::kEachAlone, 4))};
  for (const int ranks : kTableRanks) topologies.push_back(in_nodes_of_eight(ranks));
  const std::vector<Options> shapes = {
      table_options(1),
      {.num_experts = 4096, .hidden = 2880, .top_k = 4, .max_tokens = 1000},
      {.hidden = 512, .top_k = 22, .max_tokens = 8, .dtype = DType::kFloat32, .split_tokens = 64},
      table_options(512),
      {.hidden = 1024, .top_k = 32, .arena_bytes = 32 << 20, .split_tokens = 896},
      {.hidden = 1024, .top_k = 32, .arena_bytes = 32 << 20, .split_tokens = 1 << 20},
      {.hidden = 7168, .top_k = 8, .max_tokens = 8192, .at_home_top_k = 8},
      {.arena_bytes = 100 << 20}};
  for (const Topology& topology : topologies) {
    for (const Options& options : shapes) {
      const std::int64_t beyond =
          arena_bytes_for(options, topology) - model::Model(options, topology).memory();
      EXPECT_TRUE(beyond == 0 || beyond == 2 * model::kMiB)
          << beyond << " on " << topology.ranks() << " ranks";
    }
    for (const Options& options : {table_options(4096), table_options(128)}) {
      EXPECT_EQ(arena_bytes_for(options, topology), model::Model(options, topology).memory());
    }
  }
}

TEST(Model, ExpectsTheNodesOfUniformRouting) {
  constexpr int kTokens = 20000;
  Random random{1};
  for (const int ranks : kTableRanks) {
    const int nodes = ranks / 8;
    double pairs = 0;
    for (int token = 0; token < kTokens; ++token) {
      std::bitset<256> experts;
      std::bitset<32> reached;
      while (experts.count() < 8) {
        const int expert = random.between(0, 255);
        experts.set(expert);
        reached.set(expert * nodes / 256);
      }
      pairs += static_cast<double>(reached.count());
    }
    const double chance = model::Model(table_options(1), in_nodes_of_eight(ranks)).chance_of_node();
    EXPECT_NEAR(pairs / kTokens / nodes, chance, 0.005 * chance) << ranks << " ranks";
  }
}

std::string table_row(int ranks, std::int64_t tokens) {
  const model::Model model(table_options(tokens), in_nodes_of_eight(ranks));
  const auto megabytes = [&](double share, int links) {
    const auto of = [&](const model::Load& load) {
      const double rows = share * static_cast<double>(tokens);
      return links * (static_cast<double>(model.notify_bytes()) + model.chunks(load, tokens, rows)) / 1e6;
    };
    std::ostringstream cell;
    cell << std::fixed << std::setprecision(tokens > 128 ? 1 : 2) << of(model::Model::dispatch(7168, 224, 8))
         << " / " << of(model.combine(14336, 14336, 8)) << " | ";
    return cell.str();
  };
  const int links = ranks / 8 - 1;
  std::string row = text("| ", tokens, " | ", ranks, " | ", model.memory() / model::kMiB, " | ",
                         megabytes(model.chance_of_node(), 1), megabytes(model.chance_of_node(), links),
                         megabytes(1, 1), megabytes(1, links));
  row.back() = '\n';
  return row;
}

std::string manual_page(const char* name) {
  std::ifstream page(std::filesystem::path(MOEFERRY_NODES_PAGE).replace_filename(name));
  EXPECT_TRUE(page) << "cannot read " << name;
  return {std::istreambuf_iterator<char>(page), {}};
}

void expect_in_manual(const std::string& rows) {
  const std::string page = manual_page("nodes.md") + '\n';
  EXPECT_NE(page.find("---|\n" + rows + '\n'), std::string::npos) << "The rows should be:\n" << rows;
}

TEST(Model, GivesTheTableOfTheManual) {
  std::string rows;
  for (const std::int64_t tokens : {4096, 128}) {
    for (const int ranks : kTableRanks) rows += table_row(ranks, tokens);
  }
  expect_in_manual(rows);
}

constexpr double kLinkBytesPerMicrosecond = 50e3;
constexpr double kTripMicroseconds = 10;

struct Microseconds {
  double dispatch = 0;
  double combine = 0;

  std::string cell() const { return text(" ", std::lround(dispatch), " + ", std::lround(combine), " |"); }
};

enum Column { kRankLayout = 1, kExpertLayout = 2, kExpertLayoutOverGin = 6, kAtHomeOverGin = 7 };

/// The times of the kernels across nodes, from the table in performance.md.
Microseconds measured_kernels(int tokens, Column wanted) {
  const std::string page = manual_page("performance.md");
  const std::size_t row = page.find(text("\n| ", tokens, " |"), page.find("### Two GPU nodes"));
  std::istringstream cells(page.substr(std::min(row, page.size())));
  char bar = 0;
  char plus = 0;
  Microseconds times;
  cells >> bar >> tokens;
  for (int column = wanted; column > 0; --column) cells >> bar >> times.dispatch >> plus >> times.combine;
  EXPECT_TRUE(cells) << "performance.md has no times for " << tokens << " tokens";
  return times;
}

/// A call of the table's shape.
struct TimedCall {
  TimedCall(int ranks, std::int64_t batch)
      : model(table_options(batch), in_nodes_of_eight(ranks)),
        nodes(ranks / 8),
        tokens(static_cast<double>(batch)) {}

  /// `share` of the tokens cross each link.
  double on_the_link(const model::Load& load, double share) const {
    const double bytes = static_cast<double>(model.notify_bytes()) +
                         model.chunks(load, static_cast<std::int64_t>(tokens), share * tokens);
    return (nodes - 1) * bytes / kLinkBytesPerMicrosecond;
  }

  /// The same for a call that is one trip, whose notify message has only `counts`.
  double in_a_trip(const model::Load& load, int counts, std::optional<double> share = {}) const {
    const std::int64_t saved =
        model.notify_bytes() - model::Model::short_notify_bytes(counts, static_cast<std::int64_t>(tokens));
    return on_the_link(load, share.value_or(model.chance_of_node())) -
           (nodes - 1) * static_cast<double>(saved) / kLinkBytesPerMicrosecond;
  }

  model::Model model;
  int nodes;
  double tokens;
  model::Load out = model::Model::dispatch(7168, 224, 8);
  model::Load back = model.combine(14336, 14336, 8);
};

TEST(Model, GivesTheTimesOfADecodeStep) {
  const std::map<int, Microseconds> deep_ep = {
      {16, {118, 195}}, {32, {155, 273}}, {64, {173, 314}}, {128, {192, 369}}, {256, {194, 360}}};
  const Microseconds kernels = measured_kernels(128, kExpertLayout);
  const Microseconds trips = measured_kernels(128, kExpertLayoutOverGin);
  std::string rows;
  for (const int ranks : kTableRanks) {
    const TimedCall call(ranks, 128);
    EXPECT_EQ(call.model.rounds(call.out, 128) + call.model.rounds(call.back, 128), 2);
    const Microseconds nccl{kernels.dispatch + 2 * kTripMicroseconds + call.on_the_link(call.out, 1),
                            kernels.combine + 2 * kTripMicroseconds + call.on_the_link(call.back, 1)};
    const Microseconds gin{trips.dispatch + kTripMicroseconds + call.in_a_trip(call.out, ranks + 256),
                           trips.combine + kTripMicroseconds + call.in_a_trip(call.back, 0)};
    const model::Load weights = model::Model::dispatch(8, 0, 8);
    Microseconds adapter = nccl;
    adapter.combine +=
        measured_kernels(1, kExpertLayout).dispatch + 2 * kTripMicroseconds + call.on_the_link(weights, 1);
    Microseconds adapter_over_gin = gin;
    adapter_over_gin.combine += measured_kernels(1, kExpertLayoutOverGin).dispatch + kTripMicroseconds +
                                call.in_a_trip(weights, ranks + 256);
    // A token has a row on a link for each of its 8 experts in that node.
    const Microseconds at_home{gin.dispatch, measured_kernels(128, kAtHomeOverGin).combine +
                                                 kTripMicroseconds +
                                                 call.in_a_trip(call.back, 0, 8.0 / call.nodes)};
    const bool is_one_trip = call.nodes <= 9;
    rows += text("| ", ranks, " |", nccl.cell(), gin.cell(), adapter.cell(), adapter_over_gin.cell(),
                 is_one_trip ? at_home.cell() : " |", deep_ep.at(ranks).cell(), '\n');
  }
  expect_in_manual(rows);
}

TEST(Model, GivesTheTimesOfALargeBatch) {
  const std::map<int, std::pair<double, double>> deep_ep_gb_per_s = {{16, {90, 81}}, {32, {61, 61}}};
  const Microseconds kernels = measured_kernels(4096, kRankLayout);
  std::string rows;
  for (const int ranks : kTableRanks) {
    const TimedCall call(ranks, 4096);
    const double share = call.model.chance_of_node();
    const Microseconds link{call.on_the_link(call.out, share), call.on_the_link(call.back, share)};
    const auto overlapped = [&](const model::Load& load, double on_link, double in_kernels) {
      const auto rounds = static_cast<double>(call.model.rounds(load, 4096));
      return std::max(on_link, in_kernels) + std::min(on_link, in_kernels) / rounds + 2 * kTripMicroseconds;
    };
    const Microseconds whole{overlapped(call.out, link.dispatch, kernels.dispatch),
                             overlapped(call.back, link.combine, kernels.combine)};
    std::string deep_ep = " |";
    if (const auto rates = deep_ep_gb_per_s.find(ranks); rates != deep_ep_gb_per_s.end()) {
      const double thousand_rows = call.tokens * share * call.nodes / 1e3;
      deep_ep = Microseconds{thousand_rows * (7168 + 224) / rates->second.first,
                             thousand_rows * 14336 / rates->second.second}
                    .cell();
    }
    rows += text("| ", ranks, " |", link.cell(), whole.cell(), deep_ep, '\n');
  }
  expect_in_manual(rows);
}

}  // namespace
}  // namespace moeferry::verify
