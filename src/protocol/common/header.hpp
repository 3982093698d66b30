#pragma once

// The control words that ranks write to one another. Each carries the epoch of its call, so it needs no fence
// of its own, nothing is ever reset, and a replayed graph cannot mistake an old word for a new one.

#include <cstdint>

#include "core/arena_layout.hpp"
#include "protocol/common/atomics.hpp"

namespace moeferry {

enum class Op : std::uint32_t {
  // Collective: every rank makes them in the same order, and each has an epoch.
  kDispatch,
  kRepeatDispatch,  ///< Sends new rows along the routing of a handle.
  kCombine,
  kBarrier,
  kReleasePool,  ///< A barrier that matches no other.
  kReject,       ///< Stands in for a call that this rank has refused, and fails it on the peers.
  kScreen,       ///< Precedes a phase of a split call, and shares its epoch; see masks.hpp.

  // Local: these take no epoch.
  kSettle,  ///< Waits until every rank has left the calls that are finished here.
  kSetMask,
  kCopyMask,
  kResume,        ///< Ends the voiding of calls, once the caller has seen the failure.
  kGate,          ///< Recovers from a failure that the caller has not seen; see gate.hpp.
  kAwaitSignals,  ///< Precedes a combine, and waits until its `x` is whole; see signals.hpp.
  kSumAhead,      ///< Precedes a combine; see intranode/sum_ahead.hpp.
  kCopyBehind,    ///< Follows a dispatch; see intranode/copy_behind.hpp.
};

/// The words of a call's header.
enum Field : int {
  // Ranks must agree on these.
  kFieldOp,
  kFieldRouting,  ///< The epoch of the dispatch that made the handle.
  kFieldExperts,
  kFieldTopK,
  kFieldHidden,
  kFieldDType,
  kFieldQuantize,
  kFieldScaleBytes,
  kFieldLayout,
  kFieldAlignment,
  kFieldWeighted,
  kFieldZeroCopy,
  kFieldColumnMajor,
  kFieldSplit,
  kFieldHostWait,
  kFieldMaxTokens,
  kFieldCapacity,
  kFieldReduction,
  kFieldFp8Wire,
  kAgreedFields,

  // These differ from rank to rank.
  kFieldFault = kAgreedFields,
  kFieldBadSlot,
  kFieldBadIdLow,
  kFieldBadIdHigh,
  kFieldTokens,
  kFieldBlocks,  ///< How many of the rank's blocks post flags.
  kFieldTraits,
  kFieldLent,    ///< The PoolPlace of a combine's `x`, if peers are to read it there.
  kFieldBuffer,  ///< The zero-copy buffer that this rank uses.
  kFields,

  /// Across nodes, where nothing is lent, this takes that word; see internode/lateness.hpp.
  kFieldWaited = kFieldLent,
};

/// Where a dispatch's output lies in its rank's pool. It follows the header's fields, but is posted later.
struct Offer {
  static constexpr int kWords = 3;

  std::uint32_t rows = 0;  ///< A PoolPlace, or 0 if the output is not in the pool.
  std::uint32_t scales = 0;
  std::uint32_t scale_step_words = 0;  ///< Rows::scale_step, in units of 4 bytes.
};
static_assert(kFields + Offer::kWords <= kHeaderWords);

/// The bits of kFieldTraits: what a rank has chosen for itself in a call.
enum Trait : std::uint32_t {
  kPathBits = 3,  ///< The Path of a dispatch's rows.
  kPipelines = 4,
  kUsesPool = 8,    ///< A dispatch posts an Offer, and pushes its rows to those of the peers.
  kLends = 16,      ///< A combine's `x` is read in the pool.
  kWithholds = 32,  ///< It is not. Only with both bits does an OR over the ranks tell "all" from "some".
  kKeepsView = 64,  ///< See intranode/early_push.hpp.
};

/// Why a rank fails a call on every rank.
enum Fault : std::uint32_t {
  kNoFault,
  kFaultRejected,
  kFaultBadExpert,
  kFaultFailedHandle,
  kFaultForeignHandle,
  kFaultDamagedHandle,
  kFaultStaleView,
  kFaultOutgrewMailbox,
  kFaultStaleGraph,
  kFaultMaskedRounds,
};

/// A value with the low bits of its epoch above it.
template <int kValueBits>
struct Tagged {
  MOEFERRY_HD static Word make(Word epoch, std::uint32_t value) { return epoch << kValueBits | value; }
  MOEFERRY_HD static bool is_from(Word word, Word epoch) {
    return (word ^ epoch << kValueBits) >> kValueBits == 0;
  }
  MOEFERRY_HD static std::uint32_t value(Word word) {
    return static_cast<std::uint32_t>(word & ((Word{1} << kValueBits) - 1));
  }
};
using HeaderWord = Tagged<32>;
/// A count can go unwritten for many calls, so it gets the longer tag.
using CountWord = Tagged<24>;
static_assert(kMaxTokens < 1 << 24);

/// Says how far a block has come in an epoch, by a value that rises with each barrier. The value may wrap,
/// since no rank gets anywhere near 128 ahead of another.
struct Flag {
  MOEFERRY_HD static Word make(Word epoch, int value) {
    return epoch << 8 | static_cast<std::uint8_t>(value);
  }
  MOEFERRY_HD static bool reached(Word flag, Word epoch, int value) {
    if (flag >> 8 != epoch) return flag >> 8 > epoch;
    return static_cast<std::int8_t>(flag - static_cast<Word>(value)) >= 0;
  }
};

}  // namespace moeferry
