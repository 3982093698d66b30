// Shapes and routings that other libraries refuse or get wrong.

#include "case.hpp"

namespace moeferry::verify {
namespace {

// Runs `make(value)` for each value, each in a few modes.
template <typename Make>
void run_for_each(Rank& rank, std::initializer_list<int> values, Make make) {
  std::vector<Scenario> all;
  int turn = 0;
  for (const int value : values) append(all, in_some_modes(make(value), turn++));
  run_scenarios(rank, all);
}

void run_placed(Rank& rank, const std::vector<int>& placement) {
  std::vector<Scenario> all;
  all.reserve(30);
  for (int seed = 0; seed < repeats(rank, 30); ++seed)
    all.push_back(random_scenario(seed, rank.size(), std::ssize(placement)));
  rank.with_exchange(options_for(all, rank.size(), placement), [&](Exchange& exchange) {
    const Reference reference(all.front(), rank.size(), placement);
    for (int host = 0; host < rank.size(); ++host) {
      require(exchange.experts_of(host) == reference.arrivals(host).experts, "experts_of(", host,
              ") is wrong");
    }
    run_scenarios(rank, exchange, all);
  });
}

void run_uneven(Rank& rank, int experts, const std::vector<int>& experts_per_rank) {
  const auto all =
      in_some_modes({.tokens = {12}, .experts = experts, .top_k = 3, .tight_capacity = true}, experts);
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    int next = 0;
    for (int host = 0; host < rank.size(); ++host) {
      require_equal(std::ssize(exchange.experts_of(host)), experts_per_rank[host], "the experts of rank ",
                    host);
      for (const int id : exchange.experts_of(host)) require_equal(id, next++, "an expert of rank ", host);
    }
    run_scenarios(rank, exchange, all);
  });
}

CONFORMANCE_CASE(AnyHiddenSize) {
  run_for_each(rank, {2880, 1, 7, 100, 2881, 8192, 16384},
               [](int hidden) { return Scenario{.hidden = hidden}; });
}

CONFORMANCE_CASE(RowsLargerThanSharedMemory) {
  run_for_each(rank, {131072, 131073}, [](int hidden) {
    return Scenario{.tokens = {2, 1},
                    .experts = 3,
                    .hidden = hidden,
                    .quantize = hidden % 2 == 0 ? Quantize::kNone : Quantize::kFp8,
                    .tight_capacity = true};
  });
}

CONFORMANCE_CASE(Fp16AndFp32Rows) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    run_scenarios(rank,
                  in_some_modes({.hidden = 3072, .dtype = dtype, .combine_dtype = dtype}, size_of(dtype)));
  }
}

CONFORMANCE_CASE(AnyTopK) {
  run_for_each(rank, {1, 3, 5, 9, 10, 12, 16, 22, 33, 64},
               [](int top_k) { return Scenario{.experts = 64, .top_k = top_k, .hidden = 72}; });
}

CONFORMANCE_CASE(OneTokenFillsSixtyFourSlots) {
  const auto route = [](int, std::int64_t token, int slot) {
    if (token == 0) return 2 * slot;
    return slot == 21 * token ? static_cast<int>(40 * token) : -1;
  };
  run_scenarios(rank, in_every_mode({.experts = 128, .top_k = 64, .route = route}));
}

CONFORMANCE_CASE(MostExperts) {
  run_scenarios(
      rank,
      in_some_modes(
          {.tokens = {40}, .experts = kMaxExperts, .top_k = 300, .hidden = 8, .tight_capacity = true}, 0));
}

CONFORMANCE_CASE(MoreRanksThanLanesInAWarp, .ranks = 35, .suites = kCpuThreads) {
  run_scenarios(rank,
                in_some_modes({.tokens = {3, 1}, .experts = 100, .top_k = 40, .hidden = 24, .sms = {1}}, 0));
}

