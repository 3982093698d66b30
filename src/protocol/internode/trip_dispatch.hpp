#pragma once

// The trip of a dispatch; see trip.hpp. It has the numbered parts of dispatch.hpp, but packs (3) before it
// hears from any peer (2).

#include "protocol/internode/dispatch.hpp"
#include "protocol/internode/trip_messages.hpp"

namespace moeferry {

/// False if a wait among this rank's blocks gave up.
template <class Block>
MOEFERRY_HD bool start_dispatch_trip(const Block& b) {
  // 1. Plan.
  if (!plan_for_all_nodes(b)) return false;
  refuse_rounds_beside_masks(b);
  write_notify_messages(b);

  // 3. Pack, by the reach that other blocks have planned.
  const bool packs = b.call.trip.has_rows && b.state().header[kFieldFault] == kNoFault;
  if (packs && !b.call.reads_handle()) {
    mark_unreceived(b, 0);
    if (!sync_blocks(b, kReadyToPack)) return false;
  }
  if (packs) pack_rows(b);

  // Send it all. This node's ranks read their chunk in place, once the header has released it.
  if (sends_messages(b)) {
    post_header_of(b, b.rank(), [&](int field) { return b.state().header[field]; });
    put_messages(b, packs);
  }
  return true;
}

template <class Block>
MOEFERRY_HD Outcome finish_dispatch_trip(const Block& b) {
  // The caller could have changed the handle since the start of a split call.
  if (!b.call.starts() && b.call.reads_handle() && !check_internode_handle(b)) return Outcome::kBroken;

  // 2. Wait for the messages, forward them, and lay out the rows.
  const Outcome outcome = await_verdict(b, [&] { return await_notify_and_lay_out(b); });
  // A trip without rows ends here, and StepQueue::move_rows() has the rest of the call.
  if (outcome != Outcome::kDone || !b.call.trip.has_rows) return outcome;

  // 4. Unpack. A dispatch that plans has acquired the chunks already.
  if (b.call.reads_handle()) acquire_messages(b);
  b.each(b.ranks(), [&](int q) {
    b.chunk_rows(q) = {0, 0};
    if (!b.peer(q).masked) open_chunk(b, q);
  });
  fill_gaps(b);
  return pull_rows(b) ? Outcome::kDone : Outcome::kBroken;
}

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, TripStep<DispatchParams>>& b) {
  return run_step(b, [&] {
    if (b.call.starts() && !start_dispatch_trip(b)) return Outcome::kBroken;
    return b.call.finishes() ? finish_dispatch_trip(b) : Outcome::kDone;
  });
}

}  // namespace moeferry
