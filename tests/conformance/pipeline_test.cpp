// Calls whose local work runs apart from the link's. Ranks choose that for themselves, so most cases mix both
// kinds.

#include <chrono>
#include <thread>

#include "case.hpp"

namespace moeferry::verify {
namespace {

/// No mailbox holds these batches, and their combines take several rounds.
void run_in_a_small_arena(Rank& rank, const std::vector<Scenario>& all,
                          std::int64_t arena_bytes = 256 << 10) {
  Options options = options_for(all, rank.size());
  options.arena_bytes = arena_bytes;
  options.split_tokens = 0;
  rank.with_exchange(options, [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      trip.run();
      if (!trip.reference().scenario().zero_copy)
        trip.repeat_and_check(7, trip.reference().scenario().layout);
    });
  });
}

std::vector<Scenario> whole_calls(const Scenario& base) {
  std::vector<Scenario> all = in_every_mode(base);
  std::erase_if(all, [](const Scenario& scenario) { return scenario.split; });
  return all;
}

CONFORMANCE_CASE(PipelinedInEveryMode, .ranks = 3, .suites = kThreads | kCpuProcesses) {
  run_in_a_small_arena(rank, whole_calls({.tokens = {150, 61, 0},
                                          .top_k = 4,
                                          .routing = Routing::kRepeats,
                                          .alignment = 4,
                                          .biases = 1,
                                          .sms = {2, 1},
                                          .local_sms = {3, 2, 0}}));
}

CONFORMANCE_CASE(PipelinedWithScales, .ranks = 4, .suites = kThreads) {
  const Scenario base{
      .tokens = {90, 130}, .top_k = 3, .hidden = 300, .routing = Routing::kSparse, .local_sms = {1, 4, 4}};
  Scenario quantized = base;
  quantized.quantize = Quantize::kFp8;
  quantized.column_major_scales = quantized.fp8_wire = true;
  Scenario scaled = base;
  scaled.dtype = DType::kFloat8E4M3;
  scaled.scale_columns = 3;
  scaled.misalignment = 1;
  scaled.combine_dtype = DType::kFloat32;
  for (const Scenario& scenario : {quantized, scaled}) run_in_a_small_arena(rank, whole_calls(scenario));
}

// The batches fit the mailbox, and each token has about three rows on each rank.
CONFORMANCE_CASE(CopiedBehindAndSummedAheadInEveryMode, .suites = kThreads | kCpuProcesses) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    run_scenarios(rank, whole_calls({.tokens = {23, 9},
                                     .top_k = 6,
                                     .routing = Routing::kRepeats,
                                     .combine_dtype = dtype,
                                     .biases = dtype == DType::kFloat16 ? 1 : 0,
                                     .local_sms = {3, dtype == DType::kFloat32 ? 2 : 0}}));
  }
}

// A GPU moves these rows in pieces of 2 KiB, each with 32 words of the scales and a few of the terms at a
// time.
CONFORMANCE_CASE(CopiedBehindAndSummedAheadInManyPieces, .suites = kThreads) {
  const Scenario base{.tokens = {7, 3}, .experts = 48, .top_k = 14, .hidden = 4224, .local_sms = {2, 3}};
  Scenario quantized = base;
  quantized.quantize = Quantize::kFp8;
  quantized.column_major_scales = true;
  Scenario scaled = base;
  scaled.dtype = DType::kFloat8E4M3;
  scaled.hidden = 2064;
  scaled.scale_columns = 101;
  scaled.combine_dtype = DType::kFloat32;
  Scenario many_slots = base;
  many_slots.top_k = 40;
  many_slots.hidden = 1032;
  for (const Scenario& scenario : {quantized, scaled, many_slots}) run_scenarios(rank, whole_calls(scenario));
}

// By this shape rank 0 would go through the stage, and its peer through the mailbox.
CONFORMANCE_CASE(AShapeThatClaimsMoreTokensIsRefused, .suites = kThreads) {
  const std::vector<Scenario> all{{.local_sms = {2, 0}}};
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, all.front());
    trip.dispatch();
    Handle handle = trip.dispatched().handle;
    if (rank.index() == 0) handle.shape.max_tokens = 100;
    CombineArgs args = trip.combine_args();
    args.handle = &handle;
    require_error(exchange, {Status::kInvalidArgument}, {"handle"}, [&] { exchange.combine(args); });
    trip.run();
  });
}

// After its host wait, a pipelined rank finds that a peer needs more rounds than a pipeline makes.
CONFORMANCE_CASE(PipelinedStartOfAStreamedDispatch, .suites = kThreads) {
  run_in_a_small_arena(rank, whole_calls({.tokens = {60, 400}, .local_sms = {2}}), 64 << 10);
}

void run_back_to_back_under_skew(Rank& rank, std::int64_t arena_bytes, int turns) {
  std::vector<Scenario> all;
  for (const Layout layout : {Layout::kExpert, Layout::kRank}) {
    all.push_back(
        {.tokens = {140, 90}, .top_k = 4, .layout = layout, .host_wait = false, .local_sms = {2, 3, 0}});
  }
  Options options = options_for(all, rank.size());
  options.arena_bytes = arena_bytes;
  rank.with_exchange(options, [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      for (int turn = 0; turn < repeats(rank, turns); ++turn) {
        if (turn % rank.size() == rank.index()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        both_calls(trip);
      }
      both_checks(trip);
    });
  });
}

CONFORMANCE_CASE(PipelinedCallsBackToBackUnderSkew, .ranks = 4, .suites = kThreads) {
  run_back_to_back_under_skew(rank, 256 << 10, 30);
}

// In five rounds. By expert, local kernels make the further copies, and the sums that carriers pull.
CONFORMANCE_CASE(LocalPartsOfStepsBackToBackUnderSkew, .ranks = 4, .suites = kNodes,
                 .nodes = {Nodes::kHalves, Nodes::kLastApart, Nodes::kInterleaved}) {
  run_back_to_back_under_skew(rank, 32 << 10, 8);
}

// Large enough for a GPU to pipeline by default, in several parts and rounds.
CONFORMANCE_CASE(PipelinedByDefault, .ranks = 4, .suites = kCudaThreads) {
  const Scenario base{
      .tokens = {1400, 700, 1400, 40}, .experts = 32, .top_k = 3, .hidden = 7168, .sms = {2, 1}};
  run_scenarios(rank, in_some_modes(base, 0));
}

}  // namespace
}  // namespace moeferry::verify