CONFORMANCE_CASE(UnevenExpertsOnThreeRanks, .ranks = 3, .nodes = {Nodes::kInterleaved}) {
  run_uneven(rank, 256, {86, 85, 85});
}
CONFORMANCE_CASE(UnevenExpertsOnEightRanks, .ranks = 8) { run_uneven(rank, 30, {4, 4, 4, 4, 4, 4, 3, 3}); }
CONFORMANCE_CASE(RankWithNoExpert, .ranks = 4) { run_uneven(rank, 3, {1, 1, 1, 0}); }

CONFORMANCE_CASE(PlacementTable, .ranks = 4) {
  run_placed(rank, {3, 0, 1, 3, 3, 0, 1, 1, 0, 3, 3});  // Rank 2 holds none.
}

CONFORMANCE_CASE(RanksThatSendNothing) {
  std::vector<Scenario> all;
  for (const auto& tokens : std::vector<std::vector<std::int64_t>>{{4, 0}, {0, 0}, {4, 4}}) {
    append(all, in_every_mode({.tokens = tokens}));
  }
  run_scenarios(rank, all);
}

CONFORMANCE_CASE(EveryTokenToTheSameExperts, .ranks = 8) {
  run_for_each(rank, {8, 8, 1}, [](int top_k) {
    return Scenario{
        .tokens = {32}, .experts = 64, .top_k = top_k, .hidden = 32, .routing = Routing::kSameExperts};
  });
}

CONFORMANCE_CASE(EmptySlots) {
  const auto route = [](int, std::int64_t token, int slot) {
    constexpr int kIds[4][2] = {{-1, -1}, {5, -1}, {-1, 0}, {1, 6}};
    return kIds[token][slot];
  };
  const Scenario scenario{.route = route};
  require(std::ranges::count(Reference(scenario, 2).combined({0, 0}).values, 0.0F) == scenario.hidden,
          "a token that goes nowhere must come back as zeros");
  run_scenarios(rank, in_every_mode(scenario));
}

CONFORMANCE_CASE(OneExpertTwiceInAToken) {
  const auto route = [](int, std::int64_t token, int slot) {
    return slot == 1 ? 7 : static_cast<int>(token) * 2 + 1;
  };
  run_scenarios(rank, in_every_mode({.top_k = 4, .route = route, .combine_dtype = DType::kFloat32}));
}

CONFORMANCE_CASE(StridedAndUnalignedArrays) {
  run_for_each(rank, {1, 2, 3, 4, 8, 9}, [](int step) {
    return Scenario{.tokens = {9},
                    .hidden = 512,
                    .dtype = step % 2 == 0 ? DType::kBFloat16 : DType::kUInt8,
                    .scale_columns = step,
                    .id_dtype = step < 4 ? DType::kInt32 : DType::kInt64,
                    .row_gap = step,
                    .misalignment = step,
                    .transposed = step % 3 == 0,
                    .biases = 1};
  });
}

CONFORMANCE_CASE(LargeAlignment) {
  run_for_each(rank, {128, 100, 256}, [](int alignment) {
    return Scenario{.tokens = {150}, .experts = 4, .hidden = 16, .scale_columns = 1, .alignment = alignment};
  });
}

CONFORMANCE_CASE(LayersOfDifferentPayloadsShareAnExchange) {
  const std::vector<Scenario> layers = {
      {.hidden = 128, .dtype = DType::kFloat4E2M1x2, .scale_columns = 16, .scale_dtype = DType::kFloat8E4M3},
      {.experts = 20, .top_k = 5, .hidden = 512},
      {.experts = 3, .top_k = 1, .hidden = 64, .host_wait = false}};
  rank.with_exchange({.num_experts = 8, .hidden = 128, .top_k = 2, .max_tokens = 4, .dtype = DType::kUInt8},
                     [&](Exchange& exchange) { run_scenarios(rank, exchange, layers); });
}

}  // namespace
}  // namespace moeferry::verify
