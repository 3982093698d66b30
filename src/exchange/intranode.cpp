// The algorithm for ranks that all map one another's arenas. A call is one kernel, from protocol/intranode.
// With a host wait it is two, and the first also sends, so the host allocates while the rows move. A split
// call is two as well, and holds no SM in between. A large call is a series, which pipeline.cpp queues.

#include <algorithm>
#include <utility>

#include "exchange/algorithm.hpp"
#include "exchange/checks.hpp"
#include "exchange/dispatch_outputs.hpp"
#include "exchange/pipeline.hpp"
#include "exchange/pool.hpp"
#include "exchange/signals.hpp"
#include "exchange/sizing.hpp"
#include "exchange/split_calls.hpp"
#include "protocol/common/kept_arguments.hpp"
#include "protocol/intranode/paths.hpp"

namespace moeferry {
namespace {

/// How many tokens of `size` bytes go through `room` bytes of the stage in one round.
int stage_tokens(const CallScope& scope, std::int64_t room, std::int64_t size) {
  const int fit = tokens_in(room, size);
  if (!scope.on_cpu()) return fit;
  // Rounds are cheap on the CPU, and a small one never leaves the cache.
  constexpr std::int64_t kCachedBytes = 1 << 20;
  return std::min(fit, std::max(tokens_in(kCachedBytes, size), 32));
}

/// All ranks must get the same, whether they pipeline or not.
void size_stage_rounds(const CallScope& scope, CombineParams& call) {
  // A pipeline overlaps all rounds but its first and last, and each round costs it a launch and two barriers.
  // So a round takes about this much of a rank's result.
  constexpr std::int64_t kRoundBytes = 16 << 20;
  const Exchange::State& state = scope.state();
  const std::int64_t stage = state.layout.sizes.stage;
  call.stage_path = combine_stage_path(call, state.size, tokens_in(stage, call.staged_stride));
  const std::int64_t token_bytes = std::int64_t{call.staged_stride} *
                                   (call.stage_path == Path::kSenderStage ? state.size : call.staged_width);
  const int most = std::max(tokens_in(kRoundBytes, call.format.bytes), 256);
  call.round_tokens = stage_tokens(scope, stage, token_bytes);
  call.pipeline_whole_tokens = std::min(call.round_tokens, most);
  require(call.split || call.round_tokens > 0, "the rows of one token need ", token_bytes,
          " bytes, but the arena's stage has ", stage, "; raise hidden or arena_bytes");
  call.pipeline_round_tokens = std::min(stage_tokens(scope, stage / 2, token_bytes), most);
  call.odd_round_offset = call.pipeline_round_tokens * token_bytes;
}

/// Where a combine's `x` lies in the pool, if peers are to read it there. Otherwise 0.
std::uint32_t place_to_lend(const CallScope& scope, const CombineParams& call, const RoutingShape& shape) {
  // A smaller call copies its rows in less time than it would wait for the peers to finish reading them.
  constexpr std::int64_t kLeastBytes = 512 << 10;
  const bool pays = scope.on_cpu() || std::int64_t{known_tokens(shape)} * call.format.bytes >= kLeastBytes;
  if (!pays || sums_most_rows(call, scope.state().size) || call.fp8_wire || call.rows == 0 ||
      (call.rows > 1 && call.x.stride != call.format.bytes))
    return 0;
  return scope.backend().pool->place_of(call.x.data, std::int64_t{call.rows} * call.format.bytes);
}

/// Whether one round is sure to move all rows and records of a dispatch.
bool takes_one_round(const DispatchParams& call, const RoutingShape& shape) {
  return shape.max_tokens > 0 && (call.zero_copy || shape.max_tokens <= call.round_tokens) &&
         (call.reads_handle() || shape.max_tokens <= call.round_records);
}

class Intranode final : public Algorithm {
 public:
  void fit(const CallScope& scope, DispatchParams& call, const RoutingShape& shape,
           Workers workers) const override {
    const Exchange::State& state = scope.state();
    const ArenaSizes& sizes = state.layout.sizes;
    const std::int64_t stride = staged_stride(call.format.bytes, call.format.scale_bytes);
    call.staged_stride = static_cast<int>(stride);
    call.mailbox_tokens = tokens_in(sizes.mailbox / state.size, stride);
    // A masked sender that wakes goes on writing, and must hit only its own part, whatever the shape of this
    // call.
    call.mailbox_part = state.options.maskable ? sizes.mailbox / state.size : call.mailbox_tokens * stride;
    call.round_tokens = stage_tokens(scope, sizes.stage, stride);
    call.round_records = tokens_in(sizes.record_share, static_cast<std::int64_t>(sizeof(Slot)) * call.top_k);
    call.one_round =
        call.max_tokens > 0 && call.max_tokens <= std::min(call.round_tokens, call.round_records);
    call.path = dispatch_path(call);
    call.uses_pool = call.uses_pool && Pipeline::pushes(scope, workers, call) &&
                     (call.host_waits || takes_one_round(call, shape));

    if (call.split) {
      const int room =
          call.reads_handle() ? call.mailbox_tokens : std::min(call.mailbox_tokens, call.round_records);
      require(call.tokens <= room, "x has ", call.tokens, " tokens, but a split call has room for ", room,
              " of this size; raise split_tokens");
    } else if (!call.zero_copy) {
      require(call.round_tokens > 0, "a row of x needs ", stride, " bytes, but the arena's stage has ",
              sizes.stage, "; raise hidden or arena_bytes");
    }
  }

