// An exchange gives its memory back and takes it again, and nothing is lost on the way.

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/text.hpp"
#include "devices.hpp"
#include "gloo_group.hpp"
#include "standard_error.hpp"
#include "system/os.hpp"

namespace moeferry::testing {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

class Sleep : public OnEachDevice {
 protected:
  static Options large(const Traffic& traffic) {
    Options options = traffic.options();
    options.arena_bytes = (on_gpu() ? 256 : 8) * kMiB;
    options.pool_bytes = (on_gpu() ? 512 : 16) * kMiB;
    return options;
  }

  /// Collective. On the CPU: the shared memory that this process has in use.
  static std::int64_t bytes_in_use(const Member& me, Traffic& traffic) {
    me.meet();
    std::int64_t bytes = -traffic.queue().free_bytes();
    std::ifstream status("/proc/self/status");
    for (std::string word; !on_gpu() && status >> word;) {
      if (word == "RssShmem:" && status >> bytes) bytes *= 1024;
    }
    me.meet();
    return bytes;
  }

  /// Until the result is dropped, this process can allocate the arena of large() but not its pool.
  static std::shared_ptr<void> leave_little_memory(Traffic& traffic, int ranks) {
    if (on_gpu()) {
      const int sharing = (ranks + cuda_device_count() - 1) / cuda_device_count();
      return traffic.queue().allocate(traffic.queue().free_bytes() - sharing * 400 * kMiB);
    }
    return limit_files(15 * kMiB);
  }

  static std::shared_ptr<void> limit_files(rlim_t bytes) {
    std::signal(SIGXFSZ, SIG_IGN);
    rlimit before = {};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit low = {bytes, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &low);
    return {nullptr, [before](void* /*none*/) { setrlimit(RLIMIT_FSIZE, &before); }};
  }
};

bool holds_only(Traffic& traffic, const void* data, std::int64_t bytes, int byte) {
  const std::vector<std::int32_t> words = traffic.read_words(data, bytes / 4);
  return std::ranges::count(words, byte * 0x01010101) == std::ssize(words);
}

void fill(Traffic& traffic, void* data, std::int64_t bytes, int byte) {
  traffic.queue().fill(data, byte, bytes);
  traffic.queue().synchronize();
}

void expect_graphs_to_outlast_sleep(Exchange& exchange, Traffic& traffic) {
  for (const Mode mode : {Mode::kNoHostWait, Mode::kSplit, Mode::kZeroCopy}) {
    SCOPED_TRACE(text("mode ", static_cast<int>(mode)));
    const std::function<void()> step = traffic.capture_step(exchange, mode);
    for (int night = 0; night < 2; ++night) {
      // Still queued when the sleep begins, on its stream or on another.
      traffic.load();
      step();
      exchange.sleep(night == 0 ? traffic.queue().stream() : nullptr);
      traffic.expect_right_output();
      exchange.wake();
      traffic.load();
      step();
      traffic.verify(exchange);
    }
    traffic.round_trip(exchange);
  }
}

TEST_P(Sleep, FreesTheMemory) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), large(traffic));
    const std::int64_t pool_bytes = *exchange.options().pool_bytes;
    traffic.round_trip(exchange);
    for (int night = 0; night < 2; ++night) {
      fill(traffic, exchange.allocate_in_pool(pool_bytes, traffic.queue().stream()).get(), pool_bytes, 1);
      const std::int64_t awake = bytes_in_use(me, traffic);
      const std::int64_t freed = exchange.sleep();
      EXPECT_GE(freed, exchange.arena_bytes() - 2 * kMiB);
      EXPECT_LE(freed, exchange.arena_bytes());
      // The host backs only the pages that have been used.
      const int sharing = on_gpu() && cuda_device_count() == 1 ? me.size : 1;
      const std::int64_t least = on_gpu() ? sharing * (freed - 16 * kMiB) : pool_bytes - 2 * kMiB;
      EXPECT_GE(awake - bytes_in_use(me, traffic), least) << "night " << night;
      if (!on_gpu()) {
        EXPECT_EQ(lines_with("/proc/self/maps", "moeferry-arena"), 1) << "the control words";
      }
      exchange.wake();
      traffic.round_trip(exchange);
    }
  });
}

