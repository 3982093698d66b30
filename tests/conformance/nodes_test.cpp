// What only happens across nodes. The other files' cases run there too.

#include <gtest/gtest.h>

#include <thread>

#include "case.hpp"

namespace moeferry::verify {
namespace {

const std::vector<Nodes> kTwoNodes = {Nodes::kHalves, Nodes::kLastApart, Nodes::kInterleaved};

TEST(Topology, NumbersNodesAndRailsAndCountsCarriersRound) {
  const Topology topology({9, 4, 7, 4, 7, 4}, Transport::kHost);
  ASSERT_EQ(topology.nodes(), 3);
  EXPECT_EQ(topology.ranks_of(1), (std::vector{1, 3, 5}));
  constexpr int kRails[] = {0, 0, 0, 1, 1, 2};
  constexpr int kCarriers[][3] = {{0, 1, 2}, {0, 1, 2}, {0, 1, 2}, {0, 3, 4}, {0, 3, 4}, {0, 5, 2}};
  for (int rank = 0; rank < 6; ++rank) {
    EXPECT_EQ(topology.rail_of(rank), kRails[rank]);
    for (int node = 0; node < 3; ++node) EXPECT_EQ(topology.carrier(rank, node), kCarriers[rank][node]);
  }
  EXPECT_EQ(topology.path(1, 5), Transport::kMemory);
  EXPECT_EQ(topology.path(1, 2), Transport::kHost);
  EXPECT_EQ(Topology({3, 3}, Transport::kHost).network(), Transport::kMemory);
}

void run_mixture(Rank& rank) {
  std::vector<Scenario> all;
  int turn = 0;
  for (const std::int64_t hidden : {2880, 2881}) {
    append(all, in_some_modes({.tokens = {5, 0, 3},
                               .experts = 14,
                               .top_k = 6,
                               .hidden = hidden,
                               .routing = Routing::kRepeats,
                               .tight_capacity = true,
                               .biases = 1,
                               .fp8_wire = hidden == 2881},
                              turn++));
  }
  for (int seed = 0; seed < 8; ++seed) all.push_back(random_scenario(9000 + seed, rank.size()));
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [](RoundTrip& trip) {
      trip.run();
      trip.repeat_and_check(1, trip.reference().scenario().layout);
    });
  });
}

CONFORMANCE_CASE(NodesOfOneRank, .ranks = 4, .suites = kNodes,
                 .nodes = {Nodes::kLastApart, Nodes::kEachAlone}) {
  run_mixture(rank);
}
CONFORMANCE_CASE(ThreeNodesOfThreeSizes, .ranks = 6, .suites = kNodes, .nodes = {Nodes::kUneven}) {
  run_mixture(rank);
}

CONFORMANCE_CASE(NodesThatGetNoTokens, .ranks = 4, .suites = kNodes, .nodes = kTwoNodes) {
  using Route = decltype(Scenario::route);
  const Route to_first = [](int, std::int64_t, int slot) { return slot; };
  const Route to_last = [](int, std::int64_t, int slot) { return 7 - slot; };
  const Route to_self = [](int source, std::int64_t, int slot) { return 2 * source + slot; };
  const Route nowhere = [](int, std::int64_t, int) { return -1; };
  std::vector<Scenario> all;
  for (const Route& route : {to_first, to_last, to_self, nowhere}) {
    append(all, in_some_modes({.hidden = 40, .route = route, .biases = 1}, std::ssize(all)));
  }
  run_scenarios(rank, all);
}

// Several blocks share the plan for each node, and some have no part.
CONFORMANCE_CASE(ALargeBatchOnManyBlocks, .suites = kNodes) {
  run_scenarios(rank, in_some_modes({.tokens = {700, 257, 3, 300},
                                     .top_k = 3,
                                     .hidden = 16,
                                     .routing = Routing::kRepeats,
                                     .sms = {5, 9}},
                                    0));
}

// The input is free once the start has run, and the next call finishes it. It needs no `split_tokens`. Over
// GIN the start does not wait; see trips_test.cpp.
CONFORMANCE_CASE(SplitStartWaitsForThePeers, .suites = kNodes) {
  constexpr std::chrono::milliseconds kLateness{50};
  rank.with_exchange({.num_experts = 8, .hidden = 64, .top_k = 2, .max_tokens = 17}, [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, {.tokens = {17, 9}, .hidden = 64, .host_wait = false, .split = true});
    const auto start_with_rank_1_late = [&](const std::function<Matrix()>& start) {
      const auto began = std::chrono::steady_clock::now();
      rank.meet();
      if (rank.index() == 1) std::this_thread::sleep_for(kLateness);
      const Matrix input = start();
      rank.queue().fill(input.data, 0xff, input.rows * input.cols * size_of(input.dtype));
      rank.queue().synchronize();
      if (exchange.topology().network() == Transport::kGin) return;
      require(std::chrono::steady_clock::now() - began >= kLateness, "the start ended before rank 1 called");
    };
    start_with_rank_1_late([&] { return trip.dispatch(), trip.dispatch_args().x; });
    start_with_rank_1_late([&] { return trip.combine(), trip.combine_args().x; });
    trip.finish();
    both_checks(trip);
  });
}

