#pragma once

// What the legs of dispatch and combine share.

#include "protocol/transfer.hpp"
#include "protocol/window.hpp"
#include "relay/leg.hpp"

namespace moeferry {

/// The tokens of a round, of a source that has `tokens`.
MOEFERRY_HD Range tokens_of_round(const Call& call, int round, int tokens) {
  return round_of(round, call.round_tokens, tokens);
}

/// This rank's rows for `node` before those of `token`.
MOEFERRY_HD int rows_before(const Call& call, const Leg& leg, int node, int token) {
  const NodeCounts reach = leg.routing.reach_of(node, call.tokens)[token];
  return call.at_home() ? reach.slots : reach.tokens;
}

MOEFERRY_HD Row parcel_row(const Call& call, std::byte* parcel, int index) {
  return staged_row(call, parcel + sizeof(ParcelHead), index);
}

template <class Team>
MOEFERRY_HD std::byte* own_arena(const Block<Team>& b, std::int64_t offset) {
  return b.team.arena(b.rank()) + offset;
}

template <class Team>
MOEFERRY_HD void count_network_bytes(const Block<Team>& b, std::int64_t bytes) {
  add_relaxed(&b.local().counters.network_bytes, static_cast<Word>(bytes));
}

template <class Team>
MOEFERRY_HD ParcelHead& head_at(const Block<Team>& b, std::int64_t offset) {
  return *reinterpret_cast<ParcelHead*>(own_arena(b, offset));
}

/// Writes the head of the parcel that this leg packs in `box`.
template <class Team>
MOEFERRY_HD void seal(const Block<Team>& b, const Leg& leg, int box, Range rows, bool leaves_node) {
  ParcelHead& head = head_at(b, leg.parcels.outbox(leg.packs, box));
  const std::uint32_t bytes = sizeof(ParcelHead) + rows.size() * b.call.staged_stride;
  head.bytes = bytes;
  head.first = rows.begin;
  head.rows = rows.size();
  if (leaves_node) count_network_bytes(b, leg.padded_bytes != 0 ? leg.padded_bytes : bytes);
}

/// For a block that has given up. A receiver treats such a parcel as one that never came.
template <class Team>
MOEFERRY_HD void spoil_parcels(const Block<Team>& b, const Leg& leg) {
  b.each(leg.parcels.boxes, [&](int box) {
    head_at(b, leg.parcels.greeting_out(box)).spoiled = 1;
    head_at(b, leg.parcels.outbox(0, box)).spoiled = 1;
    head_at(b, leg.parcels.outbox(1, box)).spoiled = 1;
  });
}

}  // namespace moeferry
