#pragma once

// The node's part of the routing plan: which of a rank's tokens go to a node, as prefix sums.

#include "protocol/block.hpp"
#include "relay/leg.hpp"

namespace moeferry {

template <class Team>
class ReachPlanner {
 public:
  MOEFERRY_HD ReachPlanner(const Block<Team>& block, const Leg& leg, int node)
      : b_(block), call_(block.call), leg_(leg), node_(node) {}

  /// By a whole block, whose threads each take a run of tokens. Ends with a barrier.
  MOEFERRY_HD void run() const {
    const int thread = b_.team.thread();
    const int length = ceil_div(call_.tokens, b_.team.threads());
    const Range mine{smaller(thread * length, call_.tokens), smaller((thread + 1) * length, call_.tokens)};
    auto* sums = reinterpret_cast<NodeCounts*>(b_.scratch().data);
    NodeCounts* reach = leg_.routing.reach_of(node_, call_.tokens);

    b_.team.sync();
    NodeCounts sum{};
    MOEFERRY_UNROLL(1)
    for (int token = mine.begin; token < mine.end; ++token) {
      const int slots = number_slots(token);
      sum = reach[token + 1] = {sum.tokens + (slots > 0 ? 1 : 0), sum.slots + slots};
    }
    sums[thread] = sum;
    b_.team.sync();

    NodeCounts before{};
    MOEFERRY_UNROLL(8)
    for (int other = 0; other < (mine.size() > 0 ? thread : 0); ++other) before = before + sums[other];
    MOEFERRY_UNROLL(1)
    for (int token = mine.begin; token < mine.end; ++token) reach[token + 1] = reach[token + 1] + before;
    if (b_.is_first_thread()) reach[0] = {};
    b_.team.sync();
  }

 private:
  /// Returns how many of the token's slots point to the node.
  MOEFERRY_HD int number_slots(int token) const {
    NodeSlot* slots = leg_.routing.node_slots + token * call_.top_k;
    int count = 0;
    int last = 0;
    MOEFERRY_UNROLL(4)
    for (int k = 0; k < call_.top_k; ++k) {
      const std::int64_t id = call_.id(token, k);
      if (!call_.is_expert(id) || leg_.locations[call_.placement.rank_of(static_cast<int>(id))].node != node_)
        continue;
      slots[k] = {static_cast<std::int16_t>(count++), 0};
      last = k;
    }
    if (count > 0) slots[last] = {static_cast<std::int16_t>(count - 1), 1};
    return count;
  }

  const Block<Team>& b_;
  const Call& call_;
  const Leg& leg_;
  int node_;
};

}  // namespace moeferry
