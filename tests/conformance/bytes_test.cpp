// The bytes that are handed to the network, against the routing and against the model.

#include <numeric>
#include <set>

#include "case.hpp"
#include "model.hpp"

namespace moeferry::verify {
namespace {

using model::Load;
using model::Model;
using PerPeer = std::vector<std::uint64_t>;

enum class CallKind { kDispatch, kRepeat, kCombine };

std::uint64_t sum_of(const PerPeer& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::uint64_t{0});
}

/// Counts and predicts what one rank sends in the calls of a trip.
class Meter {
 public:
  Meter(Rank& rank, Exchange& exchange, const RoundTrip& trip)
      : rank_(rank),
        exchange_(exchange),
        reference_(trip.reference()),
        topology_(exchange.topology()),
        model_(exchange.options(), topology_) {}

  /// Runs `work`, which makes `calls`. Returns the bytes that it sent, which must be the model's on each
  /// link.
  std::uint64_t check(std::initializer_list<CallKind> calls, const std::function<void()>& work,
                      bool captured = false) {
    const PerPeer handed_before = rank_.sent_bytes();
    const std::uint64_t before = exchange_.stats().network_bytes;
    work();
    rank_.queue().synchronize();
    const std::uint64_t sent = exchange_.stats().network_bytes - before;
    PerPeer due(rank_.size());
    for (const CallKind call : calls) predict(call, captured, due);
    for (int peer = 0; peer < rank_.size() && topology_.network() == Transport::kHost; ++peer) {
      require_equal(rank_.sent_bytes()[peer] - handed_before[peer], due[peer], "the count of bytes for rank ",
                    peer);
    }
    require_equal(sent, sum_of(due), "the growth of network_bytes");
    return sent;
  }

  /// The distinct pairs of a token and a node other than its own, for which this rank sends a row.
  std::int64_t pairs(CallKind call) const {
    std::int64_t count = 0;
    for (int peer = 0; peer < rank_.size(); ++peer) {
      const auto [source, carrier] = ends(call, peer);
      for (std::int64_t index = 0; carries(carrier, source) && index < scenario().tokens_of(source);
           ++index) {
        count += rows_at(carrier, {source, index}) > 0 ? 1 : 0;
      }
    }
    return count;
  }

  std::int64_t rounds(CallKind call) const { return model_.rounds(load_of(call), scenario().max_tokens()); }

 private:
  const Scenario& scenario() const { return reference_.scenario(); }

  /// The source and the carrier, if this rank sends chunks to `peer`.
  std::pair<int, int> ends(CallKind call, int peer) const {
    return call == CallKind::kCombine ? std::pair(peer, rank_.index()) : std::pair(rank_.index(), peer);
  }
  bool carries(int carrier, int source) const {
    return carrier != source && topology_.carrier(source, topology_.node_of(carrier)) == carrier;
  }

  /// The token's distinct rows in the carrier's node.
  int rows_at(int carrier, Token token) const {
    std::set<std::int64_t> rows;
    for (int slot = 0; token.index < scenario().tokens_of(token.rank) && slot < scenario().top_k; ++slot) {
      const int holder = reference_.destination(token, slot);
      if (holder >= 0 && topology_.node_of(holder) == topology_.node_of(carrier))
        rows.insert(has_expert_rows(scenario().layout) ? reference_.expert(token, slot) : holder);
    }
    return static_cast<int>(rows.size());
  }

  Load load_of(CallKind call) const {
    Load load = rows_of(call);
    load.split = scenario().split;
    return load;
  }

  Load rows_of(CallKind call) const {
    const Scenario& s = scenario();
    if (call == CallKind::kCombine) {
      const std::int64_t row = s.combine_width() * size_of(s.combine_dtype);
      const bool at_home = s.reduction == Reduction::kAtHome;
      return model_.combine(row, s.fp8_wire ? model::fp8_wire_row(s.combine_width()) : row, s.top_k, at_home,
                            at_home && !s.combines_rank_rows(), !has_expert_rows(s.layout));
    }
    const QuantizedRow sample = reference_.delivered({0, 0});
    const std::int64_t row = std::ssize(sample.values);
    const std::int64_t scales = std::ssize(sample.scales);
    return call == CallKind::kRepeat ? Model::repeat(row, scales) : Model::dispatch(row, scales, s.top_k);
  }

  std::int64_t exact_rounds(bool captured) const {
    if (topology_.network() == Transport::kGin) return model::kExactOverGin;
    const bool waits = !rank_.on_gpu() || (scenario().host_wait && !captured);
    return waits ? model::kExactIfHostWaits : model::kExactIfBlind;
  }

