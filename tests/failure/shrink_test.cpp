#include "job.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

TEST(Shrink, TakesANewPlacementAndThenAReplacementJoins) {
  run_job(4, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    if (me.rank != 3) {
      Exchange exchange(me.group({0, 1, 2}), traffic.options());
      me.meet({0, 1, 2});
      if (me.rank == 0) me.die();
      EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerLost, {0}));
      Exchange smaller = exchange.shrink([](const Ranks& survivors) {
        EXPECT_EQ(survivors, (Ranks{1, 2}));
        return std::vector<int>{1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
      });
      EXPECT_EQ(smaller.rank(), me.rank - 1);
      EXPECT_EQ(smaller.experts_of(1), (std::vector<int>{0, 11}));
      EXPECT_NE(smaller.id(), exchange.id());
      traffic.round_trip(smaller);
      EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kInvalidArgument, {me.rank}, {"closed"}));
    }
    Exchange whole(me.group({3, 1, 2}), traffic.options());
    traffic.round_trip(whole);
  });
}

TEST(Shrink, AMajorityLeavesOutAFrozenRankWhichThenLearnsSo) {
  run_job(3, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Exchange exchange(me.group(), traffic.options(1));
    me.meet();
    if (me.rank == 1) {
      Member::freeze();
      EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kPeerTimeout, {1}, {"left out"}));
      return;
    }
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerTimeout, {1}));
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 2}));
    traffic.round_trip(exchange);
  });
}

TEST(Shrink, HalfOfTheRanksCannotLeaveOutTheOtherHalf) {
  run_job(2, [](const Member& me) {
    Exchange exchange(me.group(), Traffic(DeviceKind::kCpu, me.rank).options(1));
    me.meet();
    if (me.rank == 1) return Member::freeze();
    EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kPeerTimeout, {1}, {"majority"}));
  });
}

TEST(Shrink, WaitsForASlowSurvivorAndDropsOneThatDiesMeanwhile) {
  run_job(4, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Exchange exchange(me.group(), traffic.options());
    me.meet();
    if (me.rank == 0) return exchange.abort();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kAborted, {0}));
    sleep_seconds(me.rank == 1 ? 0 : me.rank == 2 ? 0.2 : 1.3);
    if (me.rank == 2) me.die();
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{1, 3}));
    traffic.round_trip(exchange);
  });
}

TEST(Shrink, WorksBetweenThreadsWithNoFaultAndStaysInTheGroup) {
  run_threads(3, [](const Group& group) {
    Traffic traffic(DeviceKind::kCpu, group.rank());
    Exchange exchange(group, traffic.options());
    traffic.round_trip(exchange);
    if (group.rank() == 0) return;
    exchange = exchange.shrink();
    traffic.round_trip(exchange);
    if (group.rank() == 1) return;
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), Ranks{2});
    traffic.round_trip(exchange);
    group.abort();
    EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kAborted, {0}));
  });
}

TEST(Shrink, ABadPlacementFailsAllSurvivors) {
  run_threads(2, [](const Group& group) {
    Exchange exchange(group, Traffic(DeviceKind::kCpu, 0).options());
    const auto place = [&](const Ranks&) { return std::vector<int>(Traffic::kExperts, 5 * group.rank()); };
    EXPECT_TRUE(fails([&] { exchange.shrink(place); }, Status::kInvalidArgument, {1}, {"placement", "5"}));
  });
}

TEST(Shrink, AbortEndsTheVote) {
  run_job(2, [](const Member& me) {
    Exchange exchange(me.group(), Traffic(DeviceKind::kCpu, 0).options());
    if (me.rank == 0) {
      // What is attached is finalized just before the vote.
      exchange.attach(&exchange, [&] { exchange.abort(); });
      EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kAborted, {0}));
    }
    me.meet();
  });
}

}  // namespace
}  // namespace moeferry::testing
