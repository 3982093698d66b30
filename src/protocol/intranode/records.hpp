#pragma once

// Records tell a receiver about each of its tokens. They hold only what the sender knows by itself, so they
// can leave before any peer has called; the receiver turns them into rows.

#include "protocol/common/block_share.hpp"
#include "protocol/common/delivery.hpp"
#include "protocol/common/totals.hpp"

namespace moeferry {

/// One slot of a token. A token's record is all its slots.
struct alignas(16) RecordSlot : Choice {
  std::int32_t token;
  std::int32_t expert_index;  ///< As in Slot.
  float weight;
};
static_assert(sizeof(RecordSlot) == sizeof(Slot));

/// The record of the `index`-th token of a round that goes from `sender` to `receiver`.
template <class Block>
MOEFERRY_HD RecordSlot* record_at(const Block& b, int receiver, int sender, int index) {
  std::byte* records = b.grid.arena(receiver) + b.layout().records(b.epoch, sender);
  return reinterpret_cast<RecordSlot*>(records) + index * b.call.top_k;
}

template <class Block>
MOEFERRY_HD void send_records(const Block& b, int round) {
  const DispatchParams& call = b.call;
  const Range mine = b.my_part({0, call.tokens});
  b.template each_slot<kFourthQuarter>(mine.size(), [&](int i, int k) {
    const Slot* slots = call.routing.slots + (mine.begin + i) * call.top_k;
    const auto send = [&](const Slot& slot, int at, const Slot& to) {
      const int index = to.rank_index - round * call.round_records;
      if (!to.lead || index < 0 || index >= call.round_records || b.peer(to.rank).masked) return;
      record_at(b, to.rank, b.rank(), index)[at] = {slot, mine.begin + i, slot.expert_index, slot.weight};
    };
    const Slot own = slots[k];
    if (call.has_many_slots()) [[unlikely]] {
      // Only a lead slot's thread walks through the token.
      MOEFERRY_UNROLL(1)
      for (int other = 0; own.lead && other < call.top_k; ++other) send(slots[other], other, own);
      return;
    }
    MOEFERRY_UNROLL(2)
    for (int other = 0; other < call.top_k; ++other) send(own, k, Slot(slots[other]));
  });
}

/// Writes the receiver's half of the handle for this block's share of a round of records, from the ranks for
/// which `is_wanted(q)`.
template <class Block, class IsWanted>
MOEFERRY_HD void receive_records(const Block& b, int round, IsWanted&& is_wanted) {
  const DispatchParams& call = b.call;
  const Range local = call.placement.positions_of(b.rank());
  const BlockShare<Block> share(
      b, [&](int q) { return round_of(round, call.round_records, is_wanted(q) ? b.peer(q).count : 0); });
  // The rows that came after the records have pushed them out of the cache.
  b.each(Block::kDecode ? 0 : share.items, [&](int item) {
    const Received token = share.locate(item);
    if (token.wanted)
      b.grid.prefetch(record_at(b, b.rank(), token.rank, token.index - round * call.round_records));
  });
  b.each_slot(share.items, [&](int item, int k) {
    const Received token = share.locate(item);
    if (!token.wanted) return;
    const RecordSlot* record = record_at(b, b.rank(), token.rank, token.index - round * call.round_records);
    const RecordSlot entry = record[k];
    const Checksums checksums(call, b.epoch);
    const bool here = note_slot(
        call, checksums, local, token.row, record, k, [&](int local_expert, const RecordSlot& slot) {
          return expert_row(b, token.rank, local_expert, slot.position, slot.expert_index);
        });
    if (here && entry.lead) {
      checksums.write_source(token.row, {.rank = token.rank,
                                         .token = entry.token,
                                         .lead = static_cast<std::int16_t>(k),
                                         .alone = static_cast<std::int16_t>(entry.alone)});
    }
  });
}

template <class Block>
MOEFERRY_HD void receive_records(const Block& b, int round) {
  receive_records(b, round, [](int /*rank*/) { return true; });
}

}  // namespace moeferry
