// Faults across nodes: processes that are joined by real Gloo on the CPU, and by NCCL on GPUs.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <thread>

#include "core/net_transport.hpp"
#include "core/text.hpp"
#include "gloo_group.hpp"
#include "networks/put_network.hpp"
#include "system/os.hpp"
#include "traffic.hpp"
#include "verify/nodes.hpp"

namespace moeferry::testing {
namespace {

struct Cluster {
  DeviceKind kind;
  verify::Nodes nodes;
  bool puts = false;  ///< CPU ranks have a stand-in for transport gin.
};

class AcrossNodes : public ::testing::TestWithParam<Cluster> {
 protected:
  static constexpr int kRanks = 4;
  static constexpr double kLongTimeout = 30;

  void SetUp() override {
    if (on_gpu() && !has_gpu()) GTEST_SKIP() << "there is no CUDA device, or moeferry was built without CUDA";
  }
  static bool on_gpu() { return GetParam().kind == DeviceKind::kCuda; }
  /// Construction has to fit in it too, and NCCL is slow to connect.
  static double short_timeout() { return on_gpu() ? 5 : 1.5; }

  static Exchange construct(const Member& me, const Traffic& traffic, double timeout = kLongTimeout) {
    return construct(me, traffic.options(timeout));
  }

  static Exchange construct(const Member& me, Options options) {
    options.node = verify::node_name(GetParam().nodes, me.rank, kRanks);
    me.meet();
    return {on_gpu() ? me.group() : group_with_gloo(me), options};
  }

  /// Each rank starts with an exchange that has made one round trip.
  static void run(double timeout, const std::function<void(const Member&, Traffic&, Exchange&)>& body) {
    run_job(kRanks, [&](const Member& me) {
      if (on_gpu()) pose_as_a_host(me);
      std::optional<verify::StandInForGin> gin;
      if (GetParam().puts) gin.emplace();
      Traffic traffic(GetParam().kind, me.rank);
      Exchange exchange = construct(me, traffic, timeout);
      ASSERT_EQ(exchange.topology().nodes(), GetParam().nodes == verify::Nodes::kEachAlone ? kRanks : 2);
      traffic.round_trip(exchange);
      me.meet();
      body(me, traffic, exchange);
    });
  }
};

class SplitAcrossNodes : public AcrossNodes {};
class FarAhead : public AcrossNodes {};

TEST_P(AcrossNodes, ASlowRankShowsInTheStatsOfEveryNode) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    const std::vector<double> before = exchange.stats().wait_seconds;
    me.meet();
    if (me.rank == 2) sleep_seconds(3);
    traffic.round_trip(exchange);
    const std::vector<double> after = exchange.stats().wait_seconds;
    for (int peer = 0; peer < me.size; ++peer) {
      const double waited = after[peer] - before[peer];
      EXPECT_EQ(waited > 1.5, peer == 2 && me.rank != 2) << "for rank " << peer << ": " << waited;
    }
  });
}

TEST_P(AcrossNodes, AGraphReplaysWithNewRoutings) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    for (const Mode mode : {Mode::kNoHostWait, Mode::kSplit}) {
      const std::function<void()> step = traffic.capture_step(exchange, mode);
      for (int replay = 0; replay < 3; ++replay) {
        traffic.load();
        step();
        traffic.verify(exchange);
      }
    }
    me.meet();
  });
}

TEST_P(AcrossNodes, AReplayThatFailsLeavesNoResultAndTheExchangeUsable) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    const std::function<void()> step = traffic.capture_step(exchange);
    traffic.load();
    if (me.rank == 2) traffic.spoil_ids();
    step();
    EXPECT_TRUE(traffic.output_is_nan());
    EXPECT_TRUE(fails([&] { exchange.check(); }, Status::kInvalidArgument, {2}, {"topk_idx[0, 0] is 12"}));
    traffic.round_trip(exchange);
    me.meet();
  });
}

