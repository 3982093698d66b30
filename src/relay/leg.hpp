#pragma once

// Across nodes a call runs in *legs*, with shipments of the hop in between:
//
//   greet -> greetings -> meet -> pack 0 -> parcels 0 -> unpack 0, pack 2 -> ...
//                                    pack 1 -> parcels 1 -> unpack 1, pack 3 -> ...
//
// Round r covers every source's tokens from r * round_tokens on.

#include <cstdint>

#include "core/hop.hpp"
#include "core/links.hpp"
#include "protocol/call.hpp"

namespace moeferry {

/// A greeting tells the rows of this many rounds. Later ones are padded.
inline constexpr int kCountedRounds = 256;

/// What a source tells each other node first. Its size is fixed, so it arrives whatever the ranks disagree
/// about. The source's counts for each rank and expert follow it.
struct Greeting {
  ParcelHead head;
  Word number;  ///< Of the call.
  Word unused;
  std::uint32_t header[kHeaderWords];
  std::int32_t round_rows[kCountedRounds];  ///< Between the source and this node.
};

/// The most experts of a call, given those of the exchange.
constexpr int greeted_experts(int exchange_experts) { return larger(exchange_experts, 1024); }

constexpr int greeting_bytes(int ranks, int exchange_experts) {
  return round_up(static_cast<int>(sizeof(Greeting)) + 4 * (ranks + greeted_experts(exchange_experts)), 16);
}

/// Follows a dispatched row and its scales in a parcel. The token's slots follow it in turn, each with its
/// final row in place of `expert_index`.
struct alignas(16) Label {
  std::int32_t token;
  std::int32_t slots_before;  ///< See NodeCounts.
};

MOEFERRY_HD constexpr int label_bytes(int top_k) {
  return static_cast<int>(sizeof(Label) + sizeof(Slot) * top_k);
}

/// The rows of each box in each counted round, in memory that the host can read once the ranks have met.
struct RoundRows {
  std::int32_t as_source[kCountedRounds];
  std::int32_t as_carrier[kCountedRounds];
};

/// With its Call, the argument of a kernel.
struct Leg {
  enum class Kind { kGreet, kMeet, kMove };

  Kind kind = Kind::kGreet;
  int index = 0;  ///< Within the call.
  bool last = false;
  /// kMove: the rounds that it deals with, in this order, or -1.
  int unpacks = -1;
  int packs = -1;
  int rounds = 0;
  /// What the hop sends of each parcel that this leg packs, or 0 for the bytes in use.
  std::int64_t padded_bytes = 0;
  /// A rank that does not wait on the host queues parcels that cannot be called back.
  bool hop_strands = false;
  /// Monitor::stranded when the hop last resumed. A graph keeps the old value, and the old connection.
  Word generation = 0;

  int node = 0;
  int nodes = 0;
  ParcelLayout parcels;
  NodeRouting routing;
  /// Combine: where a node's ranks leave their terms for a carrier. Parcels go by Call::staged_stride.
  int landing_stride = 0;

  // Filled in by the back end.
  const Location* locations = nullptr;
  RoundRows* round_rows = nullptr;
};

}  // namespace moeferry
