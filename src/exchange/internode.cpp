// The algorithm for ranks on several nodes. It queues the steps of protocol/internode/step.hpp, and between
// them the transport's batches. Over GIN a trip without rows takes the place of the first two steps, and a
// call that is one trip goes to trips.cpp instead.

#include <algorithm>
#include <utility>
#include <vector>

#include "exchange/algorithm.hpp"
#include "exchange/checks.hpp"
#include "exchange/dispatch_outputs.hpp"
#include "exchange/padding_notice.hpp"
#include "exchange/signals.hpp"
#include "exchange/sizing.hpp"
#include "exchange/trips.hpp"
#include "protocol/common/kept_arguments.hpp"
#include "protocol/internode/chunks.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// The most rows that a token takes in a chunk.
int rows_per_token(const DispatchParams& /*call*/) { return 1; }
int rows_per_token(const CombineParams& call) { return call.chunk_width; }

/// The CPU runs each kernel as it is launched, so waiting for one costs nothing.
bool can_always_wait(const CallScope& scope) { return scope.on_cpu() && !scope.capturing(); }

/// The rounds that one step works on, or -1.
struct Rounds {
  int unpacks = -1;
  int packs = -1;
};

enum class Role { kSource, kCarrier };
enum class Direction { kSend, kReceive };

/// Queues the steps of one call.
template <class Params>
class StepQueue {
 public:
  /// The caller may still bind outputs in `call` between notify() and move_rows().
  StepQueue(CallScope& scope, Params& call, Workers workers, Word generation)
      : scope_(scope),
        state_(scope.state()),
        net_(*scope.backend().net),
        call_(call),
        workers_(workers),
        step_(first_step(scope)) {
    step_.strands_chunks = !scope.on_cpu() && !net_.steered_by_device();
    step_.generation = generation;
    step_.host_waits = call.host_waits || can_always_wait(scope);
  }

  /// The ranks exchange and compare their headers. If the host waits for that, a failure is thrown here.
  void notify(const Handle& handle) {
    scope_.finish_all();
    step_.routing = node_routing_of(handle);
    const Work verdict = makes_trips(scope_) ? trip_without_rows() : send_notify_messages();
    if (step_.host_waits) {
      scope_.await_counts(scope_.launch_counting(verdict, workers_.num_sms));
    } else {
      launch(verdict);
    }
  }

  /// Whether a GPU's chunks have the size of the limit, however few rows they hold.
  bool pads() const { return step_.strands_chunks && !step_.host_waits; }

  /// While a round is on the network, the workers unpack the one before it and pack the one after. A split
  /// call leaves its last round on the network, and gets a ticket.
  Ticket move_rows(const Handle& handle, KeptMemory keep_alive) {
    step_.routing = node_routing_of(handle);
    most_tokens_ = step_.host_waits ? scope_.backend().monitor().most_tokens : call_.max_tokens;
    const int rounds = rounds_ = rounds_for(most_tokens_, call_.round_tokens);
    for (int round = 0; round < std::min(rounds, 2); ++round) {
      move({.packs = round});
      start_transfers(round);
    }
    for (int round = 0; round < rounds; ++round) {
      step_.last = round + 1 == rounds;
      if (step_.last && call_.split) {
        keep_arguments_of(round);
        const Ticket ticket =
            scope_.defer(work_of(next_move({.unpacks = round})), workers_.num_sms, std::move(keep_alive));
        // Until its finish this rank waits for nobody, so the watchdog must not time it.
        state_.lifecycle->set_parked(true);
        return ticket;
      }
      net_.finish(round & 1, scope_.stream());
      const int next = round + 2 < rounds ? round + 2 : -1;
      move({.unpacks = round, .packs = next});
      if (next >= 0) start_transfers(next);
    }
    return 0;
  }

