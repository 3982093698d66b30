#pragma once

// The receiver's side of a dispatch, on one node and across nodes alike: the entries that a received token
// gets in the handle, and the copies that take it to its final rows.

#include "protocol/common/block.hpp"
#include "protocol/common/checksums.hpp"

namespace moeferry {

/// Slots that name one expert share a row. The last of them writes the sum of their weights.
template <class Entry>
MOEFERRY_HD void write_row_weight(const DispatchParams& call, const Entry* slots, const Entry& entry, int k,
                                  int row) {
  float weight = entry.weight;
  if (entry.twin) [[unlikely]] {
    if (entry.superseded || call.has_many_slots()) return;
    weight = 0.0F;
    MOEFERRY_UNROLL(1)
    for (int other = 0; other <= k; ++other) {
      if (slots[other].filled && slots[other].position == entry.position) weight += slots[other].weight;
    }
  }
  call.row_weights[row] = weight;
}

/// Writes those sums for a token of many slots, in linear time: one thread makes all of them, in two passes.
template <class Entry, class RowOf>
MOEFERRY_HD void add_up_twins(const DispatchParams& call, Range local, const Entry* slots, RowOf&& row_of) {
  MOEFERRY_UNROLL(1)
  for (int i = 0; i < 2 * call.top_k; ++i) {
    const bool clears = i < call.top_k;
    const Entry slot = slots[clears ? i : i - call.top_k];
    const int local_expert = static_cast<int>(slot.position) - local.begin;
    const int row = slot.twin && is_below(local_expert, local.size()) ? row_of(local_expert, slot) : -1;
    if (row >= 0) call.row_weights[row] = clears ? 0.0F : call.row_weights[row] + slot.weight;
  }
}

/// Writes slot k of the token in row `received` into the handle and the outputs. `slots` are the token's, as
/// its sender described them. `row_of(local_expert, slot)` gives a slot's row in the expert layouts. Returns
/// whether the slot points to this rank, whose experts are `local`.
template <class Entry, class RowOf>
MOEFERRY_HD bool note_slot(const DispatchParams& call, const Checksums& checksums, Range local, int received,
                           const Entry* slots, int k, RowOf&& row_of) {
  const Entry entry = slots[k];
  const int local_expert = static_cast<int>(entry.position) - local.begin;
  const bool here = entry.filled && local_expert >= 0 && local_expert < local.size();

  int row = -1;
  if (here) row = call.by_expert() ? row_of(local_expert, entry) : local_expert;
  const int at = received * call.top_k + k;
  call.routing.slot_rows[at] = row;
  const float weight = here ? entry.weight : 0.0F;
  call.routing.weights[at] = weight;
  if (call.by_expert()) row_checksum(call, received, k) = checksums.of_row(at, row, weight, entry.superseded);
  if (call.row_weights && row >= 0) write_row_weight(call, slots, entry, k, row);
  if (call.has_many_slots() && call.row_weights && here && entry.lead) [[unlikely]] {
    add_up_twins(call, local, slots, row_of);
  }
  if (call.local_ids && call.wide_ids)
    static_cast<std::int64_t*>(call.local_ids)[at] = here ? local_expert : -1;
  if (call.local_ids && !call.wide_ids)
    static_cast<std::int32_t*>(call.local_ids)[at] = here ? local_expert : -1;
  return here;
}

/// In the expert layouts a token has a final row for each of its experts on this rank. Its *lead row* is that
/// of its lead slot.
enum class Copies { kToAllRows, kToLeadRow, kFromLeadRow };

MOEFERRY_HD int width_of(const DispatchParams& call, Copies copies) {
  return call.by_expert() && copies != Copies::kToLeadRow ? call.top_k : 1;
}

/// Null if that row is final, and the token has no other here.
MOEFERRY_HD Row lead_row(const DispatchParams& call, int received, const Source& source) {
  if (source.alone && !call.weighs) return {};
  const int row = call.routing.slot_rows[received * call.top_k + source.lead];
  return is_below(row, call.rows) ? call.out.row(row) : Row{};
}

/// An item of a scatter job: a received token, on the way to its final rows.
struct Delivery {
  bool wanted;
  int received;  ///< The token's row in the rank layout.
  Row from;
  int first_slot;

  /// `sent_row(source)` is where the sender has left the token, or null if its numbers are out of range.
  template <class SentRow>
  MOEFERRY_HD static Delivery of(const DispatchParams& call, Copies copies, int received,
                                 SentRow&& sent_row) {
    const Source source = call.routing.sources[received];
    if (copies != Copies::kToAllRows && !is_below(source.lead, call.top_k)) return {};
    const Row from = copies == Copies::kFromLeadRow ? lead_row(call, received, source) : sent_row(source);
    return {from.data != nullptr, received, from, copies == Copies::kToLeadRow ? source.lead : 0};
  }

  MOEFERRY_HD Copy copy(const DispatchParams& call, int k) const {
    const int row =
        call.by_expert() ? call.routing.slot_rows[received * call.top_k + first_slot + k] : received;
    if (!is_below(row, call.rows) || call.out.at(row) == from.data) return {};
    return {from, call.out.row(row)};
  }

  MOEFERRY_HD Weighing weighing(const DispatchParams& call, int k) const {
    const int row = call.routing.slot_rows[received * call.top_k + k];
    if (!is_below(row, call.rows) || is_superseded(call, received, k)) return {};
    if (!call.row_dots) return {.from = from.data, .to = call.out.at(row), .factor = call.row_factors[row]};
    return {from.data, call.out.at(row), call.dot_with.at(row), call.row_dots + row, call.row_factors[row]};
  }
};

/// The format of that job. Senders have done any quantising.
MOEFERRY_HD CopyFormat delivered_format(const DispatchParams& call) {
  CopyFormat format = call.format;
  format.quantize = Quantize::kNone;
  format.to_output = true;
  return format;
}

/// Runs a job whose items are Deliveries.
template <class Block, class Job>
MOEFERRY_HD void deliver(const Block& b, const Job& job, bool weighs) {
  if (weighs) [[unlikely]] {
    b.grid.weigh(job);
  } else {
    b.grid.scatter(job, b.scratch());
  }
}

}  // namespace moeferry
