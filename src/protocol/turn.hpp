#pragma once

// Taking a turn in the order of calls, and keeping in step with the peers within it.

#include "protocol/wait.hpp"

namespace moeferry {

/// Learns the call's number and clears the workspace. False if an earlier call broke down.
template <class Team>
MOEFERRY_HD bool open_turn(Block<Team>& b) {
  const Call& call = b.call;
  const Word started = load_relaxed(&b.local().counters.calls[b.team.block()]);
  const Word broken = load_relaxed(&b.local().broken);
  b.each(b.ranks(),
         [&](int q) { b.peer(q) = Peer{.masked = call.fabric.maskable ? b.local().masked[q] : 0}; });
  b.each(kFields, [&](int field) {
    b.state().header[field] = field == kFieldBlocks ? b.team.blocks() : call.header[field];
  });
  if (b.is_first_thread()) {
    BlockState& state = b.state();
    state.breakdown = state.bad_slot = state.most_tokens = state.most_pairs = state.overflowing = 0;
  }
  b.number = call.starts ? started + 1 : started - call.overlap;
  return !b.team.any(broken != 0);
}

/// Calls up to `number` have ended here, so peers may reuse what those read.
template <class Team>
MOEFERRY_HD void post_retired(const Block<Team>& b, Word number) {
  b.each(b.ranks(), [&](int q) { store_relaxed(b.words(q, ArenaLayout::retired(b.rank())), number); });
  b.team.notify();
}

template <class Team>
MOEFERRY_HD bool has_retired(const Block<Team>& b, int rank, Word number, int less) {
  return b.peer(rank).masked || load_relaxed(b.words(b.rank(), ArenaLayout::retired(rank))) + less >= number;
}

/// Counts the call, and waits until the peers have left the last call that used the same half of their
/// arenas. They have, unless this rank ran ahead through split or rejected calls.
template <class Team>
MOEFERRY_HD bool claim_turn(const Block<Team>& b) {
  Word* calls = b.local().counters.calls;
  if (b.is_first_thread()) store_relaxed(&calls[b.team.block()], b.number);
  if (b.is_scribe()) {
    post_retired(b, b.number - 1 - b.call.overlap);
    b.each(kMaxBlocks - b.team.blocks(),
           [&](int i) { store_relaxed(&calls[b.team.blocks() + i], b.number); });
  }
  return poll_until(b, b.ranks(),
                    [&](int q) { return q == b.rank() || has_retired(b, q, b.number, 2) ? -1 : q; });
}

template <class Team>
MOEFERRY_HD void retire(const Block<Team>& b) {
  b.team.sync();
  const bool last = b.is_first_thread() &&
                    add_acquire_release(&b.local().blocks_done, 1) + 1 == static_cast<Word>(b.team.blocks());
  if (!b.team.any(last)) return;
  if (b.is_first_thread()) store_relaxed(&b.local().blocks_done, 0);
  b.each(b.ranks(), [&](int q) { store_release(b.words(q, ArenaLayout::retired(b.rank())), b.number); });
  b.team.notify();
}

/// Releases everything that this block has written.
template <class Team>
MOEFERRY_HD void post_flag(const Block<Team>& b) {
  b.team.sync();
  b.each(b.ranks(), [&](int q) {
    store_release(b.words(q, b.layout().flag(b.rank(), b.team.block())), Flag::make(b.number, b.step));
  });
  b.team.notify();
}

template <class Team>
MOEFERRY_HD bool has_reached(const Block<Team>& b, int rank, int block, int step) {
  return Flag::reached(load_acquire(b.words(b.rank(), b.layout().flag(rank, block))), b.number, step);
}

/// Acquires what every block of every rank released in this step, and moves on to the next.
template <class Team>
MOEFERRY_HD bool await_flags(Block<Team>& b) {
  const int step = b.step++;
  const int ranks = b.ranks();
  return poll_until(b, ranks * b.most(&Peer::blocks), [&](int i) {
    const auto block = static_cast<int>(static_cast<unsigned>(i) / static_cast<unsigned>(ranks));
    const int q = i - block * ranks;
    return block >= b.peer(q).blocks || has_reached(b, q, block, step) ? -1 : q;
  });
}

template <class Team>
MOEFERRY_HD bool sync_ranks(Block<Team>& b) {
  post_flag(b);
  return await_flags(b);
}

/// A barrier among this rank's blocks, before the first step.
template <class Team>
MOEFERRY_HD bool sync_blocks(const Block<Team>& b) {
  b.team.sync();
  if (b.is_first_thread()) {
    store_release(b.words(b.rank(), b.layout().flag(b.rank(), b.team.block())), Flag::make(b.number, 0));
    b.team.notify();
  }
  return poll_until(b, b.team.blocks(),
                    [&](int block) { return has_reached(b, b.rank(), block, 0) ? -1 : b.rank(); });
}

}  // namespace moeferry