  void fit(const CallScope& scope, CombineParams& call, const RoutingShape& shape) const override {
    const Exchange::State& state = scope.state();
    const ArenaSizes& sizes = state.layout.sizes;
    // In the rank layout the two reductions are the same here, so ranks need not agree on one.
    call.at_home = call.by_slot();
    call.staged_stride = static_cast<int>(staged_stride(call.wire_bytes(), 0));
    call.staged_width = call.by_slot() ? call.top_k : std::min(call.top_k, state.size);
    const std::int64_t token_bytes = std::int64_t{call.staged_stride} * call.staged_width;
    call.mailbox_part = state.options.maskable ? sizes.mailbox / state.size : 0;
    call.mailbox_tokens = tokens_in(state.options.maskable ? call.mailbox_part : sizes.mailbox, token_bytes);
    size_stage_rounds(scope, call);
    if (!call.split) {
      call.lent = place_to_lend(scope, call, shape);
      return;
    }

    require(call.tokens <= call.mailbox_tokens, "the handle routes ", call.tokens,
            " tokens, but a split call has room for ", call.mailbox_tokens,
            " of this size; raise split_tokens");
    const std::int64_t kept =
        call.tokens * kept_bytes_per_token(call, call.biases(), call.weights.data != nullptr);
    if (kept == 0) return;
    require(kept <= sizes.kept, "bias and topk_weights have ", kept, " bytes, but a split call has room for ",
            sizes.kept, "; raise split_tokens or hidden");
    call.kept = scope.arena() + state.layout.kept(next_kept_);
    call.kept_tokens = {0, call.tokens};
  }

  Ticket dispatch(CallScope& scope, DispatchParams& call, DispatchOutputs& outputs,
                  Workers workers) override {
    if (call.split) return start_split(scope, call, workers.num_sms, outputs.memory());
    begin(scope, call);
    const Pipeline pipeline(scope, workers, retires<DispatchParams>(scope));
    const RoutingShape& shape = outputs.handle().shape;
    const bool pipelined = call.uses_pool || pipeline.suits(call);
    if (!call.host_waits && !(pipelined && takes_one_round(call, shape))) {
      deliver_rows(scope, call, shape, workers.num_sms, pipeline);
      return 0;
    }

    call.phase = Phase::kStart;
    const Ticket counted =
        pipelined ? pipeline.start(call, shape) : scope.launch_counting({call}, workers.num_sms);
    if (call.host_waits) {
      scope.await_counts(counted);
      allocate_and_push(scope, call, outputs, pipeline);
    } else if (call.uses_pool) {
      pipeline.push(call, shape);
    }
    call.phase = Phase::kFinish;
    if (call.offer.rows != 0 || (pipeline.suits(call) && takes_one_round(call, shape))) {
      pipeline.receive(call, shape);
    } else {
      deliver_rows(scope, call, shape, workers.num_sms, pipeline);
    }
    return 0;
  }

  Ticket combine(CallScope& scope, CombineParams& call, const Handle& handle, const RowSignals& signals,
                 Workers workers) override {
    // Any other call sums or encodes a token's rows before they leave, or waits for its peers.
    const bool follows = call.split && call.by_slot() && !call.fp8_wire;
    if (!follows) await_all_signals(scope, call, signals);
    if (call.split) {
      return start_split(scope, call, workers.num_sms, {handle.sent, handle.received},
                         follows ? signals : RowSignals{});
    }
    begin(scope, call, call.zero_copy);
    if (call.lent != 0) note_pooled_call(scope);
    const Pipeline pipeline(scope, workers, retires<CombineParams>(scope));
    if (pipeline.suits(call, handle.shape)) {
      pipeline.combine(call, handle.shape);
    } else {
      pipeline.sum_ahead(call, handle.shape);
      run_to_end(scope, call, workers.num_sms);
    }
    return 0;
  }

  void finish(CallScope& scope, Unfinished& call) override {
    CallBase& params = call.last_kernel.base();
    params.phase = Phase::kFinish;
    params.retires = true;
    params.unfinished = static_cast<int>(scope.state().history.unfinished.size());
    screen_before(scope, params);
    scope.launch(call.last_kernel, call.num_sms);
  }

  void barrier(CallScope& scope, Op op) override {
    ControlParams call(op);
    begin(scope, call);
    run_to_end(scope, call, 1);
  }

  void reject(CallScope& scope) override {
    ControlParams call(Op::kReject);
    call.retires = true;
    rejoin_before(scope, call);
    scope.launch({call}, 1);
  }

