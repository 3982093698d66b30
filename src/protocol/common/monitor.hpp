#pragma once

// What a rank keeps outside its arena.

#include <cstdint>

#include "core/links.hpp"
#include "core/routing.hpp"
#include "protocol/common/header.hpp"

namespace moeferry {

/// Why a wait gave up. After that the exchange makes no more calls.
enum Breakdown : int { kIntact, kHalted, kTimedOut, kLost, kHandleChanged, kUnsignalled };

/// What a wait that gave up found out about one rank. The highest value present takes the blame.
enum Blame : int { kBlameless, kMissingButStalled, kMissing, kGone };

/// A rank, or one of its slabs, that would receive more rows than it has room for.
struct Overflow {
  std::int64_t rows;  ///< 0 if there is no overflow.
  int rank;
  int local_expert;  ///< For slabs, else -1.
};

/// The bit of Monitor::progress that says that the step is replayed from a graph.
inline constexpr Word kReplaying = Word{1} << 31;

/// Host memory that workers read and write, so that neither side needs a CUDA call to reach the other. A word
/// that *publishes* others is stored after them, with release ordering.
struct Monitor {
  // The host writes these.
  Word halt;             ///< Every wait is to give up.
  Word gone[kMaxRanks];  ///< Waits for this rank are to give up.
  Word reported;         ///< The last `latched` epoch whose headers the host has turned into an error.
  // The next three decide whether a worker may trap; see alarm.hpp.
  Word traps_at_once;
  Word attending;  ///< The caller is in a wait that ends by throwing any error.
  Word checked;    ///< The caller has called check() since a capture.

  // The workers write the rest. First, why a wait gave up.
  Word breakdown;  ///< A Breakdown. Publishes the next two.
  int blame[kMaxRanks];
  Word timeout_ns;  ///< The timeout of that wait. Before any has given up, that of eager calls.

  Word trapped;  ///< A worker is about to trap.

  // The last call that failed on its headers.
  Word latched;  ///< Its epoch. Publishes the next three.
  std::uint32_t headers[kMaxRanks][kFields];
  std::uint32_t has_header[kMaxRanks];  ///< 0 for a masked rank.
  Overflow overflow;

  // Recovery from such a call.
  Word cleared;          ///< The last failed epoch after which the workers went on. Publishes the next two.
  Word healed;           ///< The last one after which they did so without the host.
  Word finished_ticket;  ///< LocalState::finished_ticket at that time.

  // The answer to a host wait.
  Word counted;  ///< The CallBase::host_ticket of the last wait to end. Publishes the next five.
  std::int32_t succeeded;
  std::int32_t received;
  std::int32_t rows;
  std::int32_t most_tokens;
  std::int32_t counts[kMaxExperts];

  // Across nodes a rank can be stuck inside the transport, where no worker keeps a deadline. So the watchdog
  // keeps one, and follows the rank through these.
  Word entered;   ///< The epoch of the last call to begin.
  Word left;      ///< The epoch of the last call to end, well or not.
  Word progress;  ///< Changes with every step of a call.
  /// How many failed calls have left queued chunks without a counterpart; see NetTransport::restart().
  Word stranded;
};

/// What one rank tells each rank of its node about its recovery; see gate.hpp. Across nodes no gate
/// recovers, and trips use the words as internode/trip_messages.hpp and trip_masks.hpp say.
struct RecoveryWords {
  Word progress;  ///< How far the rank has replayed since a failed call.
  Word stopped;   ///< The last failed epoch whose error the rank leaves to its host.
  Word epoch;     ///< The rank's epoch when it last lifted a mask.
};
static_assert(sizeof(RecoveryWords) <= 32);

struct Counters {
  /// The epoch of the last call to start. Each block has a copy, so that it can count the next call without
  /// waiting until the other blocks have read the old value.
  Word epochs[kMaxBlocks];
  Word skipped;            ///< Epochs that no call took.
  Word rows[kMaxExperts];  ///< Received so far, by expert position.
  Word waited_ns[kMaxRanks];
  Word network_bytes;
};

/// A rank's state on its workers' device. No peer reads it.
struct LocalState {
  static constexpr int kTallyWords = 1 << 18;
  /// `broken` of a sleeping rank. Workers count themselves in the low half as they give up.
  static constexpr Word kStopped = Word{1} << 32;

  Counters counters;
  Word broken;  ///< Not 0 once a wait has given up.
  /// The epoch of a failed call that the caller has not seen yet, or 0. Until the caller has, calls are void.
  Word failed_epoch;
  Word void_calls;       ///< The captured calls that have been void since `failed_epoch`.
  Word failing_since;    ///< When a gate first found the exchange unusable, or 0.
  Word rejoining;        ///< A mask has been lifted since the last call.
  Word finished_ticket;  ///< The ticket of the last split call that has succeeded.
  Word blocks_done;      ///< The blocks that have reached retire() in this kernel.
  /// The blocks that have checked their part of a combine's handle, and in the high half those that found
  /// damage.
  Word findings;
  /// Across nodes: the step that last looked at Monitor::halt, and in the lowest bit what it saw.
  Word halt_finding;
  Word notified_at;    ///< Across nodes: when the last call posted its header.
  Word notify_wait;    ///< How long it then waited for all others, as kFieldWaited.
  Word stranded;       ///< As in Monitor.
  Word view_ended_at;  ///< The epoch of the last combine that ended a view; see intranode/early_push.hpp.
  std::int32_t masked[kMaxRanks];
  /// Across nodes: the last barrier among this rank's blocks that each has reached.
  Word block_barriers[kMaxBlocks];
  NodeCounts reach_tallies[kMaxBlocks];  ///< Of each block's part of a large batch; see internode/reach.hpp.

  // For trips; see internode/trip.hpp.
  Word blocks_packed;       ///< The blocks of this kernel that have written their part of the messages.
  Word waited_in_start[2];  ///< In nanoseconds, for the calls of even and odd epochs.
  std::uint16_t puts[TripLayout::kSets][kMaxRanks];  ///< So far, on each signal of each link.
  std::uint8_t told_apart[kMaxRanks];                ///< See internode/trip_masks.hpp.

  /// For each zero-copy slot, the epoch of the routing whose rows it holds.
  Word slot_routings[kMaxZeroCopySlots];
  /// For each block, whether it has found damage in its part of any other handle.
  std::int32_t block_findings[kMaxBlocks];
  /// Each block's counts, while a large batch is planned.
  std::int32_t tallies[kTallyWords];
};

}  // namespace moeferry
