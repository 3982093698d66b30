#include "exchange/trips.hpp"

#include <algorithm>
#include <utility>

#include "exchange/sizing.hpp"
#include "exchange/split_calls.hpp"
#include "protocol/common/kept_arguments.hpp"

namespace moeferry {
namespace {

int tokens_in_a_trip(const CallScope& scope, const RowParams& call, int rows_per_token) {
  const Exchange::State& state = scope.state();
  const std::int64_t room =
      TripLayout(state.layout, state.chunks).chunk_bytes() - static_cast<std::int64_t>(sizeof(ChunkHead));
  return std::min(call.round_tokens, tokens_in(room, std::int64_t{call.staged_stride} * rows_per_token));
}

}  // namespace

int most_trip_tokens(const CallScope& scope, const DispatchParams& call) {
  return tokens_in_a_trip(scope, call, 1);
}

int most_trip_tokens(const CallScope& scope, const CombineParams& call) {
  const int tokens = tokens_in_a_trip(scope, call, call.chunk_width);
  if (!call.split) return tokens;
  // This allows for the most arguments that any rank could keep.
  return std::min(tokens, tokens_in(scope.state().layout.sizes.kept, kept_bytes_per_token(call, 2, true)));
}

Step first_step(const CallScope& scope) {
  const Exchange::State& state = scope.state();
  return {
      .node = state.topology.node_of(state.rank), .nodes = state.topology.nodes(), .chunks = state.chunks};
}

void screen_trip(CallScope& scope, const CallBase& next, bool split) {
  if (!scope.state().options.maskable) return;
  ControlParams call(Op::kScreen);
  call.phase = next.phase;
  call.unfinished = next.unfinished;
  TripStep<ControlParams> screen = trip_of(scope, call, first_step(scope), false);
  screen.trip.before_split_call = split;
  scope.launch({screen}, 1);
}

template <class Params>
Ticket Trips::queue(CallScope& scope, Params& call, const Handle& handle, int num_sms,
                    KeptMemory keep_alive) {
  Exchange::State& state = scope.state();
  const std::deque<Unfinished>& unfinished = state.history.unfinished;
  // A call of several rounds is never under way beside another.
  if (!call.split || !std::ranges::all_of(unfinished, is_trip)) scope.finish_all();
  if (call.split) make_room_for_split_call(scope, call);
  call.retires = !call.split && retires_as_it_ends(scope);

  Step step = first_step(scope);
  step.kind = Step::Kind::kMoveRows;
  step.packs = step.unpacks = 0;
  step.last = !call.split;
  step.routing = node_routing_of(handle);
  if constexpr (Combines<Params>) {
    if (call.split && (call.biases() > 0 || call.weights.data)) {
      call.kept = scope.arena() + state.layout.kept(std::exchange(next_kept_, next_kept_ ^ 1));
      call.kept_tokens = {0, call.tokens};
    }
  }
  screen_trip(scope, call, call.split);
  scope.launch({trip_of(scope, call, step, true)}, num_sms);

  Ticket ticket = 0;
  if (call.split) {
    if constexpr (Combines<Params>) read_kept_arguments(call);
    call.phase = Phase::kFinish;
    step.last = call.retires = true;
    ++step.index;
    ticket = scope.defer({trip_of(scope, call, step, true)}, num_sms, std::move(keep_alive));
    // Until its finish this rank waits for nobody, so the watchdog must not time it.
    state.lifecycle->set_parked(true);
  }
  scope.raise_errors_if_known();
  return ticket;
}

template Ticket Trips::queue(CallScope&, DispatchParams&, const Handle&, int, KeptMemory);
template Ticket Trips::queue(CallScope&, CombineParams&, const Handle&, int, KeptMemory);

void Trips::finish(CallScope& scope, Unfinished& call) {
  Exchange::State& state = scope.state();
  CallBase& params = call.last_kernel.base();
  params.unfinished = static_cast<int>(state.history.unfinished.size());
  state.lifecycle->set_parked(false);
  screen_trip(scope, params, true);
  scope.launch(call.last_kernel, call.num_sms);
  state.lifecycle->set_parked(params.unfinished > 0);
}

bool Trips::is_trip(const Unfinished& call) {
  return std::visit([]<class Params>(const Params& /*params*/) { return Params::kTrip; },
                    call.last_kernel.params);
}

}  // namespace moeferry
