#pragma once

// Shares out received tokens among the blocks. Consecutive items come from different ranks, which keeps every
// link busy. A token always falls to the same block, so a block can use what it wrote about it without a
// barrier among blocks.

#include "protocol/block.hpp"

namespace moeferry {

struct Received {
  bool wanted;
  int rank;
  int index;  ///< Among that rank's tokens here.
  int row;    ///< In the rank layout.
};

template <class Team>
class Window {
 public:
  /// `indices_of(q)` is the Range of rank q's tokens to cover. Only one Window of a block is usable at a
  /// time.
  template <class IndicesOf>
  MOEFERRY_HD Window(const Block<Team>& block, IndicesOf&& indices_of) : b_(block) {
    const Divisor& blocks = b_.call.fabric.by_blocks;
    b_.team.sync();
    b_.each(b_.ranks(), [&](int q) {
      const Range indices = indices_of(q);
      // Staggers the ranks, so that their first tokens fall to different blocks.
      const int stagger = larger(b_.call.fabric.by_ranks.divide(blocks.value()), 1);
      const int owner = blocks.remainder(indices.begin + q * stagger);
      const int me = b_.team.block();
      const int first = indices.begin + (me >= owner ? me - owner : me + blocks.value() - owner);
      b_.peer(q).first = first;
      b_.peer(q).mine = first < indices.end ? blocks.divide(indices.end - first - 1) + 1 : 0;
    });
    b_.team.sync();
    int most = 0;
    MOEFERRY_UNROLL(2)
    for (int q = 0; q < b_.ranks(); ++q) {
      most = larger(most, b_.peer(q).mine);
      busy += b_.peer(q).mine;
    }
    items = busy <= kFewTokens ? busy : most * b_.ranks();
  }

  MOEFERRY_HD Received locate(int item) const {
    int turn = item;
    int q = 0;
    if (busy <= kFewTokens) {
      while (turn >= b_.peer(q).mine) turn -= b_.peer(q++).mine;
    } else {
      turn = b_.call.fabric.by_ranks.divide(item);
      q = item - turn * b_.ranks() + b_.rank();
      if (q >= b_.ranks()) q -= b_.ranks();
    }
    const Peer& peer = b_.peer(q);
    const int index = peer.first + turn * b_.team.blocks();
    return {turn < peer.mine, q, index, peer.start + index};
  }

  int items = 0;
  int busy = 0;

 private:
  /// So few are all in flight at once, and are numbered without gaps.
  static constexpr int kFewTokens = 16;

  const Block<Team>& b_;
};

/// The indices of those tokens received from `rank` that it numbers within `tokens`.
template <class Team>
MOEFERRY_HD Range indices_within(const Block<Team>& b, int rank, Range tokens) {
  const Peer& peer = b.peer(rank);
  const auto count_below = [&](int token) {
    if (token == 0) return 0;
    if (token >= b.state().most_tokens) return peer.count;
    return partition_point(
        peer.count, [&](int index) { return b.call.routing.sources[peer.start + index].token < token; });
  };
  return {count_below(tokens.begin), count_below(tokens.end)};
}

/// The part of [0, count) that falls in a round of `per_round`.
MOEFERRY_HD Range round_of(int round, int per_round, int count) {
  const auto first = static_cast<int>(smaller<std::int64_t>(std::int64_t{round} * per_round, count));
  return {first, first + smaller(per_round, count - first)};
}

}  // namespace moeferry
