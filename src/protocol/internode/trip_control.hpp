#pragma once

// The trip of a barrier or a rejection, and the screens; see trip.hpp. Each runs as one block.

#include "protocol/internode/trip_masks.hpp"

namespace moeferry {

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, TripStep<ControlParams>>& b) {
  if (b.call.op == Op::kScreen) return b.call.starts() ? screen_before_start(b) : screen_before_finish(b);
  return run_step(b, [&] {
    post_header(b);
    write_notify_messages(b);
    b.grid.sync_block();
    put_messages(b, false);
    return await_verdict(b, [&] { return await_notify(b, [&] { return await_headers(b); }); });
  });
}

}  // namespace moeferry
