#pragma once

// Where the workers can put bytes into the arenas of other nodes, every call begins with a *trip*: one kernel
// that sends its notify messages without asking, and waits for those of the peers. If the call is of one
// round and fits the trip's boxes, its chunks leave with those messages and that kernel is the whole call.
// Otherwise the steps of step.hpp follow. A split call cuts the kernel in two, after the sending.
//
// Nobody is asked, so a put could overwrite what a peer has yet to read. Calls therefore take five sets of
// boxes in turn. A rank has at most two calls unfinished, and skips one epoch after a failure. So when it
// starts call 10, which has the boxes of call 5:
//
//   it has finished call 8, or 7 if it skipped 8, and so has had every peer's header for 7 or later;
//   a peer that had started 7 had at most 6 and 7 unfinished, and so had finished 5.
//
// Puts arrive in any order. So each link has a signal for each set, which counts its puts, and the head of a
// message is stamped with the epoch and with the count that the signal reaches once all of that call's have
// come. The receiver keeps no count of its own, so calls that fail or leave a rank out put nothing out of
// step.

#include "protocol/internode/step.hpp"

namespace moeferry {

struct Trip {
  bool has_rows = false;
  bool before_split_call = false;  ///< For Op::kScreen.
  TripLayout boxes;
  const void* port = nullptr;  ///< Puts::port.
};

/// The argument of a trip's kernel.
template <class Params>
struct TripStep : InternodeStep<Params> {
  static constexpr bool kTrip = true;

  Trip trip;
};

}  // namespace moeferry
