// Dead, slow and aborting ranks, on both back ends.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <thread>

#include "devices.hpp"
#include "system/os.hpp"

namespace moeferry::testing {
namespace {

class Faults : public OnEachDevice {};

/// Shows that a fault has left the device and the group usable.
void expect_new_exchange_works(const Member& me, Traffic& traffic, const Ranks& ranks = {}) {
  Exchange fresh(me.group(ranks), traffic.options());
  traffic.round_trip(fresh);
  fresh.close();
}

bool all_nan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

TEST_P(Faults, SurvivorsNameAKilledRankAndGoOnWithoutIt) {
  run(4, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options());
    traffic.round_trip(exchange);
    me.meet();
    if (me.rank == 2) me.die();
    EXPECT_LT(seconds_taken([&] {
                EXPECT_TRUE(fails([&] { traffic.dispatch(exchange); }, Status::kPeerLost, {2}, {"rank 2"}));
              }),
              2.0);
    EXPECT_TRUE(fails([&] { exchange.barrier(); }, Status::kPeerLost, {2}));

    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 1, 3}));
    traffic.round_trip(exchange);

    // The second death comes between dispatch and combine.
    traffic.dispatch(exchange);
    exchange.check();
    me.meet({0, 1, 3});
    if (me.rank == 1) me.die();
    std::optional<Error> error = error_of([&] { traffic.combine(exchange); });
    if (!error) {
      EXPECT_TRUE(all_nan(traffic.output()));
      error = error_of([&] { exchange.check(); });
    }
    EXPECT_TRUE(is_error(error, Status::kPeerLost, {1}));

    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 3}));
    traffic.round_trip(exchange);
    exchange.close();
  });
}

TEST_P(Faults, ASlowRankIsWaitedForAndShowsInTheStats) {
  run(3, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options(10));
    if (me.rank == 1) sleep_seconds(3);
    traffic.round_trip(exchange);

    const Stats stats = exchange.stats();
    EXPECT_EQ(stats.calls, 2U);
    ASSERT_EQ(stats.wait_seconds.size(), 3U);
    for (int peer = 0; peer < me.size; ++peer) {
      EXPECT_EQ(stats.wait_seconds[peer] > 2, peer == 1 && me.rank != 1) << stats.wait_seconds[peer];
    }
    std::vector<std::uint64_t> expected(Traffic::kExperts);
    for (int source = 0; source < me.size; ++source) {
      for (int pair = 0; pair < Traffic::kTokens * Traffic::kTopK; ++pair) {
        const int expert = Traffic::expert_of(source, 2, pair / Traffic::kTopK, pair % Traffic::kTopK);
        expected[expert] += std::ranges::count(exchange.experts_of(me.rank), expert);
      }
    }
    EXPECT_EQ(stats.tokens_per_expert, expected);
  });
}

TEST_P(Faults, ALateRankIsNamedAtTheDeadline) {
  run(3, [](const Member& me, Traffic& traffic) {
    // The first exchange also loads the kernels, which must not count against a short timeout.
    expect_new_exchange_works(me, traffic);
    Exchange exchange(me.group(), traffic.options(1));
    const auto times_out = [&] {
      EXPECT_TRUE(fails([&] { traffic.dispatch(exchange); }, Status::kPeerTimeout, {1}, {"rank 1"}));
    };
    if (me.rank != 1) {
      EXPECT_GT(seconds_taken(times_out), 0.5);
    }
    me.meet();
    if (me.rank == 1) {
      EXPECT_TRUE(fails(
          [&] {
            // The peers did post their part of the first call.
            for (int trip = 0; trip < 2; ++trip) traffic.round_trip(exchange);
          },
          Status::kPeerTimeout, {1}));
    }
    exchange.close();
    expect_new_exchange_works(me, traffic);
  });
}