  std::int64_t notify_bytes(CallKind call, bool captured) const {
    const Scenario& s = scenario();
    const bool plans = call == CallKind::kDispatch;
    // The CPU waits in any call of rounds.
    const bool waits = (plans && s.host_wait && !s.split) ||
                       (!rank_.on_gpu() && !captured && !model_.is_one_trip(load_of(call), s.max_tokens()));
    if (topology_.network() != Transport::kGin || waits) return model_.notify_bytes();
    return Model::short_notify_bytes(plans ? rank_.size() + s.experts : 0, s.tokens_of(rank_.index()));
  }

  void predict(CallKind call, bool captured, PerPeer& due) const {
    const Load load = load_of(call);
    const std::int64_t tokens = scenario().max_tokens();
    for (int peer = 0; peer < rank_.size(); ++peer) {
      if (carries(peer, rank_.index())) due[peer] += notify_bytes(call, captured);
      const auto [source, carrier] = ends(call, peer);
      if (!carries(carrier, source)) continue;
      std::int64_t rows = 0;
      for (std::int64_t index = 0; index < tokens; ++index) {
        const bool exact = index / model_.round_tokens(load) < exact_rounds(captured);
        rows += exact ? std::min(rows_at(carrier, {source, index}), load.most_rows) : load.most_rows;
      }
      due[peer] += model_.chunks(load, tokens, rows);
    }
  }

  Rank& rank_;
  Exchange& exchange_;
  const Reference& reference_;
  const Topology& topology_;
  Model model_;
};

void check_each_call(Meter& meter, RoundTrip& trip) {
  meter.check({CallKind::kDispatch}, [&] { trip.dispatch(), trip.finish(); });
  meter.check({CallKind::kCombine}, [&] { trip.combine(), trip.finish(); });
  both_checks(trip);
  meter.check({CallKind::kRepeat}, [&] { trip.repeat_and_check(1, trip.reference().scenario().layout); });
}

CONFORMANCE_CASE(BytesAreOneRowForEachTokenAndNode, .ranks = 4, .suites = kGlooNodes | kCudaNodes,
                 .nodes = {Nodes::kHalves}) {
  constexpr std::int64_t kHidden = 7168;
  const Scenario bf16{
      .tokens = {96, 90}, .experts = 256, .top_k = 8, .hidden = kHidden, .layout = Layout::kRank};
  Scenario fp8 = bf16;
  fp8.dtype = DType::kFloat8E4M3;
  fp8.scale_columns = kHidden / 128;
  const std::vector all{bf16, fp8};
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      Meter meter(rank, exchange, trip);
      const auto check_overhead = [&](CallKind call, std::int64_t row, const std::function<void()>& work) {
        const auto sent = static_cast<double>(meter.check({call}, work));
        const auto payload = static_cast<double>(meter.pairs(call) * row);
        require(sent >= payload && sent <= 1.03 * payload, sent, " bytes were sent for a payload of ",
                payload);
      };
      const Scenario& s = trip.reference().scenario();
      check_overhead(CallKind::kDispatch, kHidden * size_of(s.dtype) + 4 * s.scale_columns,
                     [&] { trip.dispatch(); });
      check_overhead(CallKind::kCombine, 2 * kHidden, [&] { trip.combine(); });
      both_checks(trip);
    });
  });
}

// The limits are those that SGLang and vLLM pass.
CONFORMANCE_CASE(BytesOfADecodeStepOverGinAreTheRealRows, .ranks = 4, .suites = kPutNodes | kCudaNodes,
                 .nodes = {Nodes::kHalves}) {
  constexpr std::int64_t kHidden = 7168;
  for (const std::int64_t limit : {128, 256}) {
    const std::vector<Scenario> all{{.tokens = {1, 0, 17, limit},
                                     .experts = 256,
                                     .top_k = 8,
                                     .hidden = kHidden,
                                     .quantize = Quantize::kFp8,
                                     .host_wait = false,
                                     .tight_capacity = true,
                                     .split = limit == 256}};
    rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
      if (exchange.topology().network() != Transport::kGin) return;
      RoundTrip trip(rank, exchange, all.front());
      Meter meter(rank, exchange, trip);
      const auto check_overhead = [&](CallKind call, std::int64_t row, const std::function<void()>& work) {
        const auto sent = static_cast<double>(meter.check({call}, [&] { work(), trip.finish(); }));
        const auto payload = static_cast<double>(meter.pairs(call) * row);
        require(sent >= payload && sent <= 1.05 * payload + 1000, sent, " bytes were sent for ", payload);
      };
      check_overhead(CallKind::kDispatch, kHidden + kHidden / 32, [&] { trip.dispatch(); });
      check_overhead(CallKind::kCombine, 2 * kHidden, [&] { trip.combine(); });
      both_checks(trip);
    });
  }
}

