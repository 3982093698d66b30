#pragma once

// The checksums of what a handle also holds across nodes; see protocol/common/checksums.hpp.

#include "protocol/common/handle_check.hpp"
#include "protocol/internode/step.hpp"

namespace moeferry {

/// Covers the token's prefix sums for every node, and the place of each of its slots on its node.
MOEFERRY_HD std::uint32_t checksum_of_reach(const RowParams& call, const Step& step,
                                            const Checksums& checksums, int token) {
  std::uint32_t checksum = checksums.of(token);
  MOEFERRY_UNROLL(1)
  for (int node = 0; node < step.nodes; ++node) {
    const NodeCounts* reach = step.routing.reach_of(node, call.tokens) + token;
    checksum = hash_words(checksum, reach[0].tokens, reach[0].home_rows, reach[1].tokens, reach[1].home_rows);
  }
  MOEFERRY_UNROLL(4)
  for (int index = token * call.top_k; index < (token + 1) * call.top_k; ++index) {
    const std::uint32_t place = first_word_of(step.routing.node_slots[index]);
    checksum = hash_words(checksum, call.routing.slots[index].filled ? place : 0);
  }
  return checksum;
}

/// note_carried() works out the same as it writes the entry.
MOEFERRY_HD std::uint32_t checksum_of_carried(const RowParams& call, const Checksums& checksums, int box,
                                              int index, const Carried& carried) {
  std::uint32_t checksum = checksums.of(index, box, carried.token);
  if (carried.token == INT32_MAX) return checksum;
  MOEFERRY_UNROLL(4)
  for (int k = call.top_k - 1; k >= 0; --k)
    checksum = hash_words(checksum, first_word_of(carried.slots()[k]));
  return hash_words(checksum, carried.home_rows.begin, carried.home_rows.end, carried.received);
}

template <class Block>
MOEFERRY_HD void write_reach_checksums(const Block& b) {
  const Step& step = b.call.step;
  const Checksums checksums(b.call, b.epoch);
  const Range mine = b.my_part({0, b.call.tokens});
  b.each(mine.size(), [&](int i) {
    step.routing.reach_checksums[mine.begin + i] = checksum_of_reach(b.call, step, checksums, mine.begin + i);
  });
}

/// As check_handle().
template <class Block>
MOEFERRY_HD bool check_internode_handle(const Block& b) {
  const Step& step = b.call.step;
  const RowParams& call = b.call;
  const NodeRouting& routing = step.routing;
  return check_handle(b, [&](const HandleShare<Block>& share) {
    std::uint32_t broken = share.check(call.tokens, [&](int token) {
      return routing.reach_checksums[token] ^ checksum_of_reach(call, step, share.checksums, token);
    });
    broken |= share.check(call.tokens == 0 ? step.nodes : 0, [&](int node) {
      const NodeCounts none = *routing.reach_of(node, 0);
      return static_cast<std::uint32_t>(none.tokens | none.home_rows);
    });
    const int boxes = call.op == Op::kCombine && call.starts() ? routing.carried_boxes : 0;
    return broken | share.check(boxes * routing.carried_tokens, [&](int i) {
      const int box = i / routing.carried_tokens;
      const int index = i - box * routing.carried_tokens;
      const Carried& carried = *routing.carried(box, index, call.top_k);
      return carried.checksum ^ checksum_of_carried(call, share.checksums, box, index, carried);
    });
  });
}

}  // namespace moeferry