TEST_P(AcrossNodes, SurvivorsNameAKilledRankAndShrink) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    if (me.rank == 1) me.die();
    EXPECT_LT(seconds_taken([&] {
                EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerLost, {1}, {"rank 1"}));
              }),
              kLongTimeout / 3);
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 2, 3}));
    EXPECT_EQ(exchange.topology().nodes(), 2);
    traffic.round_trip(exchange);

    // The second death comes between dispatch and combine, and in 3+1 takes a whole node.
    traffic.dispatch(exchange);
    exchange.check();
    me.meet({0, 2, 3});
    if (me.rank == 3) me.die();
    const auto combine = [&] {
      traffic.combine(exchange);
      exchange.check();
    };
    EXPECT_TRUE(fails(combine, Status::kPeerLost, {2}));
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 2}));
    traffic.round_trip(exchange);
    exchange.close();
  });
}

TEST_P(AcrossNodes, ADeathInMidCombinePoisonsEveryOutput) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& first) {
    first.close();
    bool dies_while_waiting = false;
    Options options = traffic.options(kLongTimeout);
    options.interrupted = [&] {
      if (!dies_while_waiting) return false;
      // Meanwhile the peers enter the call, and meet what this rank has queued.
      sleep_seconds(0.7);
      me.die();
      return false;
    };
    Exchange exchange = construct(me, options);
    traffic.round_trip(exchange);
    traffic.load();
    traffic.dispatch(exchange);
    exchange.check();
    me.meet();
    dies_while_waiting = me.rank == 1;
    if (me.rank != 1) sleep_seconds(0.2);
    const auto combine = [&] {
      traffic.combine(exchange);
      // Over GIN the host has no wait in which to die.
      if (me.rank == 1) me.die();
      const std::vector<float> output = traffic.output();
      EXPECT_TRUE(std::ranges::all_of(output, [](float value) { return std::isnan(value); }));
      exchange.check();
    };
    EXPECT_TRUE(fails(combine, Status::kPeerLost, {1}));
  });
}

TEST_P(AcrossNodes, AFrozenRankIsNamedAtTheDeadlineAndLeftOut) {
  run(short_timeout(), [](const Member& me, Traffic& traffic, Exchange& exchange) {
    if (me.rank == 2) Member::freeze();
    const double waited = seconds_taken([&] {
      EXPECT_TRUE(fails([&] { traffic.round_trip(exchange, Mode::kNoHostWait); }, Status::kPeerTimeout, {2},
                        {text("timeout of ", short_timeout(), " s"), "no answer"}));
    });
    if (me.rank == 2) return;
    EXPECT_GT(waited, short_timeout() / 2);
    exchange = exchange.shrink();
    EXPECT_EQ(exchange.original_ranks(), (Ranks{0, 1, 3}));
    traffic.round_trip(exchange);
  });
}

TEST_P(AcrossNodes, AnAbsentRankIsNamedAtTheDeadline) {
  run(short_timeout(), [](const Member& me, Traffic& traffic, Exchange& exchange) {
    if (me.rank == 3) me.meet();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerTimeout, {3}, {"not in the call"}));
    if (me.rank != 3) me.meet();
  });
}

TEST_P(SplitAcrossNodes, OnlyWaitingCountsAgainstTheDeadline) {
  run(short_timeout(), [](const Member& me, Traffic& traffic, Exchange& exchange) {
    const auto start = [&] { traffic.dispatched = exchange.dispatch(traffic.dispatch_args(Mode::kSplit)); };
    const auto finish = [&] {
      exchange.finish(traffic.dispatched.ticket, traffic.queue().stream());
      exchange.check();
    };
    start();
    sleep_seconds(short_timeout() + 0.3);
    me.meet();
    finish();
    traffic.combine(exchange);
    traffic.verify(exchange);

    // Rank 1 shares its node with rank 0, and needs it to finish.
    start();
    if (me.rank == 1) {
      EXPECT_TRUE(fails(finish, Status::kPeerTimeout, me.all_but(1), {"not in the call"}));
    }
    me.meet();
  });
}