TEST_P(Faults, AbortFromAnotherThreadWakesThisRankAndItsPeers) {
  run(3, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options());
    traffic.round_trip(exchange);
    me.meet();
    // Rank 2 stays away, so that the others are waiting.
    if (me.rank != 2) {
      const std::jthread aborter([&] {
        sleep_seconds(0.2);
        if (me.rank == 0) exchange.abort();
      });
      EXPECT_TRUE(fails([&] { traffic.dispatch(exchange); }, Status::kAborted, {0}, {"rank 0"}));
    }
    me.meet();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kAborted, {0}));
    exchange.close();
    expect_new_exchange_works(me, traffic);
  });
}

TEST_P(Faults, CtrlCInterruptsAWait) {
  run(2, [](const Member& me, Traffic& traffic) {
    static std::atomic<bool> pressed = false;
    std::signal(SIGINT, [](int) { pressed = true; });
    Options options = traffic.options();
    options.interrupted = [] { return pressed.load(); };
    Exchange exchange(me.group(), options);
    me.meet();
    if (me.rank == 0) {
      const std::jthread user([] {
        sleep_seconds(0.2);
        raise(SIGINT);
      });
      EXPECT_TRUE(fails([&] { traffic.dispatch(exchange); }, Status::kAborted, {0}, {"interrupted"}));
    }
    me.meet();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kAborted, {0}, {"interrupted"}));
  });
}

TEST_P(Faults, PeersHearOfATimeoutThatTheCallerDoesNotLookAt) {
  run(3, [](const Member& me, Traffic& traffic) {
    expect_new_exchange_works(me, traffic);
    Exchange exchange(me.group(), traffic.options(me.rank == 0 ? 1 : 15));
    traffic.dispatch(exchange);
    me.meet();
    const auto combine = [&] { traffic.combine(exchange); };
    const auto check = [&] { exchange.check(); };
    std::optional<Error> early;
    if (me.rank != 2) early = error_of(combine);
    if (me.rank == 1) {
      EXPECT_TRUE(is_error(early ? early : error_of(check), Status::kPeerTimeout, {2}));
    }
    me.meet();
    if (me.rank == 2) return;
    EXPECT_TRUE(all_nan(traffic.output()));
    EXPECT_TRUE(fails(check, Status::kPeerTimeout, {2}));
  });
}

TEST_P(Faults, AMaskableExchangeLeavesOutMaskedAndDeadRanks) {
  run(3, [](const Member& me, Traffic& traffic) {
    Options options = traffic.options();
    options.maskable = true;
    Exchange exchange(me.group(), options);
    const Stream stream = traffic.queue().stream();
    const Memory mask = traffic.queue().allocate(3 * sizeof(std::int32_t));
    const auto expect_trip_without = [&](const Ranks& absent) {
      traffic.load();
      traffic.dispatch(exchange, Mode::kSplit);
      traffic.combine(exchange, Mode::kSplit);
      std::vector<int> experts;
      std::vector<std::int32_t> expected_mask(3);
      for (const int rank : absent) {
        std::ranges::copy(exchange.experts_of(rank), std::back_inserter(experts));
        expected_mask[rank] = 1;
      }
      traffic.verify(exchange, experts);
      exchange.copy_mask(static_cast<std::int32_t*>(mask.get()), stream);
      EXPECT_EQ(traffic.read_words(mask.get(), 3), expected_mask);
    };

    expect_trip_without({});
    me.meet();
    if (me.rank == 2) me.die();
    expect_trip_without({2});
    // A loss that is masked does not turn fatal later.
    sleep_seconds(1.3);
    expect_trip_without({2});
    me.meet({0, 1});
    if (me.rank == 0) {
      exchange.set_masked(1, true, stream);
      expect_trip_without({1, 2});
    }
    me.meet({0, 1});
    exchange.close();
  });
}

MOEFERRY_ON_EACH_DEVICE(Faults);

}  // namespace
}  // namespace moeferry::testing
