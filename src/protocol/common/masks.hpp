#pragma once

// Masked ranks are left out of calls. The caller sets masks, and a *screen* masks the ranks that fall silent.

#include "protocol/common/agreement.hpp"
#include "protocol/common/gate.hpp"

namespace moeferry {

template <class Block>
MOEFERRY_HD void set_mask(const Block& b) {
  const ControlParams& call = b.call;
  b.each(b.ranks(), [&](int q) {
    if (q != b.rank() && (call.mask_rank < 0 || call.mask_rank == q)) b.local().masked[q] = call.mask_value;
  });
  if (call.mask_value == 0) offer_to_rejoin(b);
}

/// Whether the finish of a split call would find all that it needs from `rank`.
template <class Block>
MOEFERRY_HD bool has_delivered(const Block& b, int rank) {
  for (int field = 0; field < kFields; ++field) {
    if (!HeaderWord::is_from(header_word(b, rank, field), b.epoch)) return false;
  }
  // A rank that made another kind of call posts no flags, and the finish will fail on its header.
  if (HeaderWord::value(header_word(b, rank, kFieldSplit)) == 0) return true;
  const int blocks = min<unsigned>(HeaderWord::value(header_word(b, rank, kFieldBlocks)), kMaxBlocks);
  for (int block = 0; block < blocks; ++block) {
    if (!has_reached(b, rank, block, 1)) return false;
  }
  return true;
}

/// Whether `rank` has retired this epoch without sending its header here, which means that it has masked this
/// rank. Its mailbox serves later calls by now.
template <class Block>
MOEFERRY_HD bool has_left_without_me(const Block& b, int rank) {
  return load_acquire(b.words(b.rank(), ArenaLayout::retired(rank))) >= b.epoch &&
         !HeaderWord::is_from(header_word(b, rank, kFieldOp), b.epoch);
}

template <class Block>
MOEFERRY_HD void mask(const Block& b, int rank) {
  b.peer(rank).masked = b.local().masked[rank] = 1;
}

/// Waits until `has_come(q)` for every rank that is not masked, and masks those that miss the deadline. A
/// rank for which `has_moved_on(q)` is masked at once.
template <class Block, class HasCome, class HasMovedOn>
MOEFERRY_HD Outcome mask_the_silent(const Block& b, HasCome&& has_come, HasMovedOn&& has_moved_on) {
  const Word began = b.grid.now();
  const auto missing = [&](int q) {
    if (q == b.rank() || b.peer(q).masked) return -1;
    if (has_moved_on(q)) {
      mask(b, q);
      return -1;
    }
    const bool arrived = has_come(q);
    time_arrival(b, q, arrived);
    // A rank that has just given up on its culprit no longer says that it waits, and needs time to get here.
    if (!arrived && b.grid.now() - began > b.call.view.timeout_ns / 2)
      b.peer(q).was_stalled |= static_cast<int>(load_relaxed(b.words(b.rank(), ArenaLayout::stalled(q))));
    return arrived ? -1 : q;
  };
  // A rank that is itself waiting gets one more timeout, in which to mask its own culprit and catch up.
  bool gave_up = false;
  for (bool extended = false; !poll_until(b, b.ranks(), missing); gave_up = true) {
    if (b.state().breakdown == kHalted) return Outcome::kBroken;
    bool extends = false;
    b.each(b.ranks(), [&](int q) {
      const Peer& peer = b.peer(q);
      const int blame = peer.blame == kMissing && peer.was_stalled ? kMissingButStalled : peer.blame;
      extends |= blame == kMissingButStalled;
      if (blame > kMissingButStalled || (blame == kMissingButStalled && extended)) mask(b, q);
      b.peer(q).blame = kBlameless;
    });
    extended |= b.grid.block_any(extends);
    if (b.is_first_thread()) b.state().breakdown = kIntact;
    b.grid.sync_block();
  }
  // A wait that gives up leaves this rank marked as waiting, which would earn it an extension in a later
  // stall.
  if (gave_up && b.is_first_thread()) post_stalled(b, false);
  return Outcome::kDone;
}

/// Runs before each phase of a split call on one node, waits for what that phase would wait for, and masks
/// the ranks that miss the deadline. If the phase's own blocks decided that, they could disagree about a rank
/// that arrives just then.
template <class Block>
MOEFERRY_HD Outcome screen(const Block& b) {
  const ControlParams& call = b.call;
  if (call.starts()) post_retired(b, b.epoch - 1 - call.unfinished);
  // A peer also skips an epoch after a failed call. If that call is still unfinished here, this rank cannot
  // tell the skip from a mask yet.
  const bool can_tell = !call.starts() || call.unfinished == 0;
  return mask_the_silent(
      b, [&](int q) { return call.starts() ? has_retired(b, q, 2) : has_delivered(b, q); },
      [&](int q) { return can_tell && has_left_without_me(b, q); });
}

}  // namespace moeferry