 private:
  Work work_of(const Step& step) const {
    InternodeStep<Params> params{call_, step};
    params.phase = step.kind == Step::Kind::kPostNotify ? Phase::kStart : Phase::kFinish;
    if constexpr (Dispatches<Params>) params.copies_behind = step.part != Step::Part::kAll && copies_behind();
    params.retires = step.last && retires_as_it_ends(scope_);
    return {params};
  }

  Step next_step(Step::Kind kind) {
    step_.kind = kind;
    const Step step = step_;
    ++step_.index;
    return step;
  }

  Step next_move(Rounds rounds) {
    step_.unpacks = rounds.unpacks;
    const int packs = step_.packs = rounds.packs;
    const bool padded = packs >= 0 && !is_counted(packs) && !net_.steered_by_device();
    step_.padded_bytes = padded ? chunk_bytes(most_rows(packs)) : 0;
    return next_step(Step::Kind::kMoveRows);
  }

  void launch(const Work& work) const { launch(work, workers_.num_sms); }

  void launch(const Work& work, int sms) const {
    scope_.launch(work, sms);
    scope_.raise_errors_if_known();
  }

  /// Queues a step of rows, as two kernels if that pays. Ranks need not agree on that.
  void move(Rounds rounds) {
    const int sms = local_sms();
    const Step step = next_move(rounds);
    if (sms == 0) return launch(work_of(step));
    const auto launch_part = [&](Step::Part part, bool ends_step) {
      Step one = step;
      one.part = part;
      one.last = step.last && ends_step;
      launch(work_of(one), part == Step::Part::kLocal ? sms : workers_.num_sms);
    };
    if constexpr (Combines<Params>) {
      // Chunks may be checked after they were unpacked, since a step that packs is never the last, and the
      // last poisons the output.
      const bool local_first = call_.stage_path == Path::kSenderStage && rounds.packs >= 0;
      launch_part(local_first ? Step::Part::kLocal : Step::Part::kLink, false);
      launch_part(local_first ? Step::Part::kLink : Step::Part::kLocal, true);
    } else {
      // A dispatch's packing is all local, and of its unpacking only the copies to further experts are.
      const bool has_local_work = rounds.packs >= 0 || copies_behind();
      if (rounds.unpacks >= 0) launch_part(Step::Part::kLink, !has_local_work);
      if (has_local_work) launch_part(Step::Part::kLocal, true);
    }
  }

  /// Whether a dispatch's local kernels make the copies to further experts.
  bool copies_behind() const {
    return call_.by_expert() && !call_.weighs && has_some_rows_on_a_rank(call_.top_k, state_.size);
  }

  /// The SMs for the work on this rank's own memory, or 0 if that is to stay on those that face the link.
  int local_sms() const {
    // A further kernel costs about as much time as an SM takes to move this many bytes of a round.
    constexpr std::int64_t kLeastBytes = 192 << 10;
    // The transport's kernels take some SMs meanwhile.
    const int spare = workers_.local_sms.value_or(scope_.backend().own_sms() * 7 / 8 - workers_.num_sms);
    const std::int64_t bytes = std::int64_t{std::min(call_.tokens, call_.round_tokens)} * call_.format.bytes;
    const bool demanded = state_.favours_large_calls && workers_.local_sms > 0;
    const bool pays = 2 * spare >= workers_.num_sms && bytes >= kLeastBytes * workers_.num_sms;
    return demanded || pays ? std::min(spare, kMaxBlocks - workers_.num_sms) + workers_.num_sms : 0;
  }

  // Each of the next two returns the kernel that gives the verdict.

  Work trip_without_rows() {
    screen_trip(scope_, call_, false);
    step_.last = !MovesRows<Params>;
    TripStep<Params> trip = trip_of(scope_, call_, next_step(Step::Kind::kAwaitNotify), false);
    trip.retires = step_.last && retires_as_it_ends(scope_);
    return {trip};
  }

  Work send_notify_messages() {
    launch(work_of(next_step(Step::Kind::kPostNotify)));
    exchange_notify_messages();
    step_.last = !MovesRows<Params>;
    return work_of(next_step(Step::Kind::kAwaitNotify));
  }

