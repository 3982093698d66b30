#pragma once

// Each collective call has an *epoch*: its number in the order of calls, the same on every rank. The count is
// kept on the device, so a replayed graph gets new epochs. This opens and retires one.

#include "protocol/common/handle_head.hpp"
#include "protocol/common/wait.hpp"

namespace moeferry {

template <class Block>
MOEFERRY_HD void fill_workspace(const Block& b) {
  constexpr bool kMovesRows = MovesRows<typename Block::Params>;
  bool reads_handle = false;
  if constexpr (kMovesRows) reads_handle = b.call.reads_handle();

  b.template each<kSecondQuarter>(b.ranks(), [&](int q) {
    Peer peer{.masked = b.call.view.maskable ? b.local().masked[q] : 0};
    if constexpr (kMovesRows) {
      peer.base = b.rank() * b.call.padded_rows;
      if (reads_handle) read_peer_from_handle(b.call, q, peer);
    }
    b.peer(q) = peer;
    if constexpr (Block::kSpansNodes) b.location(q) = b.call.step.locations[q];
  });
  b.template each<kThirdQuarter>(kFields, [&](int field) {
    // read_handle_head() writes these.
    if (reads_handle && (field == kFieldRouting || field == kFieldFault || field == kFieldTraits)) return;
    b.state().header[field] = field == kFieldBlocks ? b.flagging_blocks() : b.header[field];
    if (Block::kSpansNodes && field == kFieldWaited)
      b.state().header[field] = static_cast<std::uint32_t>(load_relaxed(&b.local().notify_wait));
  });
  b.template each<kFourthQuarter>(1, [&](int /*only*/) {
    BlockState& state = b.state();
    state.breakdown = state.bad_slot = state.most_tokens = state.most_pairs = state.disagreed =
        state.overflowing = 0;
    state.traits = 0;
    if constexpr (Dispatches<typename Block::Params>) {
      if (b.call.may_push_early) state.view_ended_at = load_relaxed(&b.local().view_ended_at);
    }
    if constexpr (kMovesRows) {
      if (reads_handle) read_handle_head(b);
    }
  });
}

/// Tells the peers that this rank has left all calls up to `epoch`, so they may reuse what those calls read.
template <class Block>
MOEFERRY_HD void post_retired(const Block& b, Word epoch) {
  b.template each_neighbour<kSecondQuarter>(
      [&](int q) { store_relaxed(b.words(q, ArenaLayout::retired(b.rank())), epoch); });
  b.grid.wake();
}

/// Whether `rank` may still be in the call that is `age` epochs older than this one. This needs no workspace.
template <class Block>
MOEFERRY_HD bool lingers(const Block& b, int rank, int age) {
  if constexpr (Block::kSpansNodes) {
    if (b.call.step.locations[rank].node != b.call.step.node) return false;
  }
  return load_relaxed(b.words(b.rank(), ArenaLayout::retired(rank))) + age < b.epoch;
}

template <class Block>
MOEFERRY_HD bool has_retired(const Block& b, int rank, int age) {
  return b.peer(rank).masked || !lingers(b, rank, age);
}

/// Finds the kernel's epoch, and counts it if the call starts here.
///
/// Headers, counts, records and mailboxes exist twice, for even and odd epochs. A rank that ran ahead through
/// split or rejected calls could overwrite what a peer still reads, so a start waits until every peer has
/// retired the epoch before last.
template <class Block>
MOEFERRY_HD Outcome open_epoch(Block& b) {
  const CallBase& call = b.call;
  Word* epochs = b.local().counters.epochs;
  const Word latest = load_relaxed(&epochs[b.grid.block()]);
  const Word broken = load_relaxed(&b.local().broken);
  const Word failed = load_relaxed(&b.local().failed_epoch);
  b.epoch = call.starts() ? latest + 1 : latest - call.unfinished;
  // A faster block may have failed this very call already, which does not make it void.
  const bool is_void = failed != 0 && call.is_collective() && (failed < b.epoch || !call.starts());
  bool held_up = is_void;
  b.each(call.opens_epoch() ? b.ranks() : 0, [&](int q) { held_up |= lingers(b, q, 2); });
  fill_workspace(b);
  held_up = b.grid.block_any(held_up || broken != 0);
  if (held_up) [[unlikely]] {
    if (b.grid.block_any(broken != 0)) return Outcome::kBroken;
    if (b.grid.block_any(is_void)) return Outcome::kVoid;
  }
  if (!call.opens_epoch()) return Outcome::kDone;

  b.template each<kFourthQuarter>(1, [&](int /*only*/) { store_relaxed(&epochs[b.grid.block()], b.epoch); });
  if (b.is_leader()) {
    post_retired(b, b.epoch - 1 - call.unfinished);
    // The next call may have more blocks than this one.
    b.template each<kThirdQuarter>(kMaxBlocks - b.grid.blocks(),
                                   [&](int i) { store_relaxed(&epochs[b.grid.blocks() + i], b.epoch); });
  }
  if (!held_up) [[likely]] {
    return Outcome::kDone;
  }
  const bool free =
      poll_until(b, b.ranks(), [&](int q) { return q == b.rank() || has_retired(b, q, 2) ? -1 : q; });
  return free ? Outcome::kDone : Outcome::kBroken;
}

/// True in the last of the kernel's blocks to get here, which has then acquired all that the others wrote.
template <class Block>
MOEFERRY_HD bool arrives_last(const Block& b, Word* counter) {
  b.grid.sync_block();
  const bool last =
      b.is_first_thread() && add_acquire_release(counter, 1) + 1 == static_cast<Word>(b.all_blocks());
  if (last) store_relaxed(counter, 0);
  return b.grid.block_any(last);
}

/// Tells the peers that this rank has left the epoch, once all its blocks have.
template <class Block>
MOEFERRY_HD void retire(const Block& b) {
  if (!arrives_last(b, &b.local().blocks_done)) return;
  b.each_neighbour([&](int q) { store_release(b.words(q, ArenaLayout::retired(b.rank())), b.epoch); });
  b.grid.wake();
}

}  // namespace moeferry
