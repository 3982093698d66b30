// Masks across nodes: over a stand-in for transport gin on the CPU, and on GPUs under tests/gin/run.

#include <cstdlib>

#include "devices.hpp"
#include "gloo_group.hpp"
#include "networks/put_network.hpp"
#include "system/os.hpp"
#include "verify/nodes.hpp"

namespace moeferry::testing {
namespace {

/// One rank of two nodes of two.
struct MaskedRank {
  void trip(const std::function<void()>& step = {}) {
    traffic.load();
    if (step) return step();
    traffic.dispatch(exchange, Mode::kSplit);
    traffic.combine(exchange, Mode::kSplit);
  }

  /// The last trip must have left out just these ranks.
  void expect_absent(const Ranks& absent) {
    std::vector<int> experts;
    std::vector<std::int32_t> expected(exchange.size());
    for (const int rank : absent) {
      std::ranges::copy(exchange.experts_of(rank), std::back_inserter(experts));
      expected[rank] = 1;
    }
    traffic.verify(exchange, experts);
    exchange.copy_mask(static_cast<std::int32_t*>(mask.get()), stream);
    EXPECT_EQ(traffic.read_words(mask.get(), exchange.size()), expected);
  }

  void expect_trip_without(const Ranks& absent, const std::function<void()>& step = {}) {
    trip(step);
    expect_absent(absent);
  }

  Traffic& traffic;
  Exchange& exchange;
  Stream stream = traffic.queue().stream();
  Memory mask = traffic.queue().allocate(64);
};

class MasksAcrossNodes : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (on_gpu() && !std::getenv("NCCL_GIN_PLUGIN")) GTEST_SKIP() << "tests/gin/run starts these";
  }

  /// Construction has to fit in it too.
  static double short_timeout() { return on_gpu() ? 6 : 2; }

  static void run(double timeout, const std::function<void(const Member&, MaskedRank&)>& body) {
    OnEachDevice::run(4, [&](const Member& me, Traffic& traffic) {
      if (on_gpu()) pose_as_a_host(me);
      const verify::StandInForGin gin;
      Options options = traffic.options(timeout);
      options.maskable = true;
      options.node = verify::node_name(verify::Nodes::kHalves, me.rank, me.size);
      me.meet();
      Exchange exchange(on_gpu() ? me.group() : group_with_gloo(me), options);
      ASSERT_EQ(exchange.topology().nodes(), me.size);
      MaskedRank rank{traffic, exchange};
      rank.expect_trip_without({});
      me.meet();
      body(me, rank);
    });
  }
};

TEST_P(MasksAcrossNodes, TheArenaIsForetoldFromTheMachines) {
  run(30, [](const Member& me, MaskedRank& rank) {
    const Topology machines({0, 0, 1, 1}, Transport::kGin);
    EXPECT_EQ(rank.exchange.arena_bytes(), arena_bytes_for(rank.exchange.options(), machines));
    me.meet();
  });
}

TEST_P(MasksAcrossNodes, ADeadRankCostsOnlyItsOwnExpertsAlsoInAGraph) {
  run(30, [](const Member& me, MaskedRank& rank) {
    const std::function<void()> step = rank.traffic.capture_step(rank.exchange, Mode::kSplit);
    me.meet();
    if (me.rank == 2) me.die();
    // The news of the death comes first, as it must with NCCL's proxy. It does not turn fatal later.
    sleep_seconds(1.3);
    rank.expect_trip_without({2}, step);
    for (int turn = 0; turn < 7; ++turn) rank.expect_trip_without({2}, turn % 2 ? step : nullptr);
    rank.exchange.barrier(rank.stream);
    rank.traffic.load();
    rank.traffic.dispatch(rank.exchange, Mode::kNoHostWait);
    rank.traffic.combine(rank.exchange, Mode::kNoHostWait);
    rank.expect_absent({2});
    rank.exchange.close();
  });
}

TEST_P(MasksAcrossNodes, ASilentRankIsMaskedMasksInTurnAndComesBack) {
  run(short_timeout(), [](const Member& me, MaskedRank& rank) {
    const std::function<void()> step = rank.traffic.capture_step(rank.exchange, Mode::kSplit);
    for (int turn = 0; turn < 4 && me.rank != 1; ++turn) rank.expect_trip_without({1}, step);
    me.meet();
    if (me.rank == 1) {
      // Its dispatch still finds the peers' rows. It needs no timeout to learn that no more will come.
      EXPECT_LT(seconds_taken([&] { rank.expect_trip_without({0, 2, 3}); }), short_timeout());
    }
    me.meet();
    if (me.rank == 3) sleep_seconds(0.2);
    rank.exchange.set_masked(-1, false, rank.stream);
    for (int turn = 0; turn < 6; ++turn) rank.expect_trip_without({}, step);
    rank.traffic.round_trip(rank.exchange, Mode::kHostWait);
    rank.exchange.close();
  });
}

