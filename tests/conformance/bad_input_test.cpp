// Bad input gets an error that names its cause, no rank hangs, and the exchange works afterwards.

#include <cmath>
#include <thread>

#include "case.hpp"

namespace moeferry::verify {
namespace {

using Words = std::vector<std::string>;

// Rank 1 is at fault and must be told why. Its peers only have to fail.
template <typename Call>
void require_refusal(Rank& rank, Exchange& exchange, const Words& words, Call call) {
  if (rank.index() == 1) return require_error(exchange, {Status::kInvalidArgument}, words, call);
  require_error(exchange, {Status::kInvalidArgument, Status::kMismatch}, {"rank 1"}, call);
}

template <typename Args>
struct Spoiler {
  Words words;
  std::function<void(Args&)> spoil;
};

Device other_kind(Device device) {
  return {device.kind == DeviceKind::kCpu ? DeviceKind::kCuda : DeviceKind::kCpu, 0};
}

void dispatch_and_finish(Exchange& exchange, const DispatchArgs& args, Dispatched& keep) {
  keep = exchange.dispatch(args);
  if (args.options.split) exchange.finish(keep.ticket, args.options.stream);
}

// Runs `body` in a few modes, each followed by a round trip that must be right. Where a failure without a
// host wait is slow, FailuresWithoutAHostWait stands in for those modes.
template <typename Body>
void in_each_delivery(Rank& rank, const Scenario& base, Body body) {
  const std::vector<Scenario> all = in_some_modes(base, 0);
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      if (trip.reference().scenario().host_wait || !restarts_after_failures(exchange)) body(exchange, trip);
      trip.run();
    });
  });
}

CONFORMANCE_CASE(BadExpertIds, .suites = kAll) {
  in_each_delivery(rank, {}, [&](Exchange& exchange, RoundTrip& trip) {
    for (const std::int64_t id : {std::int64_t{8}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
      DispatchArgs args = trip.dispatch_args();
      const Array ids = rank.buffers().array(DType::kInt64, 4, 2);
      const std::int64_t values[8] = {0, 1, 2, 3, 4, id, 6, 7};
      rank.queue().upload(ids.data, values, sizeof values);
      if (rank.index() == 1) args.topk_idx = ids;
      Dispatched got;
      require_refusal(rank, exchange, {"topk_idx", text(id), "8"},
                      [&] { dispatch_and_finish(exchange, args, got); });
      rank.buffers().check_guards();
    }
  });
}

CONFORMANCE_CASE(RanksThatDisagree, .ranks = 3) {
  in_each_delivery(rank, {}, [&](Exchange& exchange, RoundTrip& trip) {
    const Stream stream = rank.queue().stream();
    DispatchArgs args = trip.dispatch_args();
    if (rank.index() == 1) args.x.cols = 255;
    Dispatched got;
    require_error(exchange, {Status::kMismatch}, {"hidden", "255", "256"},
                  [&] { dispatch_and_finish(exchange, args, got); });
    trip.dispatch();
    trip.finish();
    require_error(exchange, {Status::kMismatch}, {"dispatch", "combine"}, [&] {
      if (rank.index() == 1) return exchange.finish(exchange.combine(trip.combine_args()), stream);
      dispatch_and_finish(exchange, trip.dispatch_args(), got);
    });
  });
}

void reject_on_rank_1(Rank& rank, Exchange& exchange, RoundTrip& trip) {
  if (rank.index() == 1) return exchange.reject(rank.queue().stream());
  Dispatched got;
  require_error(exchange, {Status::kInvalidArgument}, {"rank 1"},
                [&] { dispatch_and_finish(exchange, trip.dispatch_args(), got); });
}

CONFORMANCE_CASE(OneRankRejects, .ranks = 3) {
  in_each_delivery(rank, {}, std::bind_front(reject_on_rank_1, std::ref(rank)));
}

// Each kind of failure once. Rank r has queued r more round trips by the time it looks.
CONFORMANCE_CASE(FailuresWithoutAHostWait, .ranks = 3) {
  const Scenario scenario{.host_wait = false, .tight_capacity = true};
  rank.with_exchange(options_for({&scenario, 1}, rank.size()), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, scenario);
    const auto require_failure = [&](Status status, const Words& words, const DispatchArgs& args) {
      Dispatched got;
      require_error(exchange, {status}, words, [&] {
        got = exchange.dispatch(args);
        for (int ahead = 0; ahead < rank.index(); ++ahead) both_calls(trip);
      });
      trip.run();
    };
    DispatchArgs narrow = trip.dispatch_args();
    if (rank.index() == 1) narrow.x.cols = 255;
    require_failure(Status::kMismatch, {"hidden", "255"}, narrow);

    DispatchArgs crowded = trip.dispatch_args();
    --crowded.capacity;
    require_failure(Status::kInvalidArgument, {"capacity"}, crowded);

    DispatchArgs misrouted = trip.dispatch_args();
    const Array poisoned_ids = rank.buffers().array(DType::kInt64, 4, 2);
    if (rank.index() == 1) misrouted.topk_idx = poisoned_ids;
    require_failure(Status::kInvalidArgument, {"topk_idx", "rank 1"}, misrouted);

    reject_on_rank_1(rank, exchange, trip);
    trip.run();
  });
}

