#pragma once

// Finding rows in chunks. A rank's *boxes* are the places of its chunks in its arena; see core/links.hpp.
//
//              this rank as a source             this rank as a carrier
//   dispatch   packs outbox(node)                receives in inbox(Location::box of the source)
//   combine    receives in inbox(node)           packs outbox(Location::box of the source)
//
// In its own node a rank is its own carrier. Those rows go through its outbox too, and are read from there.

#include "protocol/common/block_share.hpp"
#include "protocol/internode/trip.hpp"

namespace moeferry {

/// The tokens of a round, of a source that has `tokens`.
MOEFERRY_HD Range tokens_of_round(const RowParams& call, int round, int tokens) {
  return round_of(round, call.round_tokens, tokens);
}

/// How many rows go between this rank and `node` for its tokens before `token`.
template <class Params>
MOEFERRY_HD int rows_before(const InternodeStep<Params>& call, int node, int token) {
  const NodeCounts reach = call.step.routing.reach_of(node, call.tokens)[token];
  if constexpr (Combines<Params>) {
    if (call.at_home) return reach.home_rows;
  }
  return reach.tokens;
}

// The offsets of boxes, which a trip has apart from those of rounds.

template <class Block>
MOEFERRY_HD std::int64_t outbox(const Block& b, int round, int box) {
  if constexpr (Block::kTrip) return b.call.trip.boxes.outbox(b.epoch, box);
  return b.call.step.chunks.outbox(round, box);
}

template <class Block>
MOEFERRY_HD std::int64_t inbox(const Block& b, int round, int box) {
  if constexpr (Block::kTrip) return b.call.trip.boxes.inbox(b.epoch, box);
  return b.call.step.chunks.inbox(round, box);
}

template <class Block>
MOEFERRY_HD std::int64_t notify_out(const Block& b, int box) {
  if constexpr (Block::kTrip) return b.call.trip.boxes.notify_out(b.epoch, box);
  return b.call.step.chunks.notify_out(box);
}

template <class Block>
MOEFERRY_HD std::int64_t notify_in(const Block& b, int box) {
  if constexpr (Block::kTrip) return b.call.trip.boxes.notify_in(b.epoch, box);
  return b.call.step.chunks.notify_in(box);
}

/// Where a combine keeps the sums of its own node. One kernel reads those of round r while it writes those of
/// r + 2, so they also take the inbox that no other node has.
template <class Block>
MOEFERRY_HD std::int64_t own_sums(const Block& b, int round) {
  const Step& step = b.call.step;
  return (round & 2) != 0 ? inbox(b, round, step.node) : outbox(b, round, b.location(b.rank()).box);
}

MOEFERRY_HD Row chunk_row(const RowParams& call, std::byte* chunk, int index) {
  return staged_row(call, chunk + sizeof(ChunkHead), index);
}

template <class Block>
MOEFERRY_HD std::byte* own_arena(const Block& b, std::int64_t offset) {
  return b.grid.arena(b.rank()) + offset;
}

template <class Block>
MOEFERRY_HD void count_network_bytes(const Block& b, std::int64_t bytes) {
  add_relaxed(&b.local().counters.network_bytes, static_cast<Word>(bytes));
}

template <class Block>
MOEFERRY_HD ChunkHead& head_at(const Block& b, std::int64_t offset) {
  return *reinterpret_cast<ChunkHead*>(own_arena(b, offset));
}

/// Writes the head of the chunk that this step packs in `box`.
template <class Block>
MOEFERRY_HD void write_chunk_head(const Block& b, int box, Range rows, bool leaves_node) {
  const Step& step = b.call.step;
  ChunkHead& head = head_at(b, outbox(b, step.packs, box));
  const std::uint32_t bytes = sizeof(ChunkHead) + rows.size() * b.call.staged_stride;
  head.bytes = bytes;
  head.first = rows.begin;
  head.rows = rows.size();
  // A trip counts what it puts.
  if (leaves_node && !Block::kTrip)
    count_network_bytes(b, step.padded_bytes != 0 ? step.padded_bytes : bytes);
}

/// Transfers that are queued behind a block that has given up would send old rows, which a peer would take
/// for a result. So the block marks all its chunks, and a receiver treats such a chunk as one that never
/// came.
template <class Block>
MOEFERRY_HD void poison_chunks(const Block& b) {
  const ChunkLayout& chunks = b.call.step.chunks;
  b.each(chunks.boxes, [&](int box) {
    head_at(b, chunks.notify_out(box)).poisoned = 1;
    head_at(b, chunks.outbox(0, box)).poisoned = 1;
    head_at(b, chunks.outbox(1, box)).poisoned = 1;
  });
}

}  // namespace moeferry