CONFORMANCE_CASE(TwoExchangesShareANetwork, .suites = kNodes) {
  const Scenario one{.seed = 1, .tokens = {9, 3}, .host_wait = false, .split = true};
  const Scenario two{.seed = 2, .tokens = {5}, .hidden = 100};
  rank.with_exchange(options_for({&one, 1}, rank.size()), [&](Exchange& first) {
    rank.with_exchange(options_for({&two, 1}, rank.size()), [&](Exchange& second) {
      RoundTrip outer(rank, first, one);
      outer.dispatch();
      RoundTrip(rank, second, two).run();
      outer.finish();
      outer.combine();
      outer.finish();
      both_checks(outer);
    });
  });
}

CONFORMANCE_CASE(LimitsOfACallAcrossNodes, .suites = kNodes) {
  rank.with_exchange({.num_experts = 8, .arena_bytes = 1 << 20}, [&](Exchange& exchange) {
    RoundTrip trip(rank, exchange, {.experts = 1024});
    DispatchArgs args = trip.dispatch_args();
    args.num_experts = 1025;
    require_error(exchange, {Status::kInvalidArgument}, {"num_experts", "1025", "1024"},
                  [&] { exchange.dispatch(args); });
    args = trip.dispatch_args();
    args.host_wait = false;
    args.max_tokens = 0;
    args.capacity = 100;
    require_error(exchange, {Status::kInvalidArgument}, {"max_tokens"}, [&] { exchange.dispatch(args); });
    trip.run();
  });
}

void require_no_exchange(Rank& rank, const Options& options, const std::string& word) {
  rank.quietly([&] {
    try {
      const Exchange exchange(rank.seat().group, rank.seated(options));
    } catch (const InvalidArgument& error) {
      return require(std::string_view(error.what()).find(word) != std::string::npos, "the message lacks \"",
                     word, "\": ", error.what());
    }
    throw Failure("an exchange was made in spite of " + word);
  });
}

CONFORMANCE_CASE(DemandsAcrossNodes, .suites = kNodes) {
  const Scenario scenario;
  Options options = options_for({&scenario, 1}, rank.size());
  options.maskable = true;
  options.transport = rank.on_gpu() ? Transport::kNccl : Transport::kHost;
  require_no_exchange(rank, options, "maskable");
  options.maskable = false;
  const std::vector<Transport> unfit =
      rank.on_gpu() ? std::vector{Transport::kMemory, Transport::kHost}
                    : std::vector{Transport::kMemory, Transport::kNccl, Transport::kGin};
  for (const Transport transport : unfit) {
    options.transport = transport;
    require_no_exchange(rank, options, name_of(transport));
  }
  if (rank.on_gpu()) return;
  options.transport = Transport::kHost;
  rank.with_exchange(options, [&](Exchange& exchange) { RoundTrip(rank, exchange, scenario).run(); });
}

CONFORMANCE_CASE(DemandOfPeerMemory, .suites = kThreads) {
  rank.with_exchange({.arena_bytes = 1 << 20, .transport = Transport::kMemory}, [&](Exchange& exchange) {
    require_equal(exchange.topology().nodes(), 1, "the number of nodes");
    require(exchange.topology().path(0, 1) == Transport::kMemory, "the path is not memory");
  });
}

void replay_and_check(Rank& rank, RoundTrip& trip, const std::function<void()>& replay, int seed) {
  trip.reseed(seed);
  replay();
  rank.queue().synchronize();
  both_checks(trip);
}

CONFORMANCE_CASE(GraphFromBeforeAFailure, .suites = kAll) {
  const Scenario scenario{.tokens = {7, 4}, .host_wait = false};
  rank.with_exchange(options_for({&scenario, 1}, rank.size()), [&](Exchange& exchange) {
    RoundTrip captured(rank, exchange, scenario);
    RoundTrip eager(rank, exchange, scenario);
    const auto work = [&] { both_calls(captured); };
    rank.with_graph(work, [&](const auto& replay) {
      replay_and_check(rank, captured, replay, 2);
      DispatchArgs args = eager.dispatch_args();
      if (rank.index() == 1) args.x.cols = 255;
      Dispatched got;
      require_error(exchange, {Status::kMismatch}, {"hidden"}, [&] { got = exchange.dispatch(args); });
      eager.run();
      if (restarts_after_failures(exchange)) {
        require_error(exchange, {Status::kInvalidArgument}, {"graph", "captur"}, [&] {
          replay();
          rank.queue().synchronize();
        });
      } else {
        replay_and_check(rank, captured, replay, 3);
      }
      eager.run();
    });
    rank.with_graph(work, [&](const auto& replay) {
      for (const int seed : {4, 5}) {
        replay_and_check(rank, captured, replay, seed);
        eager.run();
      }
    });
  });
}

}  // namespace
}  // namespace moeferry::verify
