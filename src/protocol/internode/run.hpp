#pragma once

// What every step does before and after its own work.

#include "protocol/common/agreement.hpp"
#include "protocol/internode/step.hpp"

namespace moeferry {

/// No step has more barriers among the node's ranks.
inline constexpr int kBarriersPerStep = 4;

/// The barriers that one step may have among its own blocks, in their order.
enum BlockBarrier : Word { kReachCounted, kReachPlanned, kReadyToPack, kLabelsRead, kBlockBarriers };

/// It does not use the flags, which only rise, since the finish of one trip may follow the start of the next.
template <class Block>
MOEFERRY_HD bool sync_blocks(const Block& b, BlockBarrier barrier) {
  b.grid.sync_block();
  if (b.grid.blocks() == 1) return true;
  Word* reached = b.local().block_barriers;
  const Word first = (b.epoch << 32) + static_cast<Word>(b.call.step.index) * kBlockBarriers;
  if (b.is_first_thread()) {
    store_release(&reached[b.grid.block()], first + barrier);
    b.grid.wake();
  }
  return poll_until(b, b.grid.blocks(), [&](int block) {
    return load_acquire(&reached[block]) - (first + barrier) < kBlockBarriers - barrier ? -1 : b.rank();
  });
}

/// A halted transport ends its transfers without writing their chunks. So a step that reads chunks first
/// checks that there has been no halt. Reads of host memory queue up, about a microsecond each, so one block
/// looks for all.
template <class Block>
MOEFERRY_HD bool finds_transport_intact(const Block& b, Word stamp) {
  Word* finding = &b.local().halt_finding;
  if (b.is_leader() && b.is_first_thread()) {
    store_relaxed(finding, stamp << 1 | (load_relaxed(&b.monitor().halt) != 0 ? 1 : 0));
    if (b.grid.blocks() > 1) b.grid.wake();
  }
  bool halted = false;
  const bool found = poll_until(b, 1, [&](int /*only*/) {
    const Word word = load_relaxed(finding);
    halted = (word & 1) != 0;
    return (word ^ stamp << 1) <= 1 ? -1 : b.rank();
  });
  return found && !b.grid.block_any(halted);
}

/// Runs `body()`, and tells the watchdog how far the rank has come.
template <class Block, class Body>
MOEFERRY_HD Outcome run_step(Block& b, Body&& body) {
  const Step& step = b.call.step;
  Monitor& monitor = b.monitor();
  const bool informs = b.is_leader() && b.is_first_thread();
  const Word stamp = b.epoch << 32 | static_cast<Word>(step.index);
  // A later trip may have started before this one finishes.
  const Word latest = b.call.starts() ? b.epoch : b.epoch + b.call.unfinished;
  if (informs) {
    store_relaxed(&monitor.progress, stamp | (b.call.view.captured ? kReplaying : 0));
    store_relaxed(&monitor.entered, latest);
  }
  const bool follows_transfer = step.kind == Step::Kind::kAwaitNotify || step.unpacks >= 0;
  if (!Block::kTrip && follows_transfer && step.has_link_work() && !finds_transport_intact(b, stamp))
    return Outcome::kBroken;

  b.next_flag = 1 + kBarriersPerStep * step.index;
  const Outcome outcome = body();
  if (informs && outcome == Outcome::kDone && step.last) store_release(&monitor.left, b.epoch);
  // A failure also ends that later trip.
  if (informs && outcome == Outcome::kFailed) store_release(&monitor.left, latest);
  return outcome;
}

}  // namespace moeferry