TEST_P(Sleep, GraphsFromBeforeReplayRightly) {
  for (const int ranks : {1, 3}) {
    run(ranks, [](const Member& me, Traffic& traffic) {
      Exchange exchange(me.group(), traffic.options());
      expect_graphs_to_outlast_sleep(exchange, traffic);
      exchange.close();
    });
  }
}

TEST_P(Sleep, CallsUseThePoolAgain) {
  run_job(2, [](const Member& me) {
    setenv("MOEFERRY_LARGE_PATHS", "1", 1);
    Traffic traffic(GetParam(), me.rank, true);
    Options options = traffic.options();
    // On a GPU a small call uses the pool only with these.
    options.local_sms = 1;
    Exchange exchange(me.group(), options);
    for (int night = 0; night < 4; ++night) {
      traffic.load();
      traffic.dispatch(exchange);
      exchange.sleep();
      exchange.wake();
      traffic.combine(exchange);
      traffic.verify(exchange);
    }
    EXPECT_GE(exchange.stats().pooled_calls, 3);
    traffic.dispatched = {};
    exchange.release_pool();
    exchange.sleep();
    exchange.wake();
    traffic.round_trip(exchange);
  });
}

TEST_P(Sleep, BlocksOfThePoolStayUsable) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), large(traffic));
    const auto take = [&](std::int64_t bytes) {
      return exchange.allocate_in_pool(bytes, traffic.queue().stream());
    };
    constexpr std::int64_t kBytes = kMiB + 512;
    const Memory first = take(kBytes);
    Memory gap = take(6 * kMiB);
    const Memory second = take(kBytes);
    const Memory cached = take(6 * kMiB);
    gap.reset();
    fill(traffic, first.get(), kBytes, 1);
    fill(traffic, second.get(), kBytes, 2);
    const std::span<const std::byte> unused(static_cast<std::byte*>(cached.get()), 6 * kMiB);
    // On the CPU that leaves a page for the control words, one for the first block and two for the second.
    const std::int64_t freed = exchange.sleep(nullptr, {&unused, 1});
    EXPECT_GE(freed, exchange.arena_bytes() - 8 * kMiB);
    EXPECT_EQ(take(512), nullptr);
    EXPECT_NE(exchange.allocate(512, traffic.queue().stream()), nullptr);
    EXPECT_TRUE(holds_only(traffic, first.get(), kBytes, 1));
    EXPECT_TRUE(holds_only(traffic, second.get(), kBytes, 2));
    fill(traffic, second.get(), kBytes, 3);
    exchange.wake();
    EXPECT_TRUE(holds_only(traffic, first.get(), kBytes, 1));
    EXPECT_TRUE(holds_only(traffic, second.get(), kBytes, 3));
    EXPECT_NE(take(512), nullptr);

    exchange.sleep();
    exchange.close();
    EXPECT_TRUE(holds_only(traffic, second.get(), kBytes, 3));
  });
}

TEST_P(Sleep, ComesBetweenADispatchAndItsCombine) {
  run(3, [](const Member& me, Traffic& traffic) {
    Options options = traffic.options();
    options.arena_bytes = 8 * kMiB;
    Exchange exchange(me.group(), options);
    for (const Mode mode : kModes) {
      SCOPED_TRACE(text("mode ", static_cast<int>(mode)));
      traffic.load();
      // A split call stays unfinished, and a zero-copy view alive.
      traffic.dispatched = exchange.dispatch(traffic.dispatch_args(mode));
      exchange.sleep(traffic.queue().stream());
      exchange.finish(traffic.dispatched.ticket, traffic.queue().stream());
      exchange.wake();
      traffic.combine(exchange, mode);
      traffic.verify(exchange);
    }
  });
}