void check_bytes_of_every_mode(Rank& rank) {
  const Scenario plain{
      .tokens = {19, 0, 33}, .experts = 12, .top_k = 3, .hidden = 333, .routing = Routing::kSparse};
  Scenario encoded = plain;
  encoded.quantize = Quantize::kFp8;
  encoded.fp8_wire = true;
  std::vector<Scenario> all = in_every_mode(plain);
  append(all, in_some_modes(encoded, 0));
  for (const Layout layout : {Layout::kExpert, Layout::kRank}) {
    all.push_back({.tokens = {19, 7},
                   .top_k = 5,
                   .routing = Routing::kRepeats,
                   .layout = layout,
                   .reduction = Reduction::kAtHome});
  }
  rank.with_exchange(options_for(all, rank.size()), [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      Meter meter(rank, exchange, trip);
      check_each_call(meter, trip);
    });
    RoundTrip trip(rank, exchange, {.tokens = {19, 2}, .routing = Routing::kSparse, .host_wait = false});
    rank.with_graph(
        [&] { both_calls(trip); },
        [&](const auto& replay) {
          for (const int seed : {2, 3}) {
            trip.reseed(seed);
            Meter(rank, exchange, trip).check({CallKind::kDispatch, CallKind::kCombine}, replay, true);
            both_checks(trip);
          }
        });
  });
}

CONFORMANCE_CASE(BytesFollowTheModel, .ranks = 4, .suites = kNodes) { check_bytes_of_every_mode(rank); }
CONFORMANCE_CASE(BytesFollowTheModelOnUnevenNodes, .ranks = 6, .suites = kGlooNodes | kPutNodes,
                 .nodes = {Nodes::kUneven}) {
  check_bytes_of_every_mode(rank);
}

void check_rounds(Rank& rank, const std::vector<Scenario>& all, std::int64_t arena_bytes,
                  std::int64_t least_rounds) {
  rank.with_exchange({.num_experts = 8, .arena_bytes = arena_bytes}, [&](Exchange& exchange) {
    for_each_trip(rank, exchange, all, [&](RoundTrip& trip) {
      Meter meter(rank, exchange, trip);
      for (const CallKind call : {CallKind::kDispatch, CallKind::kCombine}) {
        require(meter.rounds(call) >= least_rounds, "only ", meter.rounds(call), " rounds");
      }
      check_each_call(meter, trip);
    });
  });
}

CONFORMANCE_CASE(SeveralRounds, .suites = kNodes) {
  std::vector<Scenario> all = in_some_modes(
      {.tokens = {90, 0, 31, 64}, .top_k = 3, .hidden = 500, .routing = Routing::kSparse, .alignment = 4}, 0);
  append(all, in_some_modes({.tokens = {40, 200},
                             .hidden = 500,
                             .routing = Routing::kRepeats,
                             .quantize = Quantize::kFp8,
                             .fp8_wire = true},
                            1));
  for (Scenario& s : all) s.zero_copy = s.zero_copy_combine = false;
  check_rounds(rank, all, 16 << 10, 5);
}

// Ranks decide for themselves whether the local part of a step is a kernel of its own.
CONFORMANCE_CASE(SeveralRoundsWithLocalPasses, .suites = kNodes) {
  std::vector<Scenario> all = in_every_mode({.tokens = {90, 0, 31, 64},
                                             .top_k = 3,
                                             .hidden = 500,
                                             .routing = Routing::kRepeats,
                                             .biases = 1,
                                             .local_sms = {3, 0, 2, 1}});
  std::erase_if(all, [](const Scenario& s) { return s.zero_copy || s.layout == Layout::kSlab; });
  check_rounds(rank, all, 16 << 10, 5);
}

// A notify message has the sizes of only the first 256.
CONFORMANCE_CASE(MoreRoundsThanANotifyMessageCounts, .suites = kNodes) {
  const Scenario waited{.tokens = {530, 3, 515, 0}, .hidden = 512, .routing = Routing::kSparse, .sms = {1}};
  Scenario blind = waited;
  blind.host_wait = false;
  check_rounds(rank, rank.on_gpu() ? std::vector{waited, blind} : std::vector{waited}, 2 << 10, 260);
}

}  // namespace
}  // namespace moeferry::verify
