#pragma once

// Turns the labels of the tokens that have come to a node into the receiver's half of the handle. A rank
// keeps two lists: the tokens that it receives, and those that it carries, whose terms it must add on their
// way back.

#include "protocol/common/totals.hpp"
#include "protocol/internode/checksums.hpp"
#include "protocol/internode/dispatch_jobs.hpp"

namespace moeferry {

/// A round finds its tokens by searching the two lists, which later rounds have yet to fill. Starting every
/// entry as the highest token keeps them sorted meanwhile. The first list has `count` entries, or in the
/// padded layout one for each row.
template <class Block>
MOEFERRY_HD void mark_unreceived(const Block& b, int count) {
  const NodeRouting& routing = b.call.step.routing;
  const Range received = b.my_part({0, b.call.padded_rows != 0 ? b.call.rows : count});
  b.each(received.size(), [&](int i) { b.call.routing.sources[received.begin + i].token = INT32_MAX; });
  const Range carried = b.my_part({0, routing.carried_tokens});
  MOEFERRY_UNROLL(1)
  for (int box = 0; box < routing.carried_boxes; ++box) {
    b.each(carried.size(), [&](int i) {
      Carried& entry = *routing.carried(box, carried.begin + i, b.call.top_k);
      entry.token = INT32_MAX;
      entry.checksum = Checksums(b.call, b.epoch).of(carried.begin + i, box, INT32_MAX);
    });
  }
}

/// Writes slot k of a token that this rank receives, in place `received`.
template <class Block>
MOEFERRY_HD void note_received(const Block& b, const Received& entry, const Label& label, int received,
                               int k) {
  const DispatchParams& call = b.call;
  const Checksums checksums(call, b.epoch);
  const Range local = call.placement.positions_of(b.rank());
  const bool here = note_slot(call, checksums, local, received, label.slots(), k,
                              [&](int local_expert, const LabelSlot& slot) {
                                if (Block::kTrip)
                                  return expert_row(b, entry.rank, local_expert, slot.position, slot.row);
                                return is_below(slot.row, call.rows) ? slot.row : -1;
                              });
  const LabelSlot& slot = label.slots()[k];
  if (!here || !slot.lead) return;
  checksums.write_source(received, {.rank = entry.rank,
                                    .token = label.token,
                                    .lead = static_cast<std::int16_t>(k),
                                    .alone = static_cast<std::int16_t>(slot.alone),
                                    .node_index = b.chunk_rows(entry.rank).begin + entry.index});
}

/// Lists a token that this rank carries. It numbers the home rows as the token's owner has; see ReachPlanner.
template <class Block>
MOEFERRY_HD void note_carried(const Block& b, const Received& entry, const Label& label, int received) {
  const DispatchParams& call = b.call;
  const Step& step = b.call.step;
  const int box = b.location(entry.rank).box;
  const int index = b.chunk_rows(entry.rank).begin + entry.index;
  if (!is_below(index, step.routing.carried_tokens)) return;
  Carried& carried = *step.routing.carried(box, index, call.top_k);
  std::uint32_t checksum = Checksums(call, b.epoch).of(index, box, label.token);
  unsigned rows = 0;
  MOEFERRY_UNROLL(2)
  for (int k = call.top_k - 1; k >= 0; --k) {
    const LabelSlot slot = label.slots()[k];
    const Location where = b.location(min<int>(slot.rank, b.ranks() - 1));
    const bool here = slot.filled && where.node == step.node;
    const bool has_row =
        here && (call.has_many_slots() || (call.by_expert() ? !slot.superseded : slot.lead != 0));
    const CarriedSlot noted =
        here ? CarriedSlot{has_row, slot.lead, slot.alone, static_cast<unsigned>(where.rail), rows}
             : CarriedSlot{};
    carried.slots()[k] = noted;
    checksum = hash_words(checksum, first_word_of(noted));
    rows += has_row ? 1 : 0;
  }
  const Range home_rows{label.home_rows_before, label.home_rows_before + static_cast<int>(rows)};
  carried = {label.token, home_rows, received,
             hash_words(checksum, home_rows.begin, home_rows.end, received)};
}

/// Every rank looks at every token that has come to its node in this round, with a thread for each slot. Most
/// labels are in a peer's memory, so they are first fetched to the scratch, all at once.
template <class Block>
MOEFERRY_HD void read_labels(const Block& b) {
  static_assert(sizeof(Label) == sizeof(LabelSlot));
  const DispatchParams& call = b.call;
  const BlockShare share(b, [&](int q) { return Range{0, b.chunk_rows(q).size()}; });
  const auto in_chunk = [&](const Received& entry) {
    return label_of(call, chunk_row(call, arrived_chunk(b, entry.rank), entry.index));
  };
  // Only a label of thousands of slots does not fit. That one is read in place.
  const int room = b.scratch().bytes / (label_bytes(call.top_k) + 4);
  const int batch = max(room, 1);
  const auto fetched = [&](int i) {
    return reinterpret_cast<Label*>(b.scratch().data) + i * (1 + call.top_k);
  };
  auto* received = reinterpret_cast<int*>(fetched(room));

  MOEFERRY_UNROLL(1)
  for (int first = 0; first < share.items; first += batch) {
    const int count = min(batch, share.items - first);
    b.each(count, [&](int i) { received[i] = -1; });
    b.grid.sync_block();
    b.each_slot(count, [&](int i, int k) {
      const Received entry = share.locate(first + i);
      if (!entry.wanted) return;
      const Label* label = in_chunk(entry);
      const Label head = k == 0 ? *label : Label{};
      const LabelSlot slot = label->slots()[k];
      if (room > 0 && k == 0) *fetched(i) = head;
      if (room > 0) fetched(i)->slots()[k] = slot;
      if (slot.lead && slot.rank == b.rank() && is_below(slot.rank_index, b.peer(entry.rank).count))
        received[i] = b.first_row(entry.rank) + slot.rank_index;
    });
    b.grid.sync_block();
    b.template each<kThirdQuarter>(count, [&](int i) {
      const Received entry = share.locate(first + i);
      if (entry.wanted && b.location(entry.rank).carrier == b.rank())
        note_carried(b, entry, *(room > 0 ? fetched(i) : in_chunk(entry)), received[i]);
    });
    b.each_slot(count, [&](int i, int k) {
      if (received[i] < 0) return;
      const Received entry = share.locate(first + i);
      note_received(b, entry, *(room > 0 ? fetched(i) : in_chunk(entry)), received[i], k);
    });
    b.grid.sync_block();
  }
}

}  // namespace moeferry