TEST_P(SplitAcrossNodes, ADeathBeforeTheFinishIsNamed) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    traffic.load();
    traffic.dispatched = exchange.dispatch(traffic.dispatch_args(Mode::kSplit));
    traffic.queue().synchronize();
    me.meet();
    if (me.rank == 1) me.die();
    // Only rank 0 needs it for this finish. The others miss it in the combine.
    const auto go_on = [&] {
      exchange.finish(traffic.dispatched.ticket, traffic.queue().stream());
      traffic.combine(exchange, Mode::kSplit);
      exchange.check();
    };
    EXPECT_TRUE(fails(go_on, Status::kPeerLost, {1}));
    exchange = exchange.shrink();
    traffic.round_trip(exchange, Mode::kSplit);
  });
}

TEST_P(AcrossNodes, AbortFromAnotherThreadWakesEveryRank) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    // Rank 1 stays away, so that the others are waiting.
    if (me.rank != 1) {
      const std::jthread aborter([&] {
        sleep_seconds(0.2);
        if (me.rank == 3) exchange.abort();
      });
      EXPECT_TRUE(fails([&] { traffic.round_trip(exchange, Mode::kNoHostWait); }, Status::kAborted, {3}));
    }
    me.meet();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kAborted, {3}));
    exchange = construct(me, traffic);
    traffic.round_trip(exchange);
  });
}

TEST_P(AcrossNodes, ClosingWhileNeededIsALoss) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    if (me.rank == 3) {
      // Its process and its connections stay, so only the goodbye can end the others' wait.
      exchange.close();
    } else {
      EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerLost, {3}, {"closed"}));
    }
    me.meet();
  });
}

TEST_P(AcrossNodes, ClosingRightAfterTheLastCallHarmsNobody) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    for (const Mode mode : kModes) {
      traffic.round_trip(exchange, mode);
      if (me.rank == 0 && mode == kModes[0]) {
        sleep_seconds(0.3);
        exchange.check();
      }
      exchange.close();
      if (on_gpu()) break;
      exchange = construct(me, traffic);
    }
  });
}

TEST_P(AcrossNodes, AMismatchOrARejectionLeavesTheExchangeUsable) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    for (const Mode mode : {Mode::kHostWait, Mode::kNoHostWait}) {
      const auto dispatch_with = [&](const std::function<void(DispatchArgs&)>& change) {
        return error_of([&] {
          DispatchArgs args = traffic.dispatch_args(mode);
          if (me.rank == 3) change(args);
          exchange.dispatch(args);
          exchange.check();
        });
      };
      EXPECT_TRUE(is_error(dispatch_with([](DispatchArgs& args) { args.x.cols /= 2; }), Status::kMismatch,
                           {3}, {"hidden", "64", "32"}));
      traffic.round_trip(exchange, mode);
      EXPECT_TRUE(is_error(dispatch_with([](DispatchArgs& args) { args.alignment = -1; }),
                           Status::kInvalidArgument, {3}));
      traffic.round_trip(exchange, mode);
    }
  });
}

constexpr Cluster kCpuHalves{DeviceKind::kCpu, verify::Nodes::kHalves};
constexpr Cluster kCpuLastApart{DeviceKind::kCpu, verify::Nodes::kLastApart};
constexpr Cluster kPutHalves{DeviceKind::kCpu, verify::Nodes::kHalves, true};
constexpr Cluster kGpuHalves{DeviceKind::kCuda, verify::Nodes::kHalves};

std::string name_cluster(const ::testing::TestParamInfo<Cluster>& test) {
  return (test.param.puts                       ? "Puts"
          : test.param.kind == DeviceKind::kCpu ? "Cpu"
                                                : "Gpu") +
         describe(test.param.nodes, 4);
}

INSTANTIATE_TEST_SUITE_P(, AcrossNodes, ::testing::Values(kCpuHalves, kCpuLastApart, kPutHalves, kGpuHalves),
                         name_cluster);
INSTANTIATE_TEST_SUITE_P(, SplitAcrossNodes, ::testing::Values(kCpuHalves, kPutHalves, kGpuHalves),
                         name_cluster);