TEST_P(Sleep, CallsAreRefusedUntilTheWake) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options());
    traffic.round_trip(exchange);
    if (me.rank == 0) exchange.wake();
    exchange.sleep();
    const Stats before = exchange.stats();
    EXPECT_TRUE(exchange.is_asleep());
    if (me.rank == 0) {
      EXPECT_EQ(exchange.sleep(), 0);
      const std::function<void()> calls[] = {[&] { traffic.dispatch(exchange); },
                                             [&] { traffic.combine(exchange); }, [&] { exchange.barrier(); },
                                             [&] { exchange.reject(); }, [&] { exchange.release_pool(); }};
      for (const std::function<void()>& call : calls)
        EXPECT_TRUE(fails(call, Status::kInvalidArgument, {0}, {"asleep", "wake"}));
      exchange.check();
    }
    exchange.wake();
    EXPECT_FALSE(exchange.is_asleep());
    EXPECT_EQ(exchange.stats().tokens_per_expert, before.tokens_per_expert);
    traffic.round_trip(exchange);
  });
}

TEST_P(Sleep, CannotBeCaptured) {
  run(1, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options());
    const Stream stream = traffic.queue().stream();
    traffic.capture([&] {
      exchange.barrier(stream);
      EXPECT_TRUE(fails([&] { exchange.sleep(stream); }, Status::kInvalidArgument, {0}, {"captured"}));
    });
    EXPECT_FALSE(exchange.is_asleep());
  });
}

TEST_P(Sleep, AReplayGivesNanAndFailsTheExchange) {
  for (const Mode mode : {Mode::kSplit, Mode::kZeroCopy}) {
    run(2, [mode](const Member& me, Traffic& traffic) {
      const StandardError log;
      Options options = traffic.options();
      options.arena_bytes = 8 * kMiB;
      Exchange exchange(me.group(), options);
      const std::function<void()> step = traffic.capture_step(exchange, mode);
      // The graph's rows now lie in memory that nothing holds.
      traffic.dispatched.x = {};
      exchange.sleep();
      if (me.rank == 1) {
        step();
        EXPECT_TRUE(traffic.output_is_nan());
      }
      EXPECT_TRUE(fails([&] { exchange.wake(); }, Status::kAborted, {1}, {"replayed", "asleep"}));
      Exchange successor = exchange.shrink();
      traffic.round_trip(successor);
    });
  }
}

TEST_P(Sleep, ARankThatMakesAnotherCallFailsItOnAll) {
  run(3, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), large(traffic));
    const std::function<void()> others[] = {[&] { traffic.dispatch(exchange); },
                                            [&] { exchange.release_pool(); },
                                            [&] { exchange.barrier(), exchange.check(); }};
    for (const std::function<void()>& other : others) {
      EXPECT_TRUE(fails([&] { me.rank == 2 ? other() : void(exchange.sleep()); }, Status::kMismatch, {2},
                        {"the call", "sleep"}));
      EXPECT_FALSE(exchange.is_asleep());
      traffic.round_trip(exchange);
    }
  });
}

TEST_P(Sleep, AWakeWithoutMemoryLeavesAllAsleep) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), large(traffic));
    const std::function<void()> step = traffic.capture_step(exchange, Mode::kZeroCopy);
    const Memory block = exchange.allocate_in_pool(kMiB, traffic.queue().stream());
    fill(traffic, block.get(), kMiB, 1);
    exchange.sleep();
    std::shared_ptr<void> shortage = me.rank == 1 ? leave_little_memory(traffic, me.size) : nullptr;
    const std::int64_t asleep = bytes_in_use(me, traffic);
    const std::optional<Error> error = error_of([&] { exchange.wake(); });
    ASSERT_TRUE(error);
    // Ranks that share a GPU share its shortage.
    EXPECT_TRUE(is_error(error, Status::kSystem, on_gpu() ? error->ranks() : Ranks{1}, {"still asleep"}));
    EXPECT_TRUE(exchange.is_asleep());
    EXPECT_LE(bytes_in_use(me, traffic), asleep + 32 * kMiB);
    EXPECT_TRUE(holds_only(traffic, block.get(), kMiB, 1));
    shortage.reset();
    exchange.wake();
    EXPECT_TRUE(holds_only(traffic, block.get(), kMiB, 1));
    traffic.load();
    step();
    traffic.verify(exchange);
  });
}