  void await_readers(CallScope& scope) override {
    // A graph is replayed without the eager calls that came before its capture, and eager calls do not see
    // the replays of a graph. So a call of the one kind proves nothing about the readers for a call of the
    // other.
    if (!lent_rows_ && (scope.capturing() ? last_call_captured_ : !graph_lends_rows_)) return;
    ControlParams call(Op::kSettle);
    call.unfinished = static_cast<int>(scope.state().history.unfinished.size());
    scope.launch({call}, 1);
    scope.raise_errors_if_known();
    lent_rows_ = false;
  }

  bool recover(CallScope& /*scope*/) override { return true; }

 private:
  /// Comes after the host's wait for the counts.
  static void allocate_and_push(CallScope& scope, DispatchParams& call, DispatchOutputs& outputs,
                                const Pipeline& pipeline) {
    const RoutingShape& shape = outputs.handle().shape;
    const int most_tokens = scope.backend().monitor().most_tokens;
    const bool one_round = most_tokens <= std::min(call.round_tokens, call.round_records);
    if (call.uses_pool && !one_round) {
      // Every rank has seen the same counts, so none waits for an offer.
      call.uses_pool = false;
      pipeline.stage(call, shape);
    }
    const DispatchParams without_outputs = call;
    bool owes_push = call.uses_pool;
    try {
      // If one round moves everything, the peers need no more of this rank than its rows. Those leave as soon
      // as there is an offer to make, and the host allocates the rest meanwhile.
      outputs.bind_counted(!one_round, [&] {
        if (std::exchange(owes_push, false)) pipeline.push(call, shape);
      });
    } catch (...) {
      if (owes_push) pipeline.push(without_outputs, shape);
      throw;
    }
  }

  /// Comes before a call that is not split.
  void begin(CallScope& scope, const CallBase& call, bool lends_rows = false) {
    scope.finish_all();
    rejoin_before(scope, call);
    lent_rows_ = lends_rows;
    last_call_captured_ = scope.capturing();
    graph_lends_rows_ |= lent_rows_ && last_call_captured_;
  }

  /// The second of a peer's two split calls waits for this rank to retire the epoch, and so does its
  /// combine_buffer(). Unless a call retires as it ends, they wait for this rank's next call. On the CPU
  /// retiring costs next to nothing.
  template <class Params>
  static bool retires(const CallScope& scope) {
    return scope.state().options.split_tokens > 0 || (scope.on_cpu() && Combines<Params>);
  }

  template <class Params>
  static void run_to_end(CallScope& scope, Params& call, int num_sms) {
    call.retires = retires<Params>(scope);
    scope.launch({call}, num_sms);
    scope.raise_errors_if_known();
  }

  static void deliver_rows(CallScope& scope, DispatchParams& call, const RoutingShape& shape, int num_sms,
                           const Pipeline& pipeline) {
    call.copies_behind = pipeline.copies_behind(call);
    run_to_end(scope, call, num_sms);
    if (call.copies_behind) pipeline.copy_behind(call, shape);
  }

  template <class Params>
  Ticket start_split(CallScope& scope, Params& call, int num_sms, KeptMemory keep_alive,
                     [[maybe_unused]] const RowSignals& signals = {}) {
    make_room_for_split_call(scope, call);
    rejoin_before(scope, call);
    screen_before(scope, call);
    if constexpr (Combines<Params>) {
      signals.counters ? scope.launch({SignalledParams{call, signals}}, signals.num_sms)
                       : scope.launch({call}, num_sms);
      if (call.kept) next_kept_ ^= 1;
      read_kept_arguments(call);
    } else {
      scope.launch({call}, num_sms);
    }
    const Ticket ticket = scope.defer({call}, num_sms, std::move(keep_alive));
    scope.raise_errors_if_known();
    return ticket;
  }

  static void screen_before(CallScope& scope, const CallBase& next) {
    if (!scope.state().options.maskable) return;
    ControlParams screen(Op::kScreen);
    screen.phase = next.phase;
    screen.unfinished = next.unfinished;
    scope.launch({screen}, 1);
  }

  static void rejoin_before(CallScope& scope, const CallBase& next) {
    bool& rejoining = scope.state().history.rejoining;
    if (!rejoining) return;
    // A capture runs nothing, so the next eager call still needs the gate.
    rejoining = scope.capturing();
    scope.launch({gate_before(next)}, 1);
  }

  int next_kept_ = 0;  ///< See ArenaLayout::kept().

  // Peers read the input of a zero-copy combine in place, until their headers arrive for a later call.
  bool lent_rows_ = false;           ///< The last call that was not split is such a combine.
  bool last_call_captured_ = false;  ///< That call went into a graph.
  bool graph_lends_rows_ = false;    ///< Some graph holds such a combine.
};

}  // namespace

std::unique_ptr<Algorithm> make_intranode() { return std::make_unique<Intranode>(); }

}  // namespace moeferry