// Rank 1 never makes the second call. What rank 0 sent for it must not pass for part of a later one.
CONFORMANCE_CASE(SecondSplitStartBehindAFailingOne, .suites = kOneNode) {
  const Scenario scenario{.host_wait = false, .split = true};
  rank.with_exchange(options_for({&scenario, 1}, rank.size()), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, scenario);
    DispatchArgs args = trip.dispatch_args();
    if (rank.index() == 1) args.x.cols = 255;
    const Dispatched first = exchange.dispatch(args);
    if (rank.index() == 0) trip.dispatch();
    rank.quietly([] {});
    require_error(exchange, {Status::kMismatch}, {"hidden"},
                  [&] { exchange.finish(first.ticket, args.options.stream); });
    if (rank.index() == 0)
      require_error(exchange, {Status::kInvalidArgument}, {"no result"}, [&] { trip.finish(); });
    for (const int seed : {2, 3}) {
      trip.reseed(seed);
      if (rank.index() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      trip.run();
    }
  });
}

CONFORMANCE_CASE(CombineBufferTooLargeOnOneRank) {
  const Scenario scenario{.zero_copy = true, .zero_copy_combine = true};
  rank.with_exchange(options_for({&scenario, 1}, rank.size()), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, scenario);
    trip.dispatch();
    require_refusal(rank, exchange, {"65536", "zero_copy_rows"}, [&] {
      if (rank.index() != 1) return trip.combine();
      exchange.combine_buffer(trip.dispatched().x, DType::kFloat32, 65536, rank.queue().stream());
    });
    trip.run();
  });
}

// Rank 1 would refuse the call, but it is masked. Rank 0 must not write beyond its mailbox.
CONFORMANCE_CASE(SplitCombineTooLargeForAMaskedRank, .suites = kOneNode) {
  const Options options{
      .num_experts = 8, .hidden = 256, .top_k = 2, .max_tokens = 600, .split_tokens = 4, .maskable = true};
  rank.with_exchange(options, [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, {.tokens = {4, 600}});
    trip.dispatch();
    trip.check_dispatch();
    if (rank.index() == 1) return;
    CombineArgs args = trip.combine_args();
    args.options.split = true;
    exchange.set_masked(1, true, args.options.stream);
    require_error(exchange, {Status::kInvalidArgument}, {"split_tokens"},
                  [&] { exchange.finish(exchange.combine(args), args.options.stream); });
  });
}