TEST_P(MasksAcrossNodes, ARankThatWaitsForASilentOneIsNotMaskedItself) {
  run(short_timeout(), [](const Member& me, MaskedRank& rank) {
    // Only rank 0 still expects rank 3. The others wait for rank 0 meanwhile, and while it runs its experts.
    if (me.rank == 1 || me.rank == 2) rank.exchange.set_masked(3, true, rank.stream);
    if (me.rank != 3) {
      rank.expect_trip_without({3}, [&] {
        if (me.rank != 0) sleep_seconds(0.1);
        rank.traffic.dispatch(rank.exchange, Mode::kSplit);
        rank.traffic.queue().synchronize();
        if (me.rank == 0) sleep_seconds(0.3);
        rank.traffic.combine(rank.exchange, Mode::kSplit);
      });
    }
    me.meet();
  });
}

TEST_P(MasksAcrossNodes, RanksThatWentOnAloneForDifferentTimesRejoin) {
  run(30, [](const Member& me, MaskedRank& rank) {
    rank.exchange.set_masked(-1, true, rank.stream);
    for (int turn = 0; turn < 2 * me.rank + 1; ++turn) rank.expect_trip_without(me.all_but(me.rank));
    me.meet();
    if (me.rank == 3) sleep_seconds(0.2);
    rank.exchange.set_masked(-1, false, rank.stream);
    for (int turn = 0; turn < 6; ++turn) {
      // With nothing masked, lifting on one rank changes nothing.
      if (turn == me.rank) rank.exchange.set_masked(-1, false, rank.stream);
      rank.expect_trip_without({});
    }
    rank.exchange.close();
  });
}

TEST_P(MasksAcrossNodes, ARankThatWasMaskedInTheLastCallGetsNoRowsOfThatCall) {
  run(short_timeout(), [](const Member& me, MaskedRank& rank) {
    if (me.rank != 1) {
      rank.trip([&] { rank.traffic.dispatch(rank.exchange, Mode::kSplit); });
      rank.traffic.queue().synchronize();
    } else {
      rank.traffic.load();
    }
    me.meet();
    // Rank 1 is first, so it finds only what the others left behind.
    sleep_seconds(me.rank == 1 ? 0.2 : 0.5);
    rank.exchange.set_masked(-1, false, rank.stream);
    for (int turn = 0; turn < 3; ++turn) rank.expect_trip_without({});
    rank.exchange.close();
  });
}

TEST_P(MasksAcrossNodes, ARankMayMakeMoreCallsAloneWhileTheOthersWaitToRejoin) {
  run(30, [](const Member& me, MaskedRank& rank) {
    rank.exchange.set_masked(-1, true, rank.stream);
    if (me.rank == 0) sleep_seconds(0.5);
    rank.expect_trip_without(me.all_but(me.rank));
    rank.exchange.set_masked(-1, false, rank.stream);
    for (int turn = 0; turn < 3; ++turn) rank.expect_trip_without({});
    rank.exchange.close();
  });
}

TEST_P(MasksAcrossNodes, CallsThatCannotLeaveARankOutSaySo) {
  run(30, [](const Member& me, MaskedRank& rank) {
    DispatchArgs large = rank.traffic.dispatch_args(Mode::kSplit);
    large.max_tokens = 4000;
    large.capacity = 64;
    large.allocator = {};
    const auto refusal = error_of([&] { rank.exchange.dispatch(large); });
    EXPECT_TRUE(
        is_error(refusal, Status::kInvalidArgument, {me.rank}, {"max_tokens is 4000", "split_tokens"}));
    rank.expect_trip_without({});
    if (me.rank != 3) {
      rank.exchange.set_masked(3, true, rank.stream);
      EXPECT_TRUE(fails([&] { rank.traffic.dispatch(rank.exchange, Mode::kHostWait); },
                        Status::kInvalidArgument, {0, 1, 2}, {"masked", "host wait"}));
      rank.expect_trip_without({3});
    }
    me.meet();
  });
}

MOEFERRY_ON_EACH_DEVICE(MasksAcrossNodes);

}  // namespace
}  // namespace moeferry::testing
