// What a call promises over GIN, where its start asks nobody. On another transport these cases have nothing
// to do.

#include "case.hpp"

namespace moeferry::verify {
namespace {

constexpr Suites kOverGin = kPutNodes | kCudaNodes;

void with_gin(Rank& rank, const std::vector<Scenario>& all, const std::function<void(Exchange&)>& body) {
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    if (exchange.topology().network() == Transport::kGin) body(exchange);
  });
}

const std::vector<Scenario> kMicroBatches{
    {.seed = 1, .tokens = {17, 9}, .top_k = 3, .host_wait = false, .split = true, .biases = 1},
    {.seed = 2,
     .tokens = {3, 20},
     .hidden = 100,
     .layout = Layout::kRank,
     .host_wait = false,
     .split = true}};

/// The ranks that are `in_group` run `work` to its end before any other begins it.
void go_first(Rank& rank, bool in_group, const std::function<void()>& work) {
  for (const bool turn : {true, false}) {
    if (in_group == turn) work();
    rank.queue().synchronize();
    rank.meet();
  }
}

// A combine needs the ranks of its own node, whose terms it adds.
CONFORMANCE_CASE(StartsOverGinWaitForNoOtherNode, .suites = kOverGin) {
  with_gin(rank, kMicroBatches, [&](Exchange& exchange) {
    RoundTrip first(rank, exchange, kMicroBatches[0]);
    RoundTrip second(rank, exchange, kMicroBatches[1]);
    RoundTrip in_rounds(rank, exchange, {.seed = 3, .tokens = {17, 9}, .top_k = 3});
    for (int turn = 0; turn < 4; ++turn) {
      const int node = turn % 2;
      // No kind of call may leave anything for the next starts to wait for.
      if (turn == 2) exchange.barrier(rank.queue().stream());
      if (turn == 3) in_rounds.dispatch();
      go_first(rank, rank.index() == node, [&] { first.dispatch(), second.dispatch(); });
      first.finish(), second.finish();
      go_first(rank, exchange.topology().node_of(rank.index()) == node,
               [&] { first.combine(), second.combine(); });
      first.finish(), second.finish();
      both_checks(first), both_checks(second);
    }
  });
}

// A node that is ahead gets to put its next two calls before the other reads the two that it has started.
CONFORMANCE_CASE(MicroBatchesOverGinNeverOverwriteEachOther, .suites = kOverGin) {
  with_gin(rank, kMicroBatches, [&](Exchange& exchange) {
    RoundTrip first(rank, exchange, kMicroBatches[0]);
    RoundTrip second(rank, exchange, kMicroBatches[1]);
    for (int step = 0; step < 6; ++step) {
      first.reseed(10 + step), second.reseed(20 + step);
      first.dispatch(), second.dispatch();
      go_first(rank, exchange.topology().node_of(rank.index()) == step % 2, [&] {
        first.finish(), first.combine();
        second.finish(), second.combine();
      });
      first.finish(), second.finish();
      both_checks(first), both_checks(second);
      // Shifts the calls against the sets of boxes.
      if (step % 2 == 1) exchange.barrier(rank.queue().stream());
    }
  });
}

CONFORMANCE_CASE(RanksOverGinMayFinishInDifferentPlaces, .suites = kOverGin) {
  with_gin(rank, kMicroBatches, [&](Exchange& exchange) {
    RoundTrip first(rank, exchange, kMicroBatches[0]);
    RoundTrip second(rank, exchange, kMicroBatches[1]);
    for (int early = 0; early < 1 << rank.size(); ++early) {
      const auto finish_if_early = [&](RoundTrip& trip) {
        if ((early >> rank.index() & 1) != 0) trip.finish();
      };
      for (RoundTrip* trip : {&first, &second}) trip->dispatch(), finish_if_early(*trip);
      for (RoundTrip* trip : {&first, &second}) trip->finish(), trip->combine(), finish_if_early(*trip);
      first.finish(), second.finish();
      both_checks(first), both_checks(second);
    }
  });
}

// One rank knows of the failure before it would start the combine, so its neighbour must not wait for it
// there.
CONFORMANCE_CASE(AFailureBesideAStartedCombineOverGinHangsNobody, .ranks = 4, .suites = kOverGin,
                 .nodes = {Nodes::kHalves}) {
  with_gin(rank, kMicroBatches, [&](Exchange& exchange) {
    RoundTrip first(rank, exchange, kMicroBatches[0]);
    RoundTrip second(rank, exchange, kMicroBatches[1]);
    for (int step = 0; step < 6; ++step) {
      second.dispatch(), second.finish();
      DispatchArgs args = first.dispatch_args();
      if (rank.index() == 3) args.x.cols = 255;
      Dispatched got;
      require_error(exchange, {Status::kMismatch}, {"hidden"}, [&] {
        got = exchange.dispatch(args);
        if (rank.index() != step % 4) second.combine();
        exchange.finish(got.ticket, rank.queue().stream());
      });
      first.dispatch(), second.dispatch();
      first.finish(), first.combine(), second.finish(), second.combine();
      first.finish(), second.finish();
      both_checks(first), both_checks(second);
    }
  });
}

}  // namespace
}  // namespace moeferry::verify
