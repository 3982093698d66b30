#pragma once

// The nodes' part of the routing plan. A rank's *reach* into a node is, for each of its tokens, how many
// earlier tokens go to that node, and how many rows they bring back with the reduction at home. That gives a
// token its row in a chunk.

#include "protocol/internode/run.hpp"

namespace moeferry {

template <class Block>
class ReachPlanner {
 public:
  MOEFERRY_HD ReachPlanner(const Block& block, int node)
      : b_(block), call_(block.call), step_(block.call.step), node_(node) {}

  /// Plans `tokens` as if there were none before them, and returns their sums. Every thread of the block
  /// calls this. It ends with a barrier.
  MOEFERRY_HD NodeCounts run(Range tokens) const {
    if (b_.is_first_thread() && tokens.begin == 0) step_.routing.reach_of(node_, call_.tokens)[0] = {};
    const int room = (b_.scratch().bytes - b_.grid.threads() * static_cast<int>(sizeof(NodeCounts))) / 4;
    const int tile = room / (call_.top_k + 1);
    NodeCounts before{};
    b_.grid.sync_block();
    MOEFERRY_UNROLL(1)
    for (int first = tokens.begin; first < tokens.end; first += tile)
      before = plan_tile({first, first + min(tile, tokens.end - first)}, before);
    return before;
  }

 private:
  /// The slots' keys go to the scratch first, so that no thread waits for one load after another. Then
  /// each takes a run of tokens.
  MOEFERRY_HD NodeCounts plan_tile(Range tile, NodeCounts before) const {
    auto* sums = reinterpret_cast<NodeCounts*>(b_.scratch().data);
    auto* rows = reinterpret_cast<int*>(sums + b_.grid.threads());
    int* keys = rows + tile.size();
    b_.each_slot(tile.size(), [&](int i, int k) { keys[k * tile.size() + i] = row_key(tile.begin + i, k); });
    b_.grid.sync_block();

    const int thread = b_.grid.thread();
    const int length = ceil_div(tile.size(), b_.grid.threads());
    const Range mine{min(thread * length, tile.size()), min((thread + 1) * length, tile.size())};
    NodeCounts sum{};
    MOEFERRY_UNROLL(1)
    for (int i = mine.begin; i < mine.end; ++i) {
      rows[i] = number_home_rows(tile.begin + i, keys + i, tile.size());
      sum = sum + counts_of(rows[i]);
    }
    sums[thread] = sum;
    b_.grid.sync_block();

    NodeCounts after = before;
    MOEFERRY_UNROLL(8)
    for (int other = 0; other < ceil_div(tile.size(), length); ++other) {
      if (other == thread) before = after;
      after = after + sums[other];
    }
    NodeCounts* reach = step_.routing.reach_of(node_, call_.tokens) + tile.begin;
    MOEFERRY_UNROLL(1)
    for (int i = mine.begin; i < mine.end; ++i) reach[i + 1] = before = before + counts_of(rows[i]);
    b_.grid.sync_block();
    return after;
  }

  MOEFERRY_HD static NodeCounts counts_of(int home_rows) { return {home_rows > 0 ? 1 : 0, home_rows}; }

  /// Numbers the token's home rows on the node, and returns their count. A slot has one unless a higher slot
  /// shares its row on their rank. Looking for that takes quadratic time, so each of many slots has its own.
  MOEFERRY_HD int number_home_rows(int token, const int* keys, int stride) const {
    NodeSlot* slots = step_.routing.node_slots + token * call_.top_k;
    int count = 0;
    std::uint32_t has_row = 0;  // A bit for each slot, from the highest down.
    MOEFERRY_UNROLL(1)
    for (int k = call_.top_k - 1; k >= 0; --k) {
      const int key = keys[k * stride];
      if (key < 0) continue;
      int index = call_.has_many_slots() ? count : 0;
      MOEFERRY_UNROLL(1)
      for (std::uint32_t left = has_row; left != 0; left &= left - 1, ++index) {
        const int nth = count_bits(~left & (left - 1));
        if (keys[(call_.top_k - 1 - nth) * stride] == key) break;
      }
      slots[k] = {static_cast<std::int16_t>(index), static_cast<std::int16_t>(count == 0)};
      if (index < count) continue;
      if (!call_.has_many_slots()) has_row |= 1U << (call_.top_k - 1 - k);
      ++count;
    }
    return count;
  }

  /// Equal for slots that share a row, and -1 for those that do not point to the node.
  MOEFERRY_HD int row_key(int token, int k) const {
    const std::int64_t id = call_.id(token, k);
    if (!call_.is_expert(id)) return -1;
    const int rank = call_.placement.rank_of(static_cast<int>(id));
    if (b_.location(rank).node != node_) return -1;
    return call_.by_expert() ? static_cast<int>(id) : rank;
  }

  const Block& b_;
  const DispatchParams& call_;
  const Step& step_;
  int node_;
};

/// Each block plans the nodes whose messages it writes. For a large batch and few nodes, several blocks share
/// each node instead. False if a wait gave up.
template <class Block>
MOEFERRY_HD bool plan_reach(const Block& b) {
  const DispatchParams& call = b.call;
  const Step& step = b.call.step;
  const int block = b.grid.block();
  const int log_parts = call.small_batch() ? 0 : floor_log2(max(b.grid.blocks() / step.nodes, 1));
  const int first_node = block >> log_parts;
  const int part = block - (first_node << log_parts);
  const Range tokens = Range{0, call.tokens}.part_of_power(part, log_parts);
  NodeCounts sums{};
  MOEFERRY_UNROLL(1)
  for (int node = first_node; node < step.nodes; node += b.grid.blocks())
    sums = ReachPlanner(b, node).run(tokens);
  if (log_parts == 0) return true;

  const bool has_part = first_node < step.nodes;
  NodeCounts* reach = step.routing.reach_of(has_part ? first_node : 0, call.tokens);
  NodeCounts* tallies = b.local().reach_tallies;
  if (b.is_first_thread()) tallies[block] = sums;
  if (!sync_blocks(b, kReachCounted)) return false;
  NodeCounts before{};
  MOEFERRY_UNROLL(4)
  for (int other = block - part; has_part && other < block; ++other) before = before + tallies[other];
  b.each(has_part ? tokens.size() : 0,
         [&](int i) { reach[tokens.begin + i + 1] = reach[tokens.begin + i + 1] + before; });
  return sync_blocks(b, kReachPlanned);
}

}  // namespace moeferry
