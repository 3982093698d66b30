// Ranks that were masked: what they can still touch, and how they come back.

#include <thread>

#include "devices.hpp"
#include "system/os.hpp"

namespace moeferry::testing {
namespace {

class Masks : public OnEachDevice {};

Exchange maskable_exchange(const Member& me, const Traffic& traffic) {
  Options options = traffic.options();
  options.maskable = true;
  return {me.group(), options};
}

TEST_P(Masks, RanksThatAbandonedAStepAtDifferentCallsRejoinAlsoInGraphs) {
  run(3, [](const Member& me, Traffic& traffic) {
    Exchange exchange = maskable_exchange(me, traffic);
    const Stream stream = traffic.queue().stream();
    const std::function<void()> step = traffic.capture_step(exchange, Mode::kSplit);
    for (const bool replays : {true, false}) {
      exchange.set_masked(-1, true, stream);
      for (int call = 0; call < (replays ? me.rank : 3 * (2 - me.rank)); ++call)
        traffic.dispatch(exchange, Mode::kSplit);
      traffic.queue().synchronize();
      me.meet();
      // The others must wait for the count of a rank that is late.
      if (me.rank != 1) sleep_seconds(0.1);
      exchange.set_masked(-1, false, stream);
      for (int trip = 0; trip < 3; ++trip) {
        if (!replays) {
          traffic.round_trip(exchange, trip == 0 ? Mode::kHostWait : Mode::kSplit);
          continue;
        }
        traffic.load();
        step();
        traffic.verify(exchange);
      }
      me.meet();
    }
    exchange.close();
  });
}

TEST_P(Masks, LiftingAMaskOnOneRankLeavesRanksThatAreInStepSo) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange = maskable_exchange(me, traffic);
    for (int trip = 0; trip < 6; ++trip) {
      traffic.load();
      if (me.rank == 1) sleep_seconds(0.02);
      if (trip % 3 != me.rank) exchange.set_masked(-1, false, traffic.queue().stream());
      traffic.dispatch(exchange, Mode::kSplit);
      traffic.combine(exchange, Mode::kSplit);
      traffic.verify(exchange);
    }
    EXPECT_EQ(exchange.stats().calls, 12U);
    me.meet();
    exchange.close();
  });
}

// Only rank 0 still expects rank 2. Rank 1's deadline falls after rank 0 has given up, and before it has
// caught up.
TEST_P(Masks, ARankThatHasJustMaskedAnotherGetsTimeToCatchUp) {
  run(3, [](const Member& me, Traffic& traffic) {
    Options options = traffic.options(2);
    options.maskable = true;
    me.meet();
    Exchange exchange(me.group(), options);
    me.meet();
    if (me.rank == 1) exchange.set_masked(2, true, traffic.queue().stream());
    if (me.rank != 2) {
      if (me.rank == 1) sleep_seconds(0.1);
      traffic.dispatch(exchange, Mode::kSplit);
      traffic.queue().synchronize();
      if (me.rank == 0) sleep_seconds(0.3);
      traffic.combine(exchange, Mode::kSplit);
      traffic.verify(exchange, exchange.experts_of(2));
    }
    me.meet();
  });
}

TEST_P(Masks, TheLateRowsOfAMaskedRankLandInNoLaterCall) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange = maskable_exchange(me, traffic);
    const Stream stream = traffic.queue().stream();
    traffic.round_trip(exchange, Mode::kSplit);
    me.meet();
    if (me.rank == 1) {
      // A call that is not split sends its rows without looking, as a rank does that wakes in mid-send.
      me.meet();
      CombineArgs late = traffic.combine_args();
      late.reduction = Reduction::kAtHome;
      std::jthread stopper([&] {
        sleep_seconds(0.3);
        me.meet();
        me.meet();
        exchange.abort();
      });
      error_of([&] { exchange.combine(late); });
      return;
    }
    exchange.set_masked(1, true, stream);
    // Call 3 is a barrier and call 4 the dispatch, so that the combine has the mailbox of rank 1's call 3.
    exchange.barrier(stream);
    traffic.load();
    traffic.dispatch(exchange, Mode::kSplit);
    CombineArgs args = traffic.combine_args(Mode::kSplit);
    args.reduction = Reduction::kAtHome;
    const Ticket ticket = exchange.combine(args);
    traffic.queue().synchronize();
    me.meet();
    me.meet();
    exchange.finish(ticket, stream);
    traffic.verify(exchange, exchange.experts_of(1));
    me.meet();
  });
}

MOEFERRY_ON_EACH_DEVICE(Masks);

}  // namespace
}  // namespace moeferry::testing
