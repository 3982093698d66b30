#pragma once

// The trip of a combine; see trip.hpp. It has the numbered parts of combine.hpp, but packs before it hears
// from any other node. It cannot do without its own node, whose terms it must add.

#include "protocol/internode/combine.hpp"
#include "protocol/internode/trip_messages.hpp"

namespace moeferry {

/// Waits for the headers of this node's ranks, which also show that those have read the last call's terms.
/// kFailed says that the call is sure to fail, or to be abandoned.
///
/// The call before may be unfinished here, while a neighbour finishes it first. That neighbour needs the
/// messages that this rank carries, so they are forwarded meanwhile. If that call fails, its header never
/// comes.
template <class Block>
MOEFERRY_HD Outcome await_neighbours(const Block& b) {
  const Word began = b.grid.now();
  int* disagreed = &b.state().disagreed;
  for (bool owes_messages = b.call.unfinished > 0;; owes_messages = false) {
    const auto says_of_last_call = [&](int q, Word RecoveryWords::* word) {
      return b.call.unfinished > 0 && read_recovery(b, word, q) == b.epoch - 1;
    };
    const auto is_asked = [&](int q) {
      return owes_messages && says_of_last_call(q, &RecoveryWords::progress);
    };
    bool asked = false;
    const bool arrived = poll_until(b, b.ranks() * kHeaderWords, [&](int i) {
      const int q = i / kHeaderWords;
      const int field = i % kHeaderWords;
      if (field >= kFields || !b.maps(q)) return -1;
      const Word word = header_word(b, q, field);
      if (HeaderWord::is_from(word, b.epoch)) {
        if (!accept_field(b, b.peer(q), field, HeaderWord::value(word))) block_max(disagreed, 1);
      } else if (says_of_last_call(q, &RecoveryWords::stopped)) {
        block_max(disagreed, 1);
      } else if (is_asked(q)) {
        asked = true;
      } else {
        return q;
      }
      return -1;
    });
    if (!arrived) return Outcome::kBroken;
    if (!b.grid.block_any(asked)) break;
    Block last_call = b;
    --last_call.epoch;
    if (!await_messages(last_call)) return Outcome::kBroken;
    forward_notify_messages(last_call);
  }
  if (b.is_leader() && b.is_first_thread()) b.local().waited_in_start[b.epoch & 1] = b.grid.now() - began;
  return *disagreed != 0 ? Outcome::kFailed : Outcome::kDone;
}

/// False if a wait gave up.
template <class Block>
MOEFERRY_HD bool start_combine_trip(Block& b) {
  // 1. Check the handle, and post the header.
  if (!check_internode_handle(b)) return false;
  refuse_rounds_beside_masks(b);
  post_header(b);
  write_notify_messages(b);

  // 3. Pack, if this node's ranks agree. Their verdict is the same, so all come to the barrier or none.
  const Outcome node = b.call.trip.has_rows ? await_neighbours(b) : Outcome::kFailed;
  if (node == Outcome::kBroken) return false;
  if (node == Outcome::kDone) {
    if (b.call.kept) keep_arguments(b);
    land_terms(b);
    if (!sync_node(b)) return false;
    pack_terms(b);
  }

  // Send it all. The sums of this node stay here, and their stamp releases them.
  if (sends_messages(b)) {
    b.template each<kFourthQuarter>(1, [&](int /*only*/) {
      store_release(&head_at(b, own_sums(b, 0)).stamp, stamp_of(b.epoch, 0));
      b.grid.wake();
    });
    put_messages(b, node == Outcome::kDone);
  }
  return true;
}

/// Waits for the chunk of each node.
template <class Block>
MOEFERRY_HD bool await_sums(const Block& b) {
  return poll_until(b, b.ranks(), [&](int q) {
    if (q == b.rank())
      return load_acquire(&head_at(b, own_sums(b, 0)).stamp) == stamp_of(b.epoch, 0) ? -1 : q;
    const Location where = b.location(q);
    if (where.box_there < 0 || b.peer(q).masked) return -1;
    const std::int64_t chunk = inbox(b, 0, where.node);
    if (!has_arrived(b, q, chunk)) return q;
    // A rank that had masked this one at the dispatch has no rows for it.
    if (b.call.view.maskable && head_at(b, chunk).rows != rows_before(b.call, where.node, b.call.tokens))
      b.peer(q).base = -1;
    return -1;
  });
}

template <class Block>
MOEFERRY_HD Outcome finish_combine_trip(const Block& b) {
  // The caller could have changed the handle since the start of a split call.
  if (!b.call.starts() && !check_internode_handle(b)) return Outcome::kBroken;

  // 2. Wait for the messages, and forward them.
  const Outcome outcome = await_verdict(b, [&] { return await_notify_and_headers(b); });
  if (outcome != Outcome::kDone || !b.call.trip.has_rows) return outcome;

  // 4. Add up this rank's tokens.
  if (!await_sums(b)) return Outcome::kBroken;
  unpack_terms(b);
  return Outcome::kDone;
}

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, TripStep<CombineParams>>& b) {
  return run_step(b, [&] {
    if (b.call.starts() && !start_combine_trip(b)) return Outcome::kBroken;
    return b.call.finishes() ? finish_combine_trip(b) : Outcome::kDone;
  });
}

}  // namespace moeferry
