#pragma once

// The only place where a worker waits for anything outside its block.

#include "protocol/common/block.hpp"

namespace moeferry {

/// One thread tells every rank of the node whether this rank has itself been waiting for long.
template <class Block>
MOEFERRY_HD void post_stalled(const Block& b, bool stalled) {
  // Across nodes only a step waits for peers, and knows which ranks it maps.
  const bool tells = Block::kSpansNodes || b.call.view.one_node;
  MOEFERRY_UNROLL(1)
  for (int q = 0; q < (tells ? b.ranks() : 0); ++q) {
    if (b.maps(q)) store_relaxed(b.words(q, ArenaLayout::stalled(b.rank())), stalled ? 1 : 0);
  }
}

/// What one thread does between the polls of a wait. Once a millisecond it looks at the deadline and at the
/// words that the host writes, and the poll after that decides whether to give up, and whom to blame.
template <class Block>
class SpinWait {
 public:
  MOEFERRY_HD explicit SpinWait(const Block& block) : block_(block) {}

  /// Pauses, and says whether to poll again.
  MOEFERRY_HD bool again(std::uint32_t doorbell) {
    if (leaving_) return false;
    judging_ = false;
    if (!block_.grid.pause(++polls_, doorbell)) [[likely]] {
      return true;
    }
    const Word now = block_.grid.now();
    if (began_ == 0) began_ = looked_ = now;
    if (now - looked_ >= kLookEveryNs) look_around(now);
    return true;
  }

  /// Notes that a poll has found that `rank` is still missing.
  MOEFERRY_HD void miss(int rank) {
    if (!judging_) [[likely]] {
      return;
    }
    if (load_acquire(&block_.monitor().gone[rank]) != 0) {
      // A rank may post between this poll and its leaving, so it is blamed only if a later poll misses it
      // too.
      if (saw_gone_) give_up(kLost, rank, kGone);
      will_see_gone_ = true;
    } else if (expired_) {
      const bool stalled = load_relaxed(block_.words(block_.rank(), ArenaLayout::stalled(rank))) != 0;
      give_up(kTimedOut, rank, stalled || rank == block_.rank() ? kMissingButStalled : kMissing);
    }
  }

  MOEFERRY_HD void succeed() {
    if (stalled_) [[unlikely]] {
      tell_stalled(false);
    }
  }

 private:
  static constexpr Word kLookEveryNs = 1'000'000;

  MOEFERRY_HD void look_around(Word now) {
    looked_ = now;
    judging_ = true;
    saw_gone_ = will_see_gone_;
    will_see_gone_ = false;
    if (load_relaxed(&block_.monitor().halt) != 0 || load_relaxed(&block_.local().broken) != 0) {
      block_max(&block_.state().breakdown, kHalted);
    }
    // If another thread has given up, this one polls once more, to add the ranks that it misses.
    const int breakdown = block_load(&block_.state().breakdown);
    leaving_ = breakdown != kIntact;
    expired_ = breakdown == kTimedOut || now - began_ >= block_.call.view.timeout_ns;
    // Ranks that wait for this one would blame it. So it tells them that it is waiting too.
    if (now - began_ >= block_.call.view.timeout_ns / 4) tell_stalled(true);
  }

  MOEFERRY_HD void tell_stalled(bool stalled) {
    stalled_ = stalled;
    post_stalled(block_, stalled);
  }

  MOEFERRY_HD void give_up(Breakdown breakdown, int rank, Blame blame) {
    block_max(&block_.peer(rank).blame, blame);
    block_max(&block_.state().breakdown, breakdown);
    leaving_ = true;
  }

  const Block& block_;
  Word began_ = 0;
  Word looked_ = 0;
  unsigned polls_ = 0;
  bool judging_ = false;  ///< The next poll may give up.
  bool leaving_ = false;  ///< The next poll is the last.
  bool expired_ = false;
  bool stalled_ = false;
  bool saw_gone_ = false;
  bool will_see_gone_ = false;
};

/// Polls `missing(i)` for i in [0, count) until none names a rank (it returns -1 when satisfied). It may be
/// asked again about an item that it was satisfied with. False if the block gave up.
template <class Block, class Missing>
MOEFERRY_HD bool poll_until(const Block& b, int count, Missing&& missing) {
  SpinWait<Block> wait(b);
  bool complete = false;
  std::uint32_t doorbell = 0;
  do {
    doorbell = b.grid.doorbell();
    complete = true;
    b.each(count, [&](int i) {
      const int rank = missing(i);
      if (rank < 0) return;
      complete = false;
      wait.miss(rank);
    });
  } while (!complete && wait.again(doorbell));
  if (complete) wait.succeed();
  return !b.grid.block_any(!complete);
}

/// Tells the host why a wait gave up, unless another block has. No later call will signal anything.
template <class Block>
MOEFERRY_HD void report_breakdown(const Block& b) {
  // Only the low half counts blocks. The host sets the high half while the exchange sleeps.
  if (!b.is_first_thread() || static_cast<std::uint32_t>(add_acquire_release(&b.local().broken, 1)) != 0)
    return;
  for (int q = 0; q < b.ranks(); ++q) b.monitor().blame[q] = b.peer(q).blame;
  store_relaxed(&b.monitor().timeout_ns, b.call.view.timeout_ns);
  store_release(&b.monitor().breakdown, static_cast<Word>(max<int>(b.state().breakdown, kHalted)));
}

}  // namespace moeferry
