// Every layout, delivery and payload, and seeded mixtures of them.

#include <cstdio>
#include <cstdlib>

#include "case.hpp"

namespace moeferry::verify {
namespace {

constexpr Quantize kQuantizeFormats[] = {Quantize::kFp8, Quantize::kFp8PowerOfTwo, Quantize::kFp8Ue8m0,
                                         Quantize::kMxfp8};
constexpr DType kFloatTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

// MOEFERRY_TEST_ROUNDS multiplies the number of seeds, for a longer search.
void run_random(Rank& rank, int count, int first_seed = 0) {
  const char* rounds = std::getenv("MOEFERRY_TEST_ROUNDS");
  for (int round = 0; round < (rounds != nullptr ? std::stoi(rounds) : 1); ++round) {
    std::vector<Scenario> all(rank.time_sliced() ? count / 5 : repeats(rank, count));
    for (int i = 0; i < std::ssize(all); ++i)
      all[i] = random_scenario(first_seed + round * 1000 + i, rank.size());
    run_scenarios(rank, all);
  }
}

std::vector<Scenario> quantizing_scenarios() {
  std::vector<Scenario> all;
  int turn = 0;
  for (const Quantize format : kQuantizeFormats) {
    for (const DType dtype : kFloatTypes) {
      const std::int64_t widths[] = {512, 2880, 129, 1, 648};
      append(all, in_some_modes({.seed = 100 * turn,
                                 .tokens = {5, 3},
                                 .hidden = widths[turn % 5],
                                 .dtype = dtype,
                                 .alignment = 4,
                                 .quantize = format,
                                 .column_major_scales = turn % 2 == 1,
                                 .combine_hidden = 16},
                                turn));
      ++turn;
    }
  }
  for (const std::int64_t hidden : {7168, 2, 1050}) {
    append(all, in_some_modes({.seed = 100 * turn,
                               .tokens = {5, 3},
                               .hidden = hidden,
                               .dtype = hidden == 1050 ? DType::kFloat16 : DType::kBFloat16,
                               .scale_columns = 1,
                               .misalignment = hidden == 1050 ? 3 : 0,
                               .alignment = 4,
                               .quantize = Quantize::kNvfp4,
                               .column_major_scales = turn % 2 == 1,
                               .combine_hidden = 16},
                              turn));
    ++turn;
  }
  return all;
}

std::vector<Scenario> summing_scenarios() {
  std::vector<Scenario> all;
  int turn = 0;
  for (const DType dtype : kFloatTypes) {
    for (const std::int64_t hidden : {512, 333}) {
      for (const int biases : {0, 2}) {
        append(all, in_some_modes({.seed = 100 * turn,
                                   .tokens = {7, 5},
                                   .top_k = 6,
                                   .hidden = hidden,
                                   .routing = Routing::kRepeats,
                                   .combine_dtype = dtype,
                                   .biases = biases,
                                   .shared_bias = turn % 4 == 3,
                                   .weighted = turn % 5 != 4,
                                   .new_weights = turn % 5 == 2},
                                  turn));
        ++turn;
      }
    }
  }
  return all;
}

void run_vectorised_code(Rank& rank) {
  run_scenarios(rank, quantizing_scenarios());
  run_scenarios(rank, summing_scenarios());
  run_random(rank, 40, 500);
}

// Small enough for compute-sanitizer, yet it reaches aligned and unaligned rows of every kind of call.
void run_every_kernel_path(Rank& rank) {
  const std::vector<Scenario> bases = {
      {.tokens = {9, 5},
       .top_k = 3,
       .hidden = 2880,
       .routing = Routing::kSparse,
       .alignment = 4,
       .biases = 1},
      {.tokens = {9, 5},
       .top_k = 3,
       .hidden = 131,
       .routing = Routing::kRepeats,
       .row_gap = 1,
       .misalignment = 1,
       .combine_dtype = DType::kFloat16,
       .biases = 2},
      {.tokens = {6}, .hidden = 1024, .dtype = DType::kFloat8E4M3, .scale_columns = 8, .fp8_wire = true},
      {.tokens = {6},
       .hidden = 77,
       .dtype = DType::kFloat8E4M3,
       .scale_columns = 3,
       .transposed = true,
       .column_major_scales = true,
       .fp8_wire = true},
      {.tokens = {6}, .hidden = 2880, .quantize = Quantize::kFp8, .combine_dtype = DType::kFloat32},
      {.tokens = {6}, .hidden = 131, .dtype = DType::kFloat32, .quantize = Quantize::kFp8Ue8m0},
      {.tokens = {2}, .experts = 64, .top_k = 40, .hidden = 8},
      {.tokens = {1}, .experts = 2, .hidden = 70000, .dtype = DType::kFloat32},
      {.tokens = {9, 5}, .top_k = 6, .hidden = 2176, .quantize = Quantize::kFp8, .local_sms = {2}},
      {.tokens = {6}, .hidden = 2880, .quantize = Quantize::kMxfp8},
      {.tokens = {6}, .hidden = 131, .misalignment = 1, .quantize = Quantize::kMxfp8},
      {.tokens = {6}, .hidden = 2880, .scale_columns = 1, .quantize = Quantize::kNvfp4},
      {.tokens = {6}, .hidden = 130, .scale_columns = 1, .misalignment = 1, .quantize = Quantize::kNvfp4}};
  std::vector<Scenario> all;
  int turn = 0;
  for (const Scenario& base : bases) {
    append(all, rank.size() == 1 && turn < 2 ? in_every_mode(base) : in_some_modes(base, turn));
    ++turn;
  }
  run_scenarios(rank, all);

  Scenario streamed{.tokens = {300, 200}, .hidden = 512};
  rank.with_exchange({.num_experts = 8, .arena_bytes = 128 << 10}, [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, streamed);
    trip.run();
    trip.repeat_and_check(2, Layout::kExpert);
    exchange.barrier(rank.queue().stream());
  });

