#pragma once

// One rank of a GPU exchange, whose kernels and transfers are written down instead of run.

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "exchange/call_scope.hpp"
#include "exchange/dispatch_outputs.hpp"
#include "exchange/sizing.hpp"
#include "fake_backend.hpp"
#include "group/rendezvous.hpp"

namespace moeferry::testing {

using Log = std::vector<std::string>;

class RecordingBackend : public FakeBackend {
 public:
  RecordingBackend(int ranks, Log& log) : FakeBackend(ranks), log_(log) {}

  void run(Work& work, const LaunchConfig& config) override {
    EXPECT_EQ(config.capture, capture);
    log_.push_back(std::visit([](const auto& call) { return describe(call); }, work.params));
    if (config.local_sms != 0) log_.back() += text(" on ", config.num_sms, " + ", config.local_sms, " SMs");
    if (const Word ticket = work.base().host_ticket; ticket != 0) {
      log_.emplace_back("host waits");
      monitor().succeeded = 1;
      store_release(&monitor().counted, ticket);
    }
  }
  CaptureId capture_on(Stream /*stream*/) override { return capture; }
  const RoundRows* round_rows() const noexcept override { return counted_rows; }

  CaptureId capture = 0;
  RoundRows counted_rows[2] = {};

 private:
  static std::string describe(const CallBase& call) {
    constexpr const char* kOps[] = {"dispatch", "repeat", "combine",       "barrier",   "release",
                                    "reject",   "screen", "settle",        "set mask",  "copy mask",
                                    "resume",   "gate",   "await signals", "sum ahead", "copy behind"};
    constexpr const char* kPhases[] = {"", " start", " finish"};
    return text(kOps[static_cast<int>(call.op)], kPhases[static_cast<int>(call.phase)],
                call.unfinished != 0 ? text(" beside ", call.unfinished) : "");
  }

  template <class Params>
  static std::string describe(const Pipelined<Params>& call) {
    return text("pass", call.pass.link_part >= 0 ? text(", link ", call.pass.link_part) : "",
                call.pass.local_part >= 0 ? text(", local ", call.pass.local_part) : "");
  }

  template <class Params>
  static std::string describe(const InternodeStep<Params>& call) {
    const Step& step = call.step;
    if (step.kind != Step::Kind::kMoveRows)
      return step.kind == Step::Kind::kPostNotify ? "post notify" : "await notify";
    constexpr const char* kParts[] = {"move", "move on the link", "move locally"};
    return text(kParts[static_cast<int>(step.part)], step.unpacks >= 0 ? text(", unpack ", step.unpacks) : "",
                step.packs >= 0 ? text(", pack ", step.packs) : "",
                step.padded_bytes != 0 ? text(" to ", step.padded_bytes) : "", step.last ? ", last" : "");
  }

  template <class Params>
  static std::string describe(const TripStep<Params>& call) {
    return text("trip", call.trip.has_rows ? " with rows: " : ": ",
                describe(static_cast<const CallBase&>(call)));
  }

  Log& log_;
};

class RecordingTransport : public NetTransport {
 public:
  explicit RecordingTransport(Log& log) : log_(log) {}

  void start(const ChunkBatch& batch, Stream /*stream*/) override {
    log_.push_back(text("start ", batch.parity, ": ", batch.sends[0].bytes, " out, ", batch.receives[0].bytes,
                        " in", batch.overlaps ? ", overlaps" : "", batch.captured ? ", captured" : ""));
    for (const Chunk& chunk : batch.sends) sent_bytes += chunk.bytes;
  }
  void finish(int parity, Stream /*stream*/) override { log_.push_back(text("finish ", parity)); }
  void halt() noexcept override {}
  bool steered_by_device() const noexcept override { return steered; }

  Puts puts() const noexcept override { return {has_puts ? this : nullptr}; }

  bool steered = false;
  bool has_puts = false;
  std::int64_t sent_bytes = 0;

 private:
  Log& log_;
};

class RecordedRank {
 public:
  /// Is rank 0 of two. They share a node unless `apart`.
  RecordedRank(Options options, bool apart)
      : RecordedRank(std::move(options), Topology({0, apart ? 1 : 0})) {}

  RecordedRank(Options options, const Topology& topology) {
    options.device = {DeviceKind::kCuda, 0};
    state.size = topology.ranks();
    state.options = resolve(options, state.size);
    state.topology = topology;
    state.layout = layout_for(state.options, state.topology);
    state.links = Links(state.topology, 0);
    state.chunks = chunks_for(state.options, state.topology, state.layout);
    state.algorithm = make_algorithm(state.topology);
    if (state.spans_nodes()) backend->net = net;
    net->steered = net->has_puts = topology.network() == Transport::kGin;
    const Group alone = Group::threads(1).front();
    state.lifecycle = Lifecycle::create(0, {{}, alone.state().roster});
    state.lifecycle->start(connect_mesh(alone, {Seconds{15}, {}}), backend);
  }

  /// A dispatch without a host wait, of the rows that `call` describes.
  Ticket dispatch(DispatchParams call) {
    call.op = Op::kDispatch;
    const DispatchArgs args{.host_wait = false};
    Dispatched result{.handle = {{.ranks = state.size, .top_k = call.top_k, .tokens = call.tokens}}};
    result.handle.sent = backend_memory(offsets_of(result.handle.shape).sent_words);
    CallScope scope(state, nullptr);
    DispatchOutputs outputs(scope, args, call, result);
    scope.algorithm().fit(scope, call, result.handle.shape, {.num_sms = 2});
    return scope.algorithm().dispatch(scope, call, outputs, {.num_sms = 2});
  }

  /// A combine of `tokens` BF16 rows in the rank layout, after `change` has had its say.
  Ticket combine(int tokens, const std::function<void(CombineParams&, RoutingShape&)>& change = {}) {
    CombineParams call;
    call.op = Op::kCombine;
    call.tokens = tokens;
    call.top_k = state.options.top_k;
    call.hidden = static_cast<int>(state.options.hidden);
    call.format.bytes = 2 * call.hidden;
    Handle handle{{.ranks = state.size, .top_k = call.top_k, .tokens = tokens, .max_tokens = tokens}};
    if (change) change(call, handle.shape);
    handle.sent = backend_memory(offsets_of(handle.shape).sent_words);
    CallScope scope(state, nullptr);
    scope.algorithm().fit(scope, call, handle.shape);
    return scope.algorithm().combine(scope, call, handle, {}, {.num_sms = 2});
  }

  void finish(Ticket ticket) { CallScope(state, nullptr).finish_through(ticket); }

  void barrier() {
    CallScope scope(state, nullptr);
    scope.algorithm().barrier(scope, Op::kBarrier);
  }

  void call(void (Algorithm::*operation)(CallScope&)) {
    CallScope scope(state, nullptr);
    (scope.algorithm().*operation)(scope);
  }

  /// What has been queued since this was last asked.
  Log queued() { return std::exchange(log_, {}); }

 private:
  static Memory backend_memory(std::int64_t words) {
    const auto owner = std::make_shared<std::vector<std::int32_t>>(words);
    return {owner, owner->data()};
  }

  Log log_;

 public:
  const std::shared_ptr<RecordingBackend> backend = std::make_shared<RecordingBackend>(2, log_);
  const std::shared_ptr<RecordingTransport> net = std::make_shared<RecordingTransport>(log_);
  Exchange::State state;
};

inline void as_split(CombineParams& call, RoutingShape& /*shape*/) { call.split = true; }

}  // namespace moeferry::testing
