#pragma once

// The contents of a handle's two arrays.

#include <cstdint>

#include "core/portable.hpp"
#include "moeferry/calls.hpp"

namespace moeferry {

/// The expert that one of a token's top-k slots names, and how that slot relates to the token's others.
struct Choice {
  std::uint32_t position : 14;  ///< Of the expert; see Placement.
  std::uint32_t rank : 11;      ///< That holds the expert.
  std::uint32_t filled : 1;     ///< The id was not -1. Otherwise all is 0.
  std::uint32_t lead : 1;   ///< The token's highest slot on this rank. It stands for the others on the link.
  std::uint32_t alone : 1;  ///< The token's only slot on this rank.
  std::uint32_t twin : 1;   ///< Another slot names the same expert, and shares its row.
  std::uint32_t superseded : 1;  ///< A higher slot is such a twin.
  std::uint32_t unused : 2;      ///< Named, so that it is 0 under a checksum.
};

/// A slot on the rank that owns its token.
struct alignas(16) Slot : Choice {
  std::int32_t rank_index;    ///< Earlier tokens of this owner that go to the same rank.
  std::int32_t expert_index;  ///< Earlier tokens of this owner that go to the same expert.
  float weight;
};
static_assert(sizeof(Slot) == 16 && kMaxExperts <= 1 << 14 && kMaxRanks <= 1 << 11);

/// Where a received token came from.
struct alignas(16) Source {
  std::int32_t rank;
  std::int32_t token;
  std::int16_t lead;        ///< The index of its lead slot.
  std::int16_t alone;       ///< 1 if that is its only slot here.
  std::int32_t node_index;  ///< Across nodes: earlier tokens of its source that go to this node.
};
static_assert(kMaxTopK <= INT16_MAX);

struct alignas(16) RoutingHead {
  std::uint32_t epoch;        ///< Of the dispatch that made the handle, so that ranks can compare handles.
  std::uint32_t fingerprint;  ///< Of the rank and the RoutingShape; 0 if that dispatch failed.
  std::int32_t most_tokens;   ///< Sent by any rank.
  std::int32_t rows;          ///< That the layout takes up here.
  std::int32_t buffer;        ///< The zero-copy buffer that the dispatch filled, or -1.
  std::uint32_t checksum;     ///< Of this head, and of the number of received tokens.
};

/// Pointers into a handle. RoutingOffsets describes the public ones.
struct Routing {
  RoutingHead* head = nullptr;
  std::int32_t* counts = nullptr;
  std::int32_t* offsets = nullptr;
  std::int32_t* rank_starts = nullptr;
  std::int32_t* rank_bases = nullptr;  ///< [ranks]: where this rank's tokens start there; -1 if masked.
  Slot* slots = nullptr;               ///< [tokens, top_k]
  /// [tokens, top_k]: a slot's row on its rank. Null if the dispatch had the rank layout.
  std::int32_t* remote_rows = nullptr;
  /// Of each slot, then of each rank, then of each local expert; see checksums.hpp.
  std::uint32_t* sent_checksums = nullptr;

  Source* sources = nullptr;
  std::int32_t* slot_rows = nullptr;
  float* weights = nullptr;
  /// The end of the received tokens' checksums. They run backwards, so that they stay in place when the
  /// vector's other arrays are cut down to fewer tokens.
  std::uint32_t* received_checksums = nullptr;

  std::uint32_t fingerprint = 0;
};

/// What a rank's tokens before a given one send to a node.
struct alignas(8) NodeCounts {
  std::int32_t tokens;
  std::int32_t home_rows;  ///< The rows that come back with the reduction at home.

  MOEFERRY_HD NodeCounts operator+(NodeCounts other) const {
    return {tokens + other.tokens, home_rows + other.home_rows};
  }
};

/// A filled slot among those of its token that point to the same node.
struct alignas(4) NodeSlot {
  /// Of its home row, counted from the highest slot. Slots that share a row on their rank share that too.
  std::int16_t index;
  std::int16_t highest;  ///< 1 if it is the highest of them.
};

/// All 0 unless the slot points to the carrier's node.
struct CarriedSlot {
  std::uint32_t has_home_row : 1;  ///< No higher slot shares that row.
  std::uint32_t lead : 1;          ///< On its rank.
  std::uint32_t alone : 1;         ///< There.
  std::uint32_t rail : 10;         ///< Of its rank.
  std::uint32_t index : 19;        ///< As in NodeSlot.
};

/// What a carrier keeps of a token, to sum it for its owner. Its top-k slots follow it.
struct Carried {
  std::int32_t token;     ///< INT32_MAX past the last one.
  Range home_rows;        ///< Its own, among those that all of its source's tokens have on this node.
  std::int32_t received;  ///< Its place among the tokens that the carrier itself receives, or -1.
  std::uint32_t checksum;

  MOEFERRY_HD CarriedSlot* slots() { return reinterpret_cast<CarriedSlot*>(this + 1); }
  MOEFERRY_HD const CarriedSlot* slots() const { return reinterpret_cast<const CarriedSlot*>(this + 1); }
  MOEFERRY_HD static constexpr std::int64_t words(int top_k) { return 5 + top_k; }
};
static_assert(sizeof(Carried) == 4 * Carried::words(0) && sizeof(CarriedSlot) == 4);

/// Pointers to what a handle also holds across nodes.
struct NodeRouting {
  NodeCounts* reach = nullptr;               ///< [nodes, tokens + 1]
  NodeSlot* node_slots = nullptr;            ///< [tokens, top_k]
  std::uint32_t* reach_checksums = nullptr;  ///< [tokens]: of what the two arrays above say about a token.
  std::int32_t* carried_words = nullptr;
  int carried_boxes = 0;
  int carried_tokens = 0;  ///< That each box has room for.

  MOEFERRY_HD NodeCounts* reach_of(int node, int tokens) const {
    return reach + std::int64_t{node} * (tokens + 1);
  }
  MOEFERRY_HD Carried* carried(int box, int index, int top_k) const {
    return reinterpret_cast<Carried*>(carried_words +
                                      (std::int64_t{box} * carried_tokens + index) * Carried::words(top_k));
  }
};

/// Where Routing::slots lies in a handle's `sent`, in 4-byte words.
std::int64_t offset_of_slots(const RoutingShape& shape);

/// `handle.received` may still be empty. Its fingerprint fits only the arrays that were made on `rank`.
Routing routing_of(const Handle& handle, int rank);
NodeRouting node_routing_of(const Handle& handle);

}  // namespace moeferry