// A barrier takes 6 of NCCL's 2048 entries for transfers, and its proxy returns none once it has met the
// death.
TEST_P(FarAhead, ADeathEndsALongGraphAndALongRunOfEagerCalls) {
  run(kLongTimeout, [](const Member& me, Traffic& traffic, Exchange& exchange) {
    const auto barriers = [&] {
      for (int call = 0; call < 500; ++call) exchange.barrier(traffic.queue().stream());
    };
    const std::function<void()> work = me.rank == 0 ? traffic.queue().capture(barriers) : barriers;
    me.meet();
    if (me.rank == 3) me.die();
    sleep_seconds(0.2);
    const auto run_ahead = [&] {
      work();
      traffic.queue().synchronize();
      exchange.check();
    };
    EXPECT_TRUE(fails(run_ahead, Status::kPeerLost, {3}));
    traffic.queue().synchronize();
    me.meet({0, 1, 2});
  });
}

INSTANTIATE_TEST_SUITE_P(, FarAhead, ::testing::Values(Cluster{DeviceKind::kCuda, verify::Nodes::kEachAlone}),
                         [](const auto& /*info*/) { return "Gpu4x1"; });

// A GPU that gives up marks its chunks, since their transfers are queued already.
TEST(Chunks, OneThatIsPoisonedNeverBecomesAResult) {
  // After the notify message and the chunk of a dispatch, and the notify message of a combine.
  for (const int poisoned_batch : {1, 3}) {
    run_job(2, [&](const Member& me) {
      std::signal(SIGPIPE, SIG_IGN);
      const Network gloo = verify::gloo_network(me.rank, me.size, me.all_gather({}));
      int batch = 0;
      Group group = me.group();
      group.set_network(
          [&](std::uint64_t channel, std::span<const Transfer> sends, std::span<const Transfer> receives) {
            if (batch++ == poisoned_batch && me.rank == 0)
              reinterpret_cast<ChunkHead*>(sends[0].data.get())->poisoned = 1;
            return gloo(channel, sends, receives);
          });
      Traffic traffic(DeviceKind::kCpu, me.rank);
      Options options = traffic.options(1);
      options.node = text(me.rank);
      me.meet();
      Exchange exchange(group, options);
      const auto calls = [&] {
        traffic.dispatch(exchange);
        if (poisoned_batch == 3) traffic.combine(exchange);
      };
      if (me.rank == 0) calls();
      if (me.rank == 1) {
        EXPECT_TRUE(fails(calls, Status::kPeerTimeout, {0}));
      }
      me.meet();
    });
  }
}

TEST(Close, AcrossNodesLeavesNothingBehind) {
  run_job(4, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Options options = traffic.options();
    options.node = verify::node_name(verify::Nodes::kHalves, me.rank, me.size);
    const auto cycle = [&](bool aborts) {
      Exchange exchange(group_with_gloo(me), options);
      EXPECT_EQ(lines_with("/proc/self/maps", "/memfd:moeferry-arena"), 2);
      traffic.round_trip(exchange);
      me.meet();
      if (!aborts) return;
      if (me.rank == 0) {
        sleep_seconds(0.02);
        exchange.abort();
      }
      EXPECT_TRUE(fails([&] { exchange.barrier(); }, Status::kAborted, {0}));
    };
    const auto descriptors = entries_of("/proc/self/fd");
    cycle(false);
    // A thread stays listed for a moment after it was joined.
    sleep_seconds(0.1);
    const auto threads = entries_of("/proc/self/task");
    for (int i = 0; i < 6; ++i) cycle(i % 2 == 0);
    EXPECT_EQ(entries_of("/proc/self/fd"), descriptors);
    EXPECT_TRUE(eventually([&] { return entries_of("/proc/self/task") <= threads; }));
    EXPECT_EQ(lines_with("/proc/self/maps", "moeferry-arena"), 0);
  });
}

}  // namespace
}  // namespace moeferry::testing