TEST_P(Sleep, ARankWithoutRoomForItsBlocksLeavesAllAwake) {
  if (on_gpu()) GTEST_SKIP() << "it would have to fill the host's memory";
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), large(traffic));
    const Memory block = exchange.allocate_in_pool(8 * kMiB);
    fill(traffic, block.get(), 8 * kMiB, 1);
    const std::shared_ptr<void> shortage = me.rank == 1 ? limit_files(4 * kMiB) : nullptr;
    EXPECT_TRUE(fails([&] { exchange.sleep(); }, Status::kSystem, {1}, {"still awake"}));
    EXPECT_FALSE(exchange.is_asleep());
    EXPECT_TRUE(holds_only(traffic, block.get(), 8 * kMiB, 1));
    EXPECT_NE(exchange.allocate_in_pool(kMiB), nullptr);
    traffic.round_trip(exchange);
  });
}

TEST_P(Sleep, WaitsUntilMasksAreLifted) {
  run(3, [](const Member& me, Traffic& traffic) {
    Options options = traffic.options();
    options.maskable = true;
    Exchange exchange(me.group(), options);
    if (me.rank != 2) {
      exchange.set_masked(2, true);
      EXPECT_TRUE(fails([&] { exchange.sleep(); }, Status::kInvalidArgument, {me.rank}, {"masked rank 2"}));
    }
    me.meet();
    exchange.set_masked(-1, false);
    exchange.sleep();
    exchange.wake();
    traffic.round_trip(exchange, Mode::kSplit);
  });
}

TEST_P(Sleep, SurvivorsOfADeathShrinkToAnExchangeThatIsAwake) {
  for (const bool maskable : {false, true}) {
    run(3, [maskable](const Member& me, Traffic& traffic) {
      Options options = traffic.options();
      options.maskable = maskable;
      Exchange exchange(me.group(), options);
      exchange.sleep();
      me.meet();
      if (me.rank == 1) me.die();
      EXPECT_TRUE(fails([&] { exchange.wake(); }, Status::kPeerLost, {1}));
      Exchange successor = exchange.shrink();
      traffic.round_trip(successor);
      successor.sleep();
      successor.wake();
      traffic.round_trip(successor);
    });
  }
}

TEST_P(Sleep, AWakeHasADeadline) {
  run(3, [](const Member& me, Traffic& traffic) {
    me.meet();
    Exchange exchange(me.group(), traffic.options(on_gpu() ? 5 : 1.5));
    exchange.sleep();
    if (me.rank != 2) {
      EXPECT_TRUE(fails([&] { exchange.wake(); }, Status::kPeerTimeout, {2}, {"waking"}));
    }
    me.meet();
  });
}

TEST_P(Sleep, ClosingOrAbortingEndsAWake) {
  for (const bool aborts : {false, true}) {
    run(3, [aborts](const Member& me, Traffic& traffic) {
      std::atomic<bool> waits = false;
      Options options = traffic.options();
      options.interrupted = [&] { return waits = true, false; };
      Exchange exchange(me.group(), options);
      exchange.sleep();
      waits = false;
      std::jthread ender([&] {
        if (me.rank == 0 && eventually([&] { return waits.load(); }))
          aborts ? exchange.abort() : exchange.close();
      });
      if (me.rank != 2) {
        const Status status = me.rank == 0 || aborts ? Status::kAborted : Status::kPeerLost;
        EXPECT_TRUE(fails([&] { exchange.wake(); }, status, {0}));
      }
      me.meet();
    });
  }
}

