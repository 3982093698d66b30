#pragma once

// Across nodes a call launches its kernel several times, and each launch is a *step*. Between steps the
// transport moves *chunks* from the arena of one rank to that of another. exchange/internode.cpp queues this,
// for a call of three rounds:
//
//   caller's stream                  transport
//   1 post notify
//                                    notify messages
//   2 await notify                                       then a host wait, if the call has one
//   3 pack round 0
//   3 pack round 1                   chunks of round 0
//   4 unpack round 0, 3 pack round 2 chunks of round 1
//   4 unpack round 1                 chunks of round 2
//   4 unpack round 2
//
// The numbers are those of dispatch.hpp and combine.hpp. Each round covers the next `round_tokens` tokens of
// every source. In a large call each step of rows is two kernels: one for the work that waits for peers or
// reaches their memory, and one for the rest, on more SMs. Over GIN, 1 and 2 are one kernel, which for a
// small call also moves the rows; see trip.hpp.

#include <cstdint>

#include "core/links.hpp"
#include "core/net_transport.hpp"
#include "protocol/common/params.hpp"

namespace moeferry {

/// A notify message tells the rows of this many rounds. Later ones go over GIN, or else are padded.
inline constexpr int kCountedRounds = 256;

/// The value of ChunkHead::stamp.
MOEFERRY_HD Word stamp_of(Word epoch, Word puts) { return epoch << 16 | (puts & 0xFFFF); }

/// What a source tells each other node first. It has room for any call, so it arrives whatever the ranks
/// disagree about. The source's counts for each rank and expert follow it, each of count_bytes(). At the end
/// of the room, for a host that waits, are the rows that go between the source and that node in each round.
struct NotifyMessage {
  ChunkHead head;
  std::uint32_t header[kHeaderWords];

  /// No count is more than the source's tokens.
  MOEFERRY_HD static int count_bytes(std::uint32_t tokens) {
    return tokens <= UINT8_MAX ? 1 : tokens <= UINT16_MAX ? 2 : 4;
  }
  MOEFERRY_HD void set_count(int bucket, int bytes, int count) {
    if (bytes == 1) reinterpret_cast<std::uint8_t*>(this + 1)[bucket] = count;
    if (bytes == 2) reinterpret_cast<std::uint16_t*>(this + 1)[bucket] = count;
    if (bytes == 4) reinterpret_cast<std::int32_t*>(this + 1)[bucket] = count;
  }
  MOEFERRY_HD int count(int bucket, int bytes) const {
    if (bytes == 1) return reinterpret_cast<const std::uint8_t*>(this + 1)[bucket];
    if (bytes == 2) return reinterpret_cast<const std::uint16_t*>(this + 1)[bucket];
    return reinterpret_cast<const std::int32_t*>(this + 1)[bucket] & kMaxTokens;
  }
  MOEFERRY_HD std::int32_t* round_rows(int room) {
    return reinterpret_cast<std::int32_t*>(reinterpret_cast<std::byte*>(this) + room) - kCountedRounds;
  }
};

/// The most experts of a call, given those of the exchange.
constexpr int notified_experts(int exchange_experts) { return max(exchange_experts, 1024); }

constexpr int notify_bytes(int ranks, int exchange_experts) {
  return round_up(static_cast<int>(sizeof(NotifyMessage)) +
                      4 * (ranks + notified_experts(exchange_experts) + kCountedRounds),
                  16);
}

/// One of a token's slots, as it travels with the token.
struct alignas(16) LabelSlot : Choice {
  std::int32_t rank_index;  ///< As in Slot.
  /// In the expert layouts: the slot's final row on its rank. A trip leaves before that is known, and has
  /// Slot::expert_index instead.
  std::int32_t row;
  float weight;
};

/// Says which token a dispatched row is. In a chunk it follows the row and its scales, and the slots follow
/// it.
struct alignas(16) Label {
  std::int32_t token;
  std::int32_t home_rows_before;  ///< NodeCounts::home_rows for this token.

  MOEFERRY_HD LabelSlot* slots() { return reinterpret_cast<LabelSlot*>(this + 1); }
  MOEFERRY_HD const LabelSlot* slots() const { return reinterpret_cast<const LabelSlot*>(this + 1); }
};

MOEFERRY_HD constexpr int label_bytes(int top_k) {
  return static_cast<int>(sizeof(Label) + sizeof(LabelSlot) * top_k);
}

/// The rows of one box in each counted round. The host reads them after its wait, to send exact chunks.
struct RoundRows {
  std::int32_t as_source[kCountedRounds];
  std::int32_t as_carrier[kCountedRounds];
};

/// The rounds of a call in which no rank has more than `tokens`. A call without any token still has one.
MOEFERRY_HD constexpr int rounds_for(int tokens, int round_tokens) {
  return ceil_div(max(tokens, 1), round_tokens);
}

struct Step {
  enum class Kind { kPostNotify, kAwaitNotify, kMoveRows };
  /// Which part of the work a kernel does. A local one waits for nothing, and may have any number of blocks.
  enum class Part { kAll, kLink, kLocal };

  Kind kind = Kind::kPostNotify;
  int index = 0;  ///< Among the steps of the call.
  bool last = false;
  /// The host waits after kAwaitNotify: for CallBase::host_waits, or on the CPU because that costs nothing.
  bool host_waits = false;

  // For kMoveRows.
  int unpacks = -1;  ///< The round that it unpacks, or -1.
  int packs = -1;    ///< The round that it packs, or -1.
  Part part = Part::kAll;
  /// What the transport sends of each chunk that this step packs, or 0 for just the bytes in use.
  std::int64_t padded_bytes = 0;

  /// If the call fails, chunks that were queued without a host wait cannot be called back.
  bool strands_chunks = false;
  /// Monitor::stranded when the transport last resumed. A graph keeps the old value, and the old connection.
  Word generation = 0;

  int node = 0;
  int nodes = 0;
  ChunkLayout chunks;
  NodeRouting routing;

  // The back end fills these in.
  const Location* locations = nullptr;  ///< One for each rank.
  RoundRows* round_rows = nullptr;      ///< One for each box.

  MOEFERRY_HD bool has_link_work() const { return part != Part::kLocal; }
  MOEFERRY_HD bool has_local_work() const { return part != Part::kLink; }
};

/// The argument of one step's kernel.
template <class Params>
struct InternodeStep : Params {
  static constexpr bool kSpansNodes = true;

  Step step;
};

}  // namespace moeferry