  /// Copies the biases and weights that a split combine's finish needs into the stage, which is free from the
  /// last round's packing until this rank's next call. The copy runs while that round is on the network.
  void keep_arguments_of([[maybe_unused]] int round) {
    if constexpr (Combines<Params>) {
      if (call_.biases() == 0 && !call_.weights.data) return;
      call_.kept = scope_.arena() + state_.layout.stage();
      call_.kept_tokens = tokens_of_round(call_, round, call_.tokens);
      // Other ranks may have no such arguments, and all must number their steps alike. So this takes no
      // index.
      Step copy = step_;
      copy.last = false;
      copy.unpacks = copy.packs = -1;
      scope_.launch(work_of(copy), workers_.num_sms);
      read_kept_arguments(call_);
    }
  }

  void exchange_notify_messages() const {
    const ChunkLayout& chunks = step_.chunks;
    std::vector<Chunk> sends;
    std::vector<Chunk> receives;
    sends.reserve(state_.links.carriers.size());
    receives.reserve(state_.links.sources.size());
    for (const NodeLink& link : state_.links.carriers) {
      sends.push_back(
          {link.peer, chunks.notify_out(link.box), chunks.notify_in(link.peer_box), chunks.notify_bytes});
    }
    for (const NodeLink& link : state_.links.sources) {
      receives.push_back(
          {link.peer, chunks.notify_in(link.box), chunks.notify_out(link.peer_box), chunks.notify_bytes});
    }
    net_.start({.sends = sends, .receives = receives, .captured = scope_.capturing()}, scope_.stream());
    net_.finish(0, scope_.stream());
  }

  /// A dispatch sends from sources to their carriers, and a combine the other way.
  void start_transfers(int round) const {
    const Role sender = Dispatches<Params> ? Role::kSource : Role::kCarrier;
    const Role receiver = Dispatches<Params> ? Role::kCarrier : Role::kSource;
    const std::vector<Chunk> sends = chunks_of(round, sender, Direction::kSend);
    const std::vector<Chunk> receives = chunks_of(round, receiver, Direction::kReceive);
    net_.start({.sends = sends,
                .receives = receives,
                .parity = round & 1,
                .overlaps = rounds_ > 1 || call_.split,
                .captured = scope_.capturing(),
                .counted = is_counted(round)},
               scope_.stream());
  }

  std::vector<Chunk> chunks_of(int round, Role role, Direction direction) const {
    const bool as_source = role == Role::kSource;
    const bool sending = direction == Direction::kSend;
    const ChunkLayout& layout = step_.chunks;
    std::vector<Chunk> chunks;
    for (const NodeLink& link : as_source ? state_.links.carriers : state_.links.sources) {
      std::int64_t rows = most_rows(round);
      if (is_counted(round)) {
        const RoundRows& told = scope_.backend().round_rows()[link.box];
        rows = std::clamp<std::int64_t>(as_source ? told.as_source[round] : told.as_carrier[round], 0, rows);
      }
      chunks.push_back({link.peer, sending ? layout.outbox(round, link.box) : layout.inbox(round, link.box),
                        sending ? layout.inbox(round, link.peer_box) : layout.outbox(round, link.peer_box),
                        chunk_bytes(rows)});
    }
    return chunks;
  }

  /// Whether the host knows the rows of this round's chunks. Otherwise it must size them for the most.
  bool is_counted(int round) const { return step_.host_waits && round < kCountedRounds; }

  std::int64_t most_rows(int round) const {
    return std::int64_t{tokens_of_round(call_, round, most_tokens_).size()} * rows_per_token(call_);
  }

  std::int64_t chunk_bytes(std::int64_t rows) const {
    return static_cast<std::int64_t>(sizeof(ChunkHead)) + rows * call_.staged_stride;
  }

  CallScope& scope_;
  Exchange::State& state_;
  NetTransport& net_;
  Params& call_;
  Workers workers_;
  Step step_;
  int rounds_ = 0;
  int most_tokens_ = 0;  ///< No rank has more.
};

