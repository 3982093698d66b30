#pragma once

#include "exchange/call_scope.hpp"

namespace moeferry {

/// Whether this exchange's calls begin with a trip; see protocol/internode/trip.hpp.
inline bool makes_trips(const CallScope& scope) { return scope.backend().net->puts().port != nullptr; }

/// Whether a call's last kernel tells the neighbours that it has left its epoch. Otherwise a neighbour's
/// second split call waits for this rank's next call.
inline bool retires_as_it_ends(const CallScope& scope) {
  return makes_trips(scope) && scope.state().options.split_tokens > 0;
}

/// The highest limit on tokens with which a trip has room for the rows of `call`, which has been fitted.
int most_trip_tokens(const CallScope& scope, const DispatchParams& call);
int most_trip_tokens(const CallScope& scope, const CombineParams& call);

/// True if the host does not wait and the call's limit on tokens fits a trip. It is the limit that counts,
/// not the batch, so that all ranks get the same answer.
template <class Params>
bool is_one_trip(const CallScope& scope, const Params& call) {
  return makes_trips(scope) && !call.host_waits && call.max_tokens <= most_trip_tokens(scope, call);
}

/// What the steps of all of an exchange's calls have in common.
Step first_step(const CallScope& scope);

/// Where ranks can be masked, queues the screen that goes before the trip `next`.
void screen_trip(CallScope& scope, const CallBase& next, bool split);

template <class Params>
TripStep<Params> trip_of(const CallScope& scope, const Params& call, const Step& step, bool has_rows) {
  const Exchange::State& state = scope.state();
  return {{call, step},
          {.has_rows = has_rows,
           .boxes = {state.layout, state.chunks},
           .port = scope.backend().net->puts().port}};
}

/// Queues the calls that are one trip.
class Trips {
 public:
  /// Of a split call this queues only the start, and returns a ticket.
  template <class Params>
  Ticket queue(CallScope& scope, Params& call, const Handle& handle, int num_sms, KeptMemory keep_alive);
  /// Queues the rest of a split call, which has just left CallHistory::unfinished.
  static void finish(CallScope& scope, Unfinished& call);
  static bool is_trip(const Unfinished& call);

 private:
  int next_kept_ = 0;  ///< See ArenaLayout::kept().
};

}  // namespace moeferry