CONFORMANCE_CASE(TooManyTokens) {
  const Scenario valid{.tokens = {4, 128}};
  rank.with_exchange(options_for({&valid, 1}, rank.size()), [&](Exchange& exchange) {
    for (const bool host_wait : {true, false}) {
      RoundTrip trip(rank, exchange, {.tokens = {4, 129, 4, 4}, .host_wait = host_wait});
      DispatchArgs args = trip.dispatch_args();
      args.max_tokens = 0;
      Dispatched got;
      require_refusal(rank, exchange, {"129", "128"}, [&] { dispatch_and_finish(exchange, args, got); });
      RoundTrip(rank, exchange, valid).run();
    }
  });
}

CONFORMANCE_CASE(OverflowReachesEveryRank, .ranks = 3) {
  const Scenario crowded{
      .tokens = {10}, .experts = 9, .routing = Routing::kSameExperts, .tight_capacity = true};
  in_each_delivery(rank, crowded, [&](Exchange& exchange, RoundTrip& trip) {
    DispatchArgs args = trip.dispatch_args();
    const std::int64_t needed = args.capacity--;
    Dispatched got;
    require_error(exchange, {Status::kInvalidArgument}, {"capacity", text(needed), text(args.capacity)},
                  [&] { dispatch_and_finish(exchange, args, got); });
    rank.buffers().check_guards();
  });
}

CONFORMANCE_CASE(BadDispatchArguments) {
  const std::vector<Spoiler<DispatchArgs>> spoilers = {
      {{"topk_idx", "float32"}, [](auto& a) { a.topk_idx.dtype = DType::kFloat32; }},
      {{"topk_idx", "3", "4"}, [](auto& a) { a.topk_idx.rows = 3; }},
      {{"topk_idx"}, [](auto& a) { a.topk_idx = {}; }},
      {{"topk_weights", "float16"}, [](auto& a) { a.topk_weights.dtype = DType::kFloat16; }},
      {{"topk_weights", "1", "2"}, [](auto& a) { a.topk_weights.cols = 1; }},
      {{"x", "cuda", "cpu"}, [](auto& a) { a.x.device = other_kind(a.x.device); }},
      {{"x"}, [](auto& a) { a.x.data = nullptr; }},
      {{"x", "2"}, [](auto& a) { a.x.col_stride = 2; }},
      {{"x", "-1"}, [](auto& a) { a.x.rows = -1; }},
      {{"x", text(kMaxRowBytes)}, [](auto& a) { a.x.cols = a.x.row_stride = kMaxRowBytes; }},
      {{"x"}, [](auto& a) { a.x.dtype = static_cast<DType>(99); }},
      {{"scales"}, [](auto& a) { a.scales = a.topk_weights, a.scales.rows = 2; }},
      {{"quantised", "uint8"}, [](auto& a) { a.quantize = Quantize::kFp8, a.x.dtype = DType::kUInt8; }},
      {{"layout", "9"}, [](auto& a) { a.layout = static_cast<Layout>(9); }},
      {{"alignment", "0"}, [](auto& a) { a.alignment = 0; }},
      {{"capacity", "-5"}, [](auto& a) { a.capacity = -5; }},
      {{"num_experts", text(kMaxExperts)}, [](auto& a) { a.num_experts = kMaxExperts + 1; }},
      {{"num_sms", "-1"}, [](auto& a) { a.options.num_sms = -1; }}};
  in_each_delivery(rank, {}, [&](Exchange& exchange, RoundTrip& trip) {
    for (const auto& [words, spoil] : spoilers) {
      DispatchArgs args = trip.dispatch_args();
      if (rank.index() == 1) spoil(args);
      Dispatched got;
      require_refusal(rank, exchange, words, [&] { dispatch_and_finish(exchange, args, got); });
    }
  });
}