class Internode final : public Algorithm {
 public:
  void fit(const CallScope& scope, DispatchParams& call, const RoutingShape& shape,
           Workers /*workers*/) const override {
    call.uses_pool = false;
    const int label = call.reads_handle() ? 0 : label_bytes(call.top_k);
    fit_chunks(scope, call, shape,
               round_up(call.format.bytes, 16) + round_up(call.format.scale_bytes, 16) + label);
    require_trip_if_maskable(scope, call);
  }

  void fit(const CallScope& scope, CombineParams& call, const RoutingShape& shape) const override {
    const Exchange::State& state = scope.state();
    // Where the holders apply all weights, a split call need not keep the owner's for its finish.
    if (!call.at_home) call.weights = {};
    const int holders = std::min(call.top_k, largest_node(state.topology));
    // In the rank layout a token has one home row for each rank; see ReachPlanner.
    const int home_rows = has_expert_rows(shape.layout) || call.has_many_slots() ? call.top_k : holders;
    call.chunk_width = call.at_home ? home_rows : 1;
    call.staged_width = call.by_slot() ? call.top_k : holders;
    call.term_stride = static_cast<int>(staged_stride(call.format.bytes, 0));
    fit_chunks(scope, call, shape, round_up(call.wire_bytes(), 16));
    limit_round(call, state.layout.sizes.stage / state.chunks.boxes,
                std::int64_t{call.term_stride} * call.staged_width);
    // All ranks must have the same rounds, so this allows for the most arguments that any of them could keep.
    if (call.split) limit_round(call, state.layout.sizes.stage, kept_bytes_per_token(call, 2, true));
    if (carriers_should_pull(state, call)) call.stage_path = Path::kSenderStage;
    require_trip_if_maskable(scope, call);
  }

  Ticket dispatch(CallScope& scope, DispatchParams& call, DispatchOutputs& outputs,
                  Workers workers) override {
    if (is_one_trip(scope, call))
      return trips_.queue(scope, call, outputs.handle(), workers.num_sms, outputs.memory());
    StepQueue steps(scope, call, workers, generation_);
    steps.notify(outputs.handle());
    if (steps.pads()) padding_notice_.consider(scope.state(), call, 1);
    if (outputs.sized_by_counts()) outputs.bind_counted(true);
    return steps.move_rows(outputs.handle(), outputs.memory());
  }

  Ticket combine(CallScope& scope, CombineParams& call, const Handle& handle, const RowSignals& signals,
                 Workers workers) override {
    await_all_signals(scope, call, signals);
    if (is_one_trip(scope, call))
      return trips_.queue(scope, call, handle, workers.num_sms, {handle.sent, handle.received});
    StepQueue steps(scope, call, workers, generation_);
    steps.notify(handle);
    if (steps.pads()) padding_notice_.consider(scope.state(), call, call.chunk_width);
    return steps.move_rows(handle, {handle.sent, handle.received});
  }

  void finish(CallScope& scope, Unfinished& call) override {
    if (Trips::is_trip(call)) return Trips::finish(scope, call);
    const auto* combine = std::get_if<InternodeStep<CombineParams>>(&call.last_kernel.params);
    const Step& step =
        combine ? combine->step : std::get<InternodeStep<DispatchParams>>(call.last_kernel.params).step;
    scope.state().lifecycle->set_parked(false);
    scope.backend().net->finish(step.unpacks & 1, scope.stream());
    scope.launch(call.last_kernel, call.num_sms);
  }

  void barrier(CallScope& scope, Op op) override { notify_only(scope, op); }

  /// This rank still forwards the other nodes' headers, without which its neighbours would reach no verdict.
  void reject(CallScope& scope) override {
    // The caller has a better error than the one that the verdict brings.
    error_of([&] { notify_only(scope, Op::kReject); });
  }

  /// No peer reads a combine's rows in place.
  void await_readers(CallScope& /*scope*/) override {}

