#pragma once

// Masks across nodes. A carrier that fell silent would take the rows of healthy ranks with it, so in a
// maskable exchange every rank is a node of its own. A screen goes before each trip, and before the finish of
// a split one.
//
// Ranks that go on without each other reach different epochs. So each keeps its *standing* in the arena of
// every peer: kApart once it has left that peer out of a call, and its epoch once it has lifted a mask.
// After lifting one, a rank waits until no peer is apart, and takes the highest epoch.

#include "protocol/common/masks.hpp"
#include "protocol/internode/trip_messages.hpp"

namespace moeferry {

inline constexpr Word kApart = UINT64_MAX;

template <class Block>
MOEFERRY_HD Word standing_of(const Block& b, int rank) {
  return read_recovery(b, &RecoveryWords::epoch, rank);
}

template <class Block>
MOEFERRY_HD void put_standing(const Block& b, int to, Word standing) {
  const std::int64_t place = b.layout().recovery(b.rank()) + offsetof(RecoveryWords, epoch);
  b.grid.puts(b.call.trip.port).put_word(to, place, standing);
}

/// A put to a dead rank can stop the network for all, so none goes to a rank that is known to have gone.
template <class Block>
MOEFERRY_HD bool has_gone(const Block& b, int rank) {
  return load_relaxed(&b.monitor().gone[rank]) != 0;
}

/// A peer that stays apart is masked again. Puts to it could overwrite what it still reads for an old call.
template <class Block>
MOEFERRY_HD Outcome rejoin_across_nodes(const Block& b) {
  LocalState& local = b.local();
  const Word own = b.epoch - 1;
  const auto tell_peers = [&] {
    b.each(b.ranks(), [&](int q) {
      if (q == b.rank() || b.peer(q).masked || has_gone(b, q)) return;
      local.told_apart[q] = 0;
      put_standing(b, q, own);
    });
  };
  tell_peers();
  const Outcome outcome = mask_the_silent(
      b, [&](int q) { return standing_of(b, q) != kApart; }, [](int /*rank*/) { return false; });
  if (outcome != Outcome::kDone) return outcome;
  // A peer that left this rank out of one more call meanwhile has erased the first word.
  tell_peers();
  if (b.is_first_thread()) {
    Word highest = own;
    MOEFERRY_UNROLL(1)
    for (int q = 0; q < b.ranks(); ++q) {
      const Word standing = standing_of(b, q);
      if (!b.peer(q).masked && standing != kApart) highest = max(highest, standing);
    }
    store_relaxed(&local.counters.epochs[0], highest);
    add_relaxed(&local.counters.skipped, highest - own);
    store_relaxed(&local.rejoining, 0);
  }
  b.grid.sync_block();
  set_epoch(b, load_relaxed(&local.counters.epochs[0]));
  return Outcome::kDone;
}

/// Tells a masked rank, once, that this one goes on without it. Its own last standing no longer counts.
template <class Block>
MOEFERRY_HD void part_if_masked(const Block& b, int rank) {
  if (!b.peer(rank).masked || b.local().told_apart[rank]) return;
  b.local().told_apart[rank] = 1;
  store_relaxed(&recovery_of(b, rank, b.rank()).epoch, kApart);
  if (!has_gone(b, rank)) put_standing(b, rank, kApart);
}

template <class Block>
MOEFERRY_HD Outcome screen_before_start(const Block& b) {
  const bool between_calls = b.call.unfinished == 0;
  if (between_calls && load_relaxed(&b.local().rejoining) != 0 && rejoin_across_nodes(b) != Outcome::kDone)
    return Outcome::kBroken;
  b.each(b.ranks(), [&](int q) {
    if (q == b.rank()) return;
    // An unfinished call may still have that rank's rows to come.
    if (between_calls && b.call.trip.before_split_call && has_gone(b, q)) mask(b, q);
    part_if_masked(b, q);
  });
  return Outcome::kDone;
}

/// Tells the ranks that are in step whether this one has been waiting for long, as post_stalled() does in a
/// node.
template <class Block>
MOEFERRY_HD void put_stalled(const Block& b, bool stalled) {
  MOEFERRY_UNROLL(1)
  for (int q = 0; q < b.ranks(); ++q) {
    if (q != b.rank() && !has_gone(b, q) && !b.local().told_apart[q])
      b.grid.puts(b.call.trip.port).put_word(q, ArenaLayout::stalled(b.rank()), stalled ? 1 : 0);
  }
}

template <class Block>
MOEFERRY_HD Outcome screen_before_finish(const Block& b) {
  // One thread tells the peers, and this word of the workspace says whether one has.
  std::uint32_t* told = &b.state().traits;
  const Word began = b.grid.now();
  const auto has_come = [&](int q) {
    if (has_notified(b, q)) return true;
    if (b.grid.now() - began > b.call.view.timeout_ns / 4 && block_or(told, 1) == 0) put_stalled(b, true);
    return false;
  };
  const Outcome outcome =
      mask_the_silent(b, has_come, [&](int q) { return standing_of(b, q) == kApart && !has_notified(b, q); });
  if (outcome != Outcome::kDone) return outcome;
  if (b.is_first_thread() && *told != 0) put_stalled(b, false);
  // The caller may lift the mask next, and the masked rank must then know that it has to wait for this one.
  b.grid.sync_block();
  b.each(b.ranks(), [&](int q) { part_if_masked(b, q); });
  return Outcome::kDone;
}

}  // namespace moeferry
