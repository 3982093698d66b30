#pragma once

// The contents of a handle's two arrays.

#include <cstdint>

#include "moeferry/calls.hpp"

namespace moeferry {

/// One of a token's top-k choices, on the rank that owns the token. The same bytes, with the token's index in
/// place of `rank_index`, are the *record* that tells a receiver about the token.
struct alignas(16) Slot {
  std::uint32_t position : 14;  ///< Of the expert; see Placement.
  std::uint32_t rank : 11;
  std::uint32_t filled : 1;
  std::uint32_t lead : 1;   ///< The token's highest slot on this rank. It stands for the others on the link.
  std::uint32_t alone : 1;  ///< The token's only slot on this rank.
  std::uint32_t twin : 1;   ///< Another slot names the same expert, and shares its row.
  std::int32_t rank_index;  ///< Earlier tokens of this owner that go to the same rank.
  std::int32_t expert_index;  ///< Earlier tokens of this owner that go to the same expert.
  float weight;
};
static_assert(sizeof(Slot) == 16 && kMaxExperts <= 1 << 14 && kMaxRanks <= 1 << 11);

/// Where a received token came from.
struct alignas(16) Source {
  std::int32_t rank;
  std::int32_t token;
  std::int32_t lead;  ///< The index of its lead slot.
  std::int32_t alone;
};

struct alignas(16) RoutingHead {
  std::uint32_t call;         ///< The dispatch that made the handle, so that ranks can compare handles.
  std::uint32_t fingerprint;  ///< Of the RoutingShape; 0 if that dispatch failed.
  std::int32_t most_tokens;   ///< Sent by any rank.
  std::int32_t rows;          ///< That the layout takes up here.
};

/// Pointers into a handle. RoutingOffsets describes the public ones.
struct Routing {
  RoutingHead* head = nullptr;
  std::int32_t* counts = nullptr;
  std::int32_t* offsets = nullptr;
  std::int32_t* rank_starts = nullptr;
  std::int32_t* rank_bases = nullptr;  ///< [ranks]: where this rank's tokens start there; -1 if masked.
  Slot* slots = nullptr;               ///< [tokens, top_k]
  std::int32_t* remote_rows =
      nullptr;  ///< [tokens, top_k]: a slot's row on its rank. Not in the rank layout.

  Source* sources = nullptr;
  std::int32_t* slot_rows = nullptr;
  float* weights = nullptr;

  std::uint32_t fingerprint = 0;
};

/// `handle.received` may still be empty.
Routing routing_of(const Handle& handle);

}  // namespace moeferry