TEST_P(Sleep, PeersAreStillWatchedAfterAWake) {
  run(2, [](const Member& me, Traffic& traffic) {
    Exchange exchange(me.group(), traffic.options(60));
    exchange.sleep();
    exchange.wake();
    me.meet();
    if (me.rank == 1) me.die();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerLost, {1}));
  });
}

MOEFERRY_ON_EACH_DEVICE(Sleep);

TEST(SleepOfThreads, KeepsGraphsAndViews) {
  run_threads(3, [](const Group& group) {
    Traffic traffic(DeviceKind::kCpu, group.rank());
    Exchange exchange(group, traffic.options());
    expect_graphs_to_outlast_sleep(exchange, traffic);
  });
}

class SleepAcrossNodes : public OnEachDevice {
 protected:
  static void run(const std::function<void(const Member&, Traffic&, Exchange&)>& body) {
    run_job(4, [&](const Member& me) {
      pose_as_a_host(me);
      setenv("NCCL_GRAPH_REGISTER", "0", 0);
      Traffic traffic(GetParam(), me.rank);
      Options options = traffic.options(30);
      options.node = text("node-", me.rank / 2);
      options.arena_bytes = 8 * kMiB;
      options.transport = on_gpu() ? Transport::kNccl : Transport::kHost;
      Exchange exchange(on_gpu() ? me.group() : group_with_gloo(me), options);
      body(me, traffic, exchange);
      me.meet();
    });
  }
};

TEST_P(SleepAcrossNodes, GraphsFromBeforeReplayRightly) {
  run([](const Member& /*me*/, Traffic& traffic, Exchange& exchange) {
    expect_graphs_to_outlast_sleep(exchange, traffic);
    traffic.load();
    traffic.dispatched = exchange.dispatch(traffic.dispatch_args(Mode::kSplit));
    EXPECT_GE(exchange.sleep(traffic.queue().stream()), exchange.arena_bytes() - 2 * kMiB);
    exchange.wake();
    traffic.combine(exchange);
    traffic.verify(exchange);
  });
}

TEST_P(SleepAcrossNodes, AnArenaThatNcclMayHaveRegisteredStays) {
  if (!on_gpu()) GTEST_SKIP() << "only GPUs use NCCL";
  run([](const Member& me, Traffic& traffic, Exchange& exchange) {
    const StandardError log;
    setenv("NCCL_GRAPH_REGISTER", "1", 1);
    EXPECT_GT(exchange.sleep(), 0);
    exchange.wake();
    const std::function<void()> step = traffic.capture_step(exchange);
    EXPECT_EQ(exchange.sleep(), 0);
    EXPECT_EQ(log.lines_with("NCCL_GRAPH_REGISTER=0"), me.rank == 0 ? 1 : 0);
    exchange.wake();
    traffic.load();
    step();
    traffic.verify(exchange);
  });
}

TEST_P(SleepAcrossNodes, AReplayOnOneRankIsLoggedAndDoesNotHang) {
  run([](const Member& me, Traffic& traffic, Exchange& exchange) {
    const StandardError log;
    const std::function<void()> step = traffic.capture_step(exchange);
    exchange.sleep();
    me.meet();
    if (me.rank == 1) {
      step();
      EXPECT_TRUE(traffic.output_is_nan());
      EXPECT_TRUE(log.will_say("rank 1 replayed a CUDA graph while the exchange was asleep"));
    }
    EXPECT_TRUE(fails([&] { exchange.wake(); }, Status::kAborted, {1}, {"replayed", "asleep"}));
  });
}

MOEFERRY_ON_EACH_DEVICE(SleepAcrossNodes);

}  // namespace
}  // namespace moeferry::testing
