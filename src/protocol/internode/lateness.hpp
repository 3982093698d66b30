#pragma once

// Finds the ranks that keep the others waiting. Across nodes a rank waits inside the transport, which does
// not say for whom, and clocks differ. But all ranks get the last header of a call at about the same time. So
// a rank came as much later than this one as its wait was shorter, and the next call's header tells that
// wait.

#include "protocol/common/agreement.hpp"

namespace moeferry {

/// The unit of kFieldWaited, with which its 32 bits last for over an hour.
inline constexpr Word kWaitUnitNs = 1024;

/// The rank has waited for `already` nanoseconds of this call before.
template <class Block>
MOEFERRY_HD void start_timing_wait(const Block& b, Word already) {
  if (b.is_leader() && b.is_first_thread()) store_relaxed(&b.local().notified_at, b.grid.now() - already);
}

/// Runs in the leader, once all headers have come. Adds the last call's lateness to the statistics.
template <class Block>
MOEFERRY_HD void end_timing_wait(const Block& b, Outcome outcome) {
  LocalState& local = b.local();
  if (b.is_first_thread()) {
    const Word wait = (b.grid.now() - load_relaxed(&local.notified_at)) / kWaitUnitNs;
    store_relaxed(&local.notify_wait, min<Word>(wait, UINT32_MAX));
  }
  const auto wait_of = [&](int rank) { return HeaderWord::value(header_word(b, rank, kFieldWaited)); };
  b.template each<kSecondQuarter>(outcome == Outcome::kDone ? b.ranks() : 0, [&](int q) {
    const std::uint32_t mine = wait_of(b.rank());
    const std::uint32_t theirs = wait_of(q);
    if (mine > theirs && !b.peer(q).masked)
      add_relaxed(&local.counters.waited_ns[q], (mine - theirs) * kWaitUnitNs);
  });
}

}  // namespace moeferry