CONFORMANCE_CASE(BadCombineArguments) {
  Handle foreign;
  const std::vector<Spoiler<CombineArgs>> spoilers = {
      {{"handle"}, [](auto& a) { a.handle = nullptr; }},
      {{"handle", "exchange"},
       [&](auto& a) {
         foreign = *a.handle;
         ++foreign.shape.exchange_id;
         a.handle = &foreign;
       }},
      {{"x", "uint8"}, [](auto& a) { a.x.dtype = a.out.dtype = DType::kUInt8; }},
      {{"x", "rows"}, [](auto& a) { --a.x.rows; }},
      {{"out", "3", "4"}, [](auto& a) { a.out.rows = 3; }},
      {{"out", "255", "256"}, [](auto& a) { a.out.cols = 255; }},
      {{"out", "float16"}, [](auto& a) { a.out.dtype = DType::kFloat16; }},
      {{"out"}, [](auto& a) { a.out.device = other_kind(a.out.device); }},
      {{"bias"}, [](auto& a) { a.bias[1] = a.out, a.bias[1].cols = 8; }},
      {{"reduction", "7"}, [](auto& a) { a.reduction = static_cast<Reduction>(7); }}};
  in_each_delivery(rank, {}, [&](Exchange& exchange, RoundTrip& trip) {
    trip.dispatch();
    trip.finish();
    for (const auto& [words, spoil] : spoilers) {
      CombineArgs args = trip.combine_args();
      rank.queue().fill(args.out.data, 0, args.out.rows * args.out.cols * size_of(args.out.dtype));
      if (rank.index() == 1) spoil(args);
      require_refusal(rank, exchange, words,
                      [&] { exchange.finish(exchange.combine(args), args.options.stream); });
      if (rank.index() == 1) continue;
      const std::vector<float> out = decode_row(rank.buffers().read(args.out), args.out.dtype);
      require(std::ranges::all_of(out, [](float value) { return std::isnan(value); }),
              "a failed combine must fill its output with NaN");
    }
  });
}

// Rank 0 has few tokens, so its start goes ahead. It must not disturb the call that rank 1 is still in.
CONFORMANCE_CASE(SplitCombineTooLargeOnOneRank, .suites = kOneNode) {
  rank.with_exchange({.num_experts = 8, .hidden = 256, .top_k = 2, .max_tokens = 600, .split_tokens = 4},
                     [&](Exchange& exchange) {
                       RoundTrip trip(rank, exchange, {.tokens = {4, 600}});
                       RoundTrip other(rank, exchange, {.seed = 2, .tokens = {4, 600}});
                       trip.dispatch();
                       other.dispatch();
                       CombineArgs args = other.combine_args();
                       args.options.split = true;
                       for (int round = 0; round < 5; ++round) {
                         trip.combine();
                         require_refusal(rank, exchange, {"600", "split_tokens"}, [&] {
                           exchange.finish(exchange.combine(args), args.options.stream);
                         });
                         trip.check_combine();
                       }
                     });
}

CONFORMANCE_CASE(CallsThatTheArenaCannotHold) {
  const Scenario fits{.host_wait = false};
  rank.with_exchange({.num_experts = 8,
                      .hidden = 256,
                      .top_k = 2,
                      .max_tokens = 4,
                      .arena_bytes = 64 << 10,
                      .split_tokens = 4,
                      .zero_copy_slots = 1},
                     [&](Exchange& exchange) {
                       const std::vector<Scenario> too_large = {
                           {.hidden = 1 << 20},
                           {.hidden = 1 << 16, .host_wait = false, .split = true},
                           {.hidden = 1 << 13, .layout = Layout::kRank, .zero_copy = true}};
                       for (const Scenario& scenario : too_large) {
                         RoundTrip trip(rank, exchange, fits);
                         DispatchArgs args = trip.dispatch_args();
                         const Array x = rank.buffers().array(DType::kBFloat16, 4, scenario.hidden);
                         args.x = x;
                         args.layout = scenario.layout;
                         args.zero_copy = scenario.zero_copy;
                         args.options.split = scenario.split;
                         Dispatched got;
                         require_error(exchange, {Status::kInvalidArgument}, {},
                                       [&] { dispatch_and_finish(exchange, args, got); });
                         trip.run();
                       }
                     });
}

}  // namespace
}  // namespace moeferry::verify
