// What only transport gin promises, and how auto takes it. `run` sets up NCCL and the loopback plugin for
// these tests.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <thread>

#include "launch/ranks.hpp"
#include "verify/failure.hpp"
#include "verify/nodes.hpp"
#include "verify/round_trip.hpp"

namespace moeferry::verify {
namespace {

struct Needs {
  int ranks;
  Nodes nodes;
  const char* variable = nullptr;
};

/// Has fresh processes, because NCCL reads its variables once. The body fails by throwing.
struct Job {
  Needs needs;
  void (*body)(Rank&);
};

std::map<std::string, Job>& jobs() {
  static std::map<std::string, Job> all;
  return all;
}

void run_job(const std::string& name) {
  ASSERT_GT(cuda_device_count(), 0);
  ASSERT_NE(std::getenv("NCCL_GIN_PLUGIN"), nullptr) << "start these tests with tests/gin/run";
  const Needs& needs = jobs().at(name).needs;
  if (needs.variable && !std::getenv(needs.variable)) GTEST_SKIP() << needs.variable << " is not set";
  launch::ProcessPool pool;
  EXPECT_EQ(pool.run(name, needs.ranks, DeviceKind::kCuda, std::chrono::seconds(120)), "");
  EXPECT_EQ(pool.stop(), "");
}

#define GIN_TEST(name, ...)                                                                          \
  void name(Rank& rank);                                                                             \
  [[maybe_unused]] const bool added_##name = jobs().emplace(#name, Job{{__VA_ARGS__}, name}).second; \
  TEST(GinGpu, name) { run_job(#name); }                                                             \
  void name(Rank& rank)

Options options_with_gin(const Scenario& scenario, const Rank& rank) {
  Options options = options_for({&scenario, 1}, rank.size());
  options.transport = Transport::kGin;
  return options;
}

void make_round_trip(Rank& rank) {
  const Scenario scenario{.tokens = {40, 3}, .experts = 2 * rank.size(), .hidden = 2048};
  rank.with_exchange(options_with_gin(scenario, rank),
                     [&](Exchange& exchange) { RoundTrip(rank, exchange, scenario).run(); });
}

void require_error(std::initializer_list<std::string> words, const std::function<void()>& call) {
  std::string message = "none was thrown";
  try {
    call();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& word : words) {
    require(message.find(word) != std::string::npos, "the error lacks \"", word, "\": ", message);
  }
}

void require_refusal(Rank& rank, std::initializer_list<std::string> words) {
  require_error(words, [&] { make_round_trip(rank); });
}

template <class Result>
Result call_plugin(const char* name) {
  const char* path = std::getenv("NCCL_GIN_PLUGIN");
  void* plugin = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  require(plugin != nullptr, "NCCL has not loaded the plugin");
  return reinterpret_cast<Result (*)()>(dlsym(plugin, name))();
}

/// A call may end before its own puts have left. They have once every rank has ended it.
std::uint64_t bytes_put(Rank& rank) {
  rank.queue().synchronize();
  rank.meet();
  return call_plugin<std::uint64_t>("loopback_bytes_put");
}

void capture_both_calls(Rank& rank, RoundTrip& trip,
                        const std::function<void(const std::function<void()>&)>& body) {
  trip.run();
  rank.with_graph(
      [&] {
        trip.dispatch();
        trip.combine();
      },
      body);
}

GIN_TEST(OneGraphPutsOnlyTheRowsThatCross, 4, Nodes::kHalves) {
  constexpr std::uint64_t kRow = 2 * 7168;
  constexpr std::uint64_t kLabel = 16 * (2 + 1);
  int crossing = 0;
  const Scenario scenario{.tokens = {256},
                          .hidden = 7168,
                          .route =
                              [&](int source, std::int64_t token, int slot) {
                                const int node = (source / 2 + (token < crossing ? 1 : 0)) % 2;
                                return 4 * node + 2 * slot;
                              },
                          .host_wait = false};
  rank.with_exchange(options_with_gin(scenario, rank), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, scenario);
    capture_both_calls(rank, trip, [&](const std::function<void()>& replay) {
      const auto measure = [&](int tokens) {
        crossing = tokens;
        trip.reseed(tokens + 2);
        const std::uint64_t put_before = bytes_put(rank);
        const std::uint64_t stated_before = exchange.stats().network_bytes;
        replay();
        trip.check_dispatch();
        trip.check_combine();
        const std::uint64_t put = bytes_put(rank) - put_before;
        const std::uint64_t stated = exchange.stats().network_bytes - stated_before;
        require(put == stated, "the plugin was given ", put, " bytes, but the statistics say ", stated);
        if (rank.index() == 0)
          std::printf("%d of 256 tokens cross: %s bytes put\n", tokens, text(put).c_str());
        return put;
      };
      const std::uint64_t overhead = measure(0);
      require(overhead > 0 && overhead < kRow, "with no row to send, ", overhead, " bytes were put");
      for (const int tokens : {1, 256, 37}) {
        const std::uint64_t payload = measure(tokens) - overhead;
        require(payload == tokens * (2 * kRow + kLabel), tokens, " tokens took ", payload, " bytes");
      }
    });
  });
}

GIN_TEST(AGraphSurvivesAFailedCall, 4, Nodes::kHalves) {
  const Scenario scenario{.host_wait = false};
  rank.with_exchange(options_with_gin(scenario, rank), [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, scenario);
    capture_both_calls(rank, trip, [&](const std::function<void()>& replay) {
      for (int culprit = 0; culprit < rank.size(); ++culprit) {
        if (rank.index() == culprit) rank.queue().fill(trip.dispatch_args().topk_idx.data, 0x7f, 8);
        // Each rank makes another number of void calls before it sees the error.
        for (int turn = 0; turn <= rank.index(); ++turn) replay();
        rank.queue().synchronize();
        require_error({text("rank ", culprit)}, [&] { exchange.check(); });
        trip.reseed(culprit + 2);
        replay();
        trip.check_dispatch();
        trip.check_combine();
      }
    });
  });
}

GIN_TEST(AGraphOutlivesItsExchange, 2, Nodes::kEachAlone) {
  const Scenario scenario{.host_wait = false};
  Exchange exchange(rank.seat().group, rank.seated(options_with_gin(scenario, rank)));
  RoundTrip trip(rank, exchange, scenario);
  capture_both_calls(rank, trip, [&](const std::function<void()>& replay) {
    replay();
    trip.check_combine();
    exchange.close();
    const std::uint64_t before = bytes_put(rank);
    // NCCL frees its memory in the background, so some of these come before that and some after.
    for (int turn = 0; turn < 50; ++turn) {
      replay();
      rank.queue().synchronize();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    require(bytes_put(rank) == before, "a closed exchange sent something");
  });
}

GIN_TEST(AFlushThatNeverEndsTimesOut, 2, Nodes::kEachAlone) {
  const Scenario scenario;
  Options options = rank.seated(options_with_gin(scenario, rank));
  options.timeout = std::chrono::seconds(4);
  Exchange exchange(rank.seat().group, options);
  RoundTrip trip(rank, exchange, scenario);
  trip.run();
  call_plugin<void>("loopback_lose_completions");
  require_error({"longer than the timeout of 4 s"}, [&] { trip.run(); });
  // This hangs if the kernel is still there, and throws if it has trapped.
  rank.queue().synchronize();
}

GIN_TEST(ClosingGivesTheArenaBack, 2, Nodes::kEachAlone) {
  constexpr std::int64_t kArenaBytes = std::int64_t{1} << 30;
  const Scenario scenario;
  Options options = options_with_gin(scenario, rank);
  options.arena_bytes = kArenaBytes;
  make_round_trip(rank);
  const std::int64_t free_before = rank.queue().free_bytes();
  const auto taken = [&] { return free_before - rank.queue().free_bytes(); };
  rank.with_exchange(options, [&](Exchange& exchange) {
    RoundTrip(rank, exchange, scenario).run();
    require(taken() > kArenaBytes, "the two arenas take only ", taken(), " bytes");
  });
  require(taken() <= kArenaBytes / 4, taken(), " bytes are still taken");
  rank.meet();
}

GIN_TEST(ExchangesComeAndGoInQuickSuccession, 4, Nodes::kHalves) {
  for (int turn = 0; turn < 100; ++turn) make_round_trip(rank);
}

void share_nccl_hosts_in_pairs(const Rank& rank) {
  setenv("NCCL_HOSTID", text("pair-", rank.index() / 2).c_str(), 1);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
  setenv("NCCL_NVLS_ENABLE", "0", 1);
}

GIN_TEST(NeedsOnlyRailsWhereNcclSeesTheSameNodes, 4, Nodes::kHalves) {
  share_nccl_hosts_in_pairs(rank);
  setenv("NCCL_CROSS_NIC", "0", 1);
  make_round_trip(rank);
}

GIN_TEST(CrossesRailsWhereNcclSeesLargerNodes, 4, Nodes::kEachAlone) {
  share_nccl_hosts_in_pairs(rank);
  make_round_trip(rank);
}

GIN_TEST(SaysWhenItCannotCrossRails, 4, Nodes::kEachAlone) {
  share_nccl_hosts_in_pairs(rank);
  setenv("NCCL_CROSS_NIC", "0", 1);
  require_refusal(rank, {"must cross rails", "NCCL_CROSS_NIC=0"});
}

GIN_TEST(WorksWithCommunicatorsThatDoNotBlock, 3, Nodes::kLastApart) {
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  make_round_trip(rank);
}

GIN_TEST(TakesSeveralKernelsForManyPeers, 4, Nodes::kEachAlone) {
  // Three peers take batches of one, of two and one, or a single kernel.
  setenv("MOEFERRY_GIN_BATCH", text(rank.index() + 1).c_str(), 1);
  make_round_trip(rank);
  if (rank.index() == 2) setenv("MOEFERRY_GIN_BATCH", "33", 1);
  require_refusal(rank, {"rank 2", "MOEFERRY_GIN_BATCH is \"33\"", "1 to 32"});
}

GIN_TEST(SaysWhenOneRankHasNoBackEnd, 2, Nodes::kEachAlone) {
  if (rank.index() == 1) {
    setenv("NCCL_GIN_PLUGIN", "none", 1);
    setenv("NCCL_RMA_PLUGIN", "none", 1);
  }
  require_refusal(rank, {"needs a GIN back end", "plugin"});
}

GIN_TEST(SaysWhenTheDeviceApiIsOff, 2, Nodes::kEachAlone) {
  setenv("NCCL_WIN_ENABLE", "0", 1);
  require_refusal(rank, {"needs NCCL's device API", "NCCL_WIN_ENABLE=0"});
}

GIN_TEST(SaysWhenOneRanksNcclIsTooOld, 2, Nodes::kEachAlone, "MOEFERRY_TEST_OLD_NCCL") {
  if (rank.index() == 1)
    require(dlopen(std::getenv("MOEFERRY_TEST_OLD_NCCL"), RTLD_NOW) != nullptr, "it cannot be loaded");
  require_refusal(rank, {"rank 1", "or later, whose headers", "this process has NCCL 2."});
}

Options options_with_auto(std::span<const Scenario> scenarios, const Rank& rank) {
  setenv("MOEFERRY_TRANSPORT", "auto", 1);
  return options_for(scenarios, rank.size());
}

GIN_TEST(AutoSendsOnlyAHostWaitedDispatchOverNccl, 4, Nodes::kHalves) {
  constexpr std::uint64_t kRow = 2 * 7168;
  const std::vector<Scenario> both{{.tokens = {64}, .hidden = 7168, .host_wait = true},
                                   {.tokens = {64}, .hidden = 7168, .host_wait = false}};
  rank.with_exchange(options_with_auto(both, rank), [&](Exchange& exchange) {
    const Topology& topology = exchange.topology();
    require(topology.network() == Transport::kGin && topology.why_not_gin().empty(), "auto took ",
            topology.network(), ": ", topology.why_not_gin());
    require(topology.host_wait_network() == Transport::kNccl, "a host wait takes ",
            topology.host_wait_network());
    const auto check_path = [&](const std::string& call, bool over_gin, const std::function<void()>& work) {
      const std::uint64_t put_before = bytes_put(rank);
      const std::uint64_t sent_before = exchange.stats().network_bytes;
      work();
      rank.queue().synchronize();
      const std::uint64_t put = bytes_put(rank) - put_before;
      const std::uint64_t sent = exchange.stats().network_bytes - sent_before;
      // The notify message always takes GIN, and is shorter than a row.
      require(sent > kRow && (over_gin ? put == sent : put > 0 && put < kRow), call, " sent ", sent,
              " bytes, and ", put, " of them over GIN");
    };
    for (const int turn : {0, 1, 0, 1}) {
      const Scenario& scenario = both[turn];
      const std::string kind = scenario.host_wait ? " with a host wait" : " with no host wait";
      RoundTrip trip(rank, exchange, scenario);
      check_path("a dispatch" + kind, !scenario.host_wait, [&] { trip.dispatch(); });
      check_path("the combine of a dispatch" + kind, true, [&] { trip.combine(); });
      trip.check_dispatch();
      trip.check_combine();
    }
  });
}

GIN_TEST(AutoSurvivesRanksThatDisagreeAboutTheHostWait, 4, Nodes::kHalves) {
  const std::vector<Scenario> both{{.host_wait = true}, {.host_wait = false}};
  rank.with_exchange(options_with_auto(both, rank), [&](Exchange& exchange) {
    RoundTrip waiting(rank, exchange, both[0]);
    RoundTrip blind(rank, exchange, both[1]);
    Dispatched got;
    Status status = Status::kOk;
    try {
      got = exchange.dispatch((rank.index() == 2 ? waiting : blind).dispatch_args());
      exchange.check();
    } catch (const Error& error) {
      status = error.status();
    }
    require(status == Status::kMismatch, "the status is ", static_cast<int>(status), ", not kMismatch");
    waiting.run();
    blind.run();
  });
}

/// Every rank must take NCCL, give a reason that has `words`, keep nothing of GIN, and get right results.
void require_fall_back(Rank& rank, const std::string& words, bool nccl_leaks = false) {
  const std::vector<Scenario> both{{.tokens = {40, 3}, .hidden = 2048, .host_wait = true},
                                   {.tokens = {40, 3}, .hidden = 2048, .host_wait = false}};
  rank.with_exchange(options_with_auto(both, rank), [&](Exchange& exchange) {
    const Topology& topology = exchange.topology();
    require(topology.network() == Transport::kNccl && topology.host_wait_network() == Transport::kNccl,
            "auto took ", topology.network());
    require(topology.why_not_gin().find(words) != std::string::npos, "the reason lacks \"", words,
            "\": ", topology.why_not_gin());
    for (const Scenario& scenario : both) RoundTrip(rank, exchange, scenario).run();
    if (nccl_leaks) return;
    const auto groups = [] { return call_plugin<int>("loopback_groups_open"); };
    for (int turn = 0; turn < 500 && groups() > 0; ++turn)
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    require(groups() == 0, "NCCL still has ", groups(), " connections of GIN");
  });
}

GIN_TEST(AutoFallsBackFromCorruptPutsAndADemandFails, 4, Nodes::kHalves) {
  if (rank.index() == 1) setenv("LOOPBACK_FAULT", "corrupt", 1);
  require_fall_back(rank, "that rank 1 sent is wrong");
  require_refusal(rank, {"rank 3", "the trial of GIN failed", "that rank 1 sent is wrong"});
  unsetenv("LOOPBACK_FAULT");
  make_round_trip(rank);
}

GIN_TEST(AutoFallsBackFromLostPutsAtTheDeadline, 3, Nodes::kLastApart) {
  if (rank.index() == 2) setenv("LOOPBACK_FAULT", "lose", 1);
  require_fall_back(rank, "the trial of GIN did not end within 10 s");
}

GIN_TEST(AutoFallsBackIfOneRankCannotRegisterItsArena, 2, Nodes::kEachAlone) {
  if (rank.index() == 1) setenv("LOOPBACK_FAULT", "refuse", 1);
  // Where a registration has failed, NCCL 2.32 leaves a connection of the aborted communicator open.
  require_fall_back(rank, "rank 1", rank.index() == 1);
}

GIN_TEST(AutoMakesNoSecondCommunicatorWhereNcclOffersNoGin, 2, Nodes::kEachAlone) {
  setenv("NCCL_WIN_ENABLE", "0", 1);
  require_fall_back(rank, "needs NCCL's device API");
  const int under_auto = call_plugin<int>("loopback_instances_made");
  const Scenario scenario;
  Options options = options_with_auto({&scenario, 1}, rank);
  options.transport = Transport::kNccl;
  rank.with_exchange(options, [](Exchange& exchange) {
    require(exchange.topology().why_not_gin() == "transport is nccl", exchange.topology().why_not_gin());
  });
  const int under_nccl = call_plugin<int>("loopback_instances_made") - under_auto;
  require(under_nccl > 0 && under_auto == under_nccl, "auto started the plugin ", under_auto,
          " times, and nccl ", under_nccl);
}

}  // namespace
}  // namespace moeferry::verify

int main(int argc, char** argv) try {
  using namespace moeferry::verify;
  prepare_cuda_environment();
  const auto serve = [](const std::string& name, Seat given) {
    const Job& job = jobs().at(name);
    return moeferry::launch::run_seat(std::move(given), job.body, [&](Seat& seat) {
      seat.node = node_name(job.needs.nodes, seat.group.rank(), job.needs.ranks);
    });
  };
  if (moeferry::launch::serve_if_worker(argc, argv, serve)) return 0;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