  streamed.tokens = {100, 70};
  streamed.local_sms = {2};
  rank.with_exchange({.num_experts = 8, .arena_bytes = 128 << 10}, [&](Exchange& exchange) {
    for (const Layout layout : {Layout::kExpert, Layout::kRank}) {
      streamed.layout = layout;
      RoundTrip(rank, exchange, streamed).run();
    }
  });
}

// Named so that it runs first: if it fails, nothing else is worth reading.
CONFORMANCE_CASE(ABasicRoundTrip, .suites = kAll) { run_scenarios(rank, std::vector<Scenario>(1)); }

CONFORMANCE_CASE(EveryModeOneRank, .ranks = 1, .suites = kThreads) {
  run_scenarios(rank, in_every_mode({.tokens = {19}, .top_k = 3, .alignment = 4, .sms = {3}}));
}

CONFORMANCE_CASE(EveryModeTwoRanks, .suites = kAll) {
  run_scenarios(rank, in_every_mode({.tokens = {19, 33}, .top_k = 3, .alignment = 4, .sms = {3}}));
}

CONFORMANCE_CASE(EveryModeEightRanks, .ranks = 8) {
  run_scenarios(rank, in_every_mode({.tokens = {9, 1, 20},
                                     .experts = 32,
                                     .top_k = 8,
                                     .hidden = 64,
                                     .routing = Routing::kSparse,
                                     .tight_capacity = true}));
}

CONFORMANCE_CASE(StandardShape, .ranks = 8, .suites = kThreads | kGlooNodes | kCudaNodes,
                 .nodes = {Nodes::kHalves}) {
  const Scenario standard{.tokens = {rank.on_gpu() ? 48 : 6},
                          .experts = 256,
                          .top_k = 8,
                          .hidden = 7168,
                          .dtype = DType::kFloat8E4M3,
                          .scale_columns = 56,
                          .tight_capacity = true,
                          .sms = {rank.on_gpu() ? 16 : 1}};
  run_scenarios(rank, in_some_modes(standard, 1));
}

CONFORMANCE_CASE(Quantizing) { run_scenarios(rank, quantizing_scenarios()); }

CONFORMANCE_CASE(SummingOrder, .ranks = 3) { run_scenarios(rank, summing_scenarios()); }

CONFORMANCE_CASE(PreQuantizedRowsTravelAsBytes) {
  const Scenario fp8{.hidden = 2880, .dtype = DType::kFloat8E4M3, .scale_columns = 23, .alignment = 8};
  const Scenario mxfp8{
      .hidden = 2880, .dtype = DType::kFloat8E4M3, .scale_columns = 90, .scale_dtype = DType::kFloat8E8M0};
  const Scenario nvfp4{
      .hidden = 1440, .dtype = DType::kFloat4E2M1x2, .scale_columns = 180, .scale_dtype = DType::kFloat8E4M3};
  Scenario column_major = fp8;
  column_major.transposed = column_major.column_major_scales = true;
  std::vector<Scenario> all = in_every_mode(column_major);
  for (const Scenario& base : {fp8, mxfp8, nvfp4}) append(all, in_some_modes(base, base.scale_columns));
  run_scenarios(rank, all);
}

CONFORMANCE_CASE(RankRowsCombineAnyHandle, .ranks = 3) {
  run_scenarios(rank,
                in_every_mode({.tokens = {11, 4}, .top_k = 4, .hidden = 40, .combine_rank_rows = true}));
}

CONFORMANCE_CASE(Fp8WireStaysWithinItsBound, .ranks = 4) {
  std::vector<Scenario> all;
  for (const DType dtype : kFloatTypes) {
    for (const std::int64_t hidden : {2880, 333}) {
      append(all, in_some_modes({.tokens = {6},
                                 .experts = 32,
                                 .top_k = 8,
                                 .hidden = hidden,
                                 .tight_capacity = true,
                                 .combine_dtype = dtype,
                                 .fp8_wire = true},
                                std::ssize(all)));
    }
  }
  const double error = run_scenarios(rank, all);
  if (rank.index() == 0) std::printf("fp8_wire: largest error, relative to the result's norm: %.4f\n", error);
  require(error > 0.01 && error < 0.03, "the relative error is ", error, ", not that of E4M3 (about 0.025)");
}

CONFORMANCE_CASE(RandomOneRank, .ranks = 1, .suites = kThreads) { run_random(rank, 40); }
CONFORMANCE_CASE(RandomTwoRanks, .suites = kAll) { run_random(rank, 150); }
CONFORMANCE_CASE(RandomThreeRanks, .ranks = 3, .suites = kAll) { run_random(rank, 80); }
CONFORMANCE_CASE(RandomFiveRanks, .ranks = 5) { run_random(rank, 40); }
CONFORMANCE_CASE(RandomEightRanks, .ranks = 8) { run_random(rank, 30); }

CONFORMANCE_CASE(PortableCpuCode, .suites = kCpuThreads, .variable = "MOEFERRY_CPU_ISA",
                 .value = "portable") {
  run_vectorised_code(rank);
}
CONFORMANCE_CASE(Avx2Code, .suites = kCpuThreads, .variable = "MOEFERRY_CPU_ISA", .value = "avx2") {
  run_vectorised_code(rank);
}
CONFORMANCE_CASE(VectorCopies, .ranks = 3, .suites = kCudaThreads, .variable = "MOEFERRY_BULK_COPIES",
                 .value = "0") {
  run_vectorised_code(rank);
}

CONFORMANCE_CASE(MemcheckOneRank, .ranks = 1, .suites = kThreads) { run_every_kernel_path(rank); }
CONFORMANCE_CASE(MemcheckOneRankVectorCopies, .ranks = 1, .suites = kCudaThreads,
                 .variable = "MOEFERRY_BULK_COPIES", .value = "0") {
  run_every_kernel_path(rank);
}
CONFORMANCE_CASE(MemcheckTwoRanks, .suites = kCpuProcesses | kCudaProcesses) { run_every_kernel_path(rank); }

CONFORMANCE_CASE(MemcheckOnNodes, .ranks = 4, .suites = kThreadNodes | kCudaNodes) {
  run_every_kernel_path(rank);
}

CONFORMANCE_CASE(WithoutAnAllocator, .suites = kAll) {
  run_scenarios(rank,
                in_some_modes({.tokens = {19, 0}, .quantize = Quantize::kFp8, .library_allocates = true}, 0));
}

}  // namespace
}  // namespace moeferry::verify
