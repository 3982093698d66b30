#pragma once

// Sending and awaiting the messages of a trip; see trip.hpp.

#include "protocol/common/gate.hpp"
#include "protocol/internode/notify.hpp"
#include "protocol/internode/run.hpp"

namespace moeferry {

/// Whether this block is the one that sends: the last to have written its part of the messages.
template <class Block>
MOEFERRY_HD bool sends_messages(const Block& b) {
  return arrives_last(b, &b.local().blocks_packed);
}

/// Puts the notify message to each carrier. With `has_chunks`, also puts a dispatch's chunk to each carrier,
/// or a combine's to each source.
template <class Block>
MOEFERRY_HD void put_messages(const Block& b, bool has_chunks) {
  constexpr bool kToSources = Combines<typename Block::Params>;
  const Step& step = b.call.step;
  const int set = TripLayout::set_of(b.epoch);
  const auto is_due = [&](int q, bool chunk) {
    const Location where = b.location(q);
    if (where.node == step.node || b.peer(q).masked || (chunk && !has_chunks)) return false;
    return chunk && kToSources ? where.carrier == b.rank() : where.box_there >= 0;
  };
  const auto puts_to = [&](int q) { return b.local().puts[set][q] + is_due(q, true) + is_due(q, false); };
  // A put takes microseconds to post, so each has a thread.
  b.each(2 * b.ranks(), [&](int i) {
    const int q = i / 2;
    const bool chunk = i % 2 == 0;
    if (!is_due(q, chunk)) return;
    const Location where = b.location(q);
    const std::int64_t from =
        chunk ? outbox(b, 0, kToSources ? where.box : where.node) : notify_out(b, where.node);
    const std::int64_t to =
        chunk ? inbox(b, 0, kToSources ? step.node : where.box_there) : notify_in(b, where.box_there);
    ChunkHead& head = head_at(b, from);
    const std::uint32_t bytes = head.bytes;
    head.stamp = stamp_of(b.epoch, puts_to(q));
    count_network_bytes(b, bytes);
    b.grid.puts(b.call.trip.port).put(q, set, from, to, bytes);
  });
  b.grid.sync_block();
  b.each(b.ranks(), [&](int q) { b.local().puts[set][q] = puts_to(q); });
}

/// Whether all that `peer` has put in this call is here, given the place of one of its messages.
template <class Block>
MOEFERRY_HD bool has_arrived(const Block& b, int peer, std::int64_t message) {
  const Word arrivals = b.grid.puts(b.call.trip.port).arrivals(peer, TripLayout::set_of(b.epoch));
  return load_relaxed(&head_at(b, message).stamp) == stamp_of(b.epoch, arrivals);
}

template <class Block>
MOEFERRY_HD bool has_notified(const Block& b, int source) {
  return has_arrived(b, source, notify_in(b, b.location(source).box));
}

/// Waits for the messages that this block is to forward.
template <class Block>
MOEFERRY_HD bool await_messages(const Block& b) {
  return poll_until(b, b.ranks(), [&](int q) { return !forwards(b, q) || has_notified(b, q) ? -1 : q; });
}

/// Sets one of this rank's words to the call's epoch, for neighbours that wait in the start of the next; see
/// await_neighbours() in trip_combine.hpp.
template <class Block>
MOEFERRY_HD void tell_neighbours(const Block& b, Word RecoveryWords::* word) {
  if (!b.is_leader()) return;
  b.template each_neighbour<kThirdQuarter>(
      [&](int q) { store_relaxed(&(recovery_of(b, b.rank(), q).*word), b.epoch); });
  b.grid.wake();
}

/// Waits for the messages, and then runs `await_notify()` for the verdict.
template <class Block, class AwaitNotify>
MOEFERRY_HD Outcome await_verdict(const Block& b, AwaitNotify&& await_notify) {
  if (b.is_leader() && b.is_first_thread()) {
    Word& waited = b.local().waited_in_start[b.epoch & 1];
    start_timing_wait(b, waited);
    waited = 0;
  }
  if (b.call.unfinished == 0) tell_neighbours(b, &RecoveryWords::progress);
  if (!await_messages(b)) return Outcome::kBroken;
  const Outcome outcome = await_notify();
  if (outcome == Outcome::kFailed) tell_neighbours(b, &RecoveryWords::stopped);
  return outcome;
}

/// Fails a call whose rows would go in rounds while a rank is masked, since the transport would wait for that
/// rank.
template <class Block>
MOEFERRY_HD void refuse_rounds_beside_masks(const Block& b) {
  if (b.call.trip.has_rows || !b.call.view.maskable) return;
  b.grid.sync_block();
  if (b.is_first_thread() && b.most(&Peer::masked) != 0) b.state().header[kFieldFault] = kFaultMaskedRounds;
  b.grid.sync_block();
}

}  // namespace moeferry