  bool recover(CallScope& scope) override {
    Exchange::State& state = scope.state();
    Backend& backend = scope.backend();
    const Monitor& monitor = backend.monitor();
    const std::optional<Error> error = error_of([&] {
      // The watcher restarts the transport, if chunks were stranded.
      wait_on_host(state, backend, [&] {
        return load_acquire(&monitor.left) == load_acquire(&monitor.entered) &&
               static_cast<Word>(backend.net->restarts()) >= load_acquire(&monitor.stranded);
      });
      // The rest of a graph's replay must stay void, so it has to end before the calls resume.
      backend.drain();
      // An abandoned call's puts are the only ones that no peer waits for, and their boxes will be reused.
      backend.net->flush_puts();
      backend.net->resume();
      generation_ = load_acquire(&monitor.stranded);
    });
    // Every later call would be void, with no error left to throw. So the exchange fails.
    if (error) state.lifecycle->fail_later(Error(error->status(), error->what(), {state.rank}));
    return !error;
  }

 private:
  /// Decides whether the host waits, which gives exact chunks and a verdict before any is queued. Then sizes
  /// the rounds for rows of `stride` bytes.
  template <class Params>
  static void fit_chunks(const CallScope& scope, Params& call, const RoutingShape& shape,
                         std::int64_t stride) {
    const Exchange::State& state = scope.state();
    if (call.reads_handle()) {
      // A caller who let the dispatch wait lets the later calls on its routing wait too. Over GIN
      // that would gain nothing.
      call.host_waits = shape.host_waited != 0 && !call.split && !scope.backend().net->steered_by_device() &&
                        !scope.capturing();
      call.max_tokens = static_cast<int>(shape.max_tokens);
    }
    call.staged_stride = static_cast<int>(stride);
    const std::int64_t round = call.split ? kSplitRoundBytes : round_bytes(state.options.device.kind);
    call.round_tokens = std::max(tokens_in(round, stride), 1);
    const std::int64_t room = std::min<std::int64_t>(state.chunks.chunk_bytes, INT32_MAX);
    limit_round(call, room - static_cast<std::int64_t>(sizeof(ChunkHead)), stride * rows_per_token(call));
  }

  /// All ranks decide alike. A split call needs its stage for the arguments that it keeps.
  static bool carriers_should_pull(const Exchange::State& state, const CombineParams& call) {
    const std::int64_t bytes = std::int64_t{state.size} * call.round_tokens * call.term_stride;
    return call.sums_on_rank() && !call.split && has_some_rows_on_a_rank(call.top_k, state.size) &&
           bytes <= state.layout.sizes.stage;
  }

  /// Only a trip can go on without a rank that falls silent.
  template <class Params>
  static void require_trip_if_maskable(const CallScope& scope, const Params& call) {
    if (!call.split || !scope.state().options.maskable) return;
    require(is_one_trip(scope, call), "max_tokens is ", call.max_tokens,
            ", but where ranks can be masked a split call across nodes has room for ",
            most_trip_tokens(scope, call), " of this size; raise split_tokens",
            rows_per_token(call) > 1 ? " or at_home_top_k, or sum on each rank" : "");
  }

  static void limit_round(RowParams& call, std::int64_t room, std::int64_t token_bytes) {
    require(room >= token_bytes, "the rows of one token need ", token_bytes,
            " bytes on their way between nodes, but the arena has ", room,
            " for them; raise hidden, top_k or arena_bytes");
    call.round_tokens = std::min(call.round_tokens, tokens_in(room, token_bytes));
  }

  void notify_only(CallScope& scope, Op op) const {
    ControlParams call(op);
    call.host_waits = op == Op::kReject;
    StepQueue(scope, call, {.num_sms = 1}, generation_).notify({});
  }

  Word generation_ = 0;  ///< See Step::generation.
  PaddingNotice padding_notice_;
  Trips trips_;
};

}  // namespace

std::unique_ptr<Algorithm> make_internode() { return std::make_unique<Internode>(); }

}  // namespace moeferry
