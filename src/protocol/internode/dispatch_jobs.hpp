#pragma once

// The two scatter jobs of a dispatch across nodes; see common/rows.hpp.

#include "protocol/common/delivery.hpp"
#include "protocol/internode/chunks.hpp"

namespace moeferry {

MOEFERRY_HD Label* label_of(const RowParams& call, const Row& row) {
  return reinterpret_cast<Label*>(row.data + call.staged_stride - label_bytes(call.top_k));
}

/// Copies this block's part of a round's tokens into the chunk of each node that they go to, this one
/// included.
template <class Block>
class PackRows : public JobSize {
 public:
  struct Item {
    bool wanted;
    int token;
  };

  MOEFERRY_HD explicit PackRows(const Block& block)
      : format(block.call.format),
        b_(block),
        step_(block.call.step),
        round_(tokens_of_round(block.call, step_.packs, block.call.tokens)),
        mine_(block.my_part(round_)) {
    items = busy = mine_.size();
    width = step_.nodes;
  }

  MOEFERRY_HD Item locate(int item) const { return {true, mine_.begin + item}; }
  MOEFERRY_HD Copy copy(Item item, int node) const {
    return {b_.call.x.row(item.token), packed_row(item.token, node)};
  }

  MOEFERRY_HD void write_labels() const {
    const DispatchParams& call = b_.call;
    b_.template each_slot<kFourthQuarter>(mine_.size(), [&](int i, int k) {
      const int token = mine_.begin + i;
      const Slot slot = call.routing.slots[token * call.top_k + k];
      int final_row = slot.expert_index;
      if (!Block::kTrip && call.by_expert()) final_row = call.routing.remote_rows[token * call.top_k + k];
      MOEFERRY_UNROLL(1)
      for (int node = 0; node < step_.nodes; ++node) {
        const Row row = packed_row(token, node);
        if (!row.data) continue;
        Label* label = label_of(call, row);
        if (k == 0) *label = {token, step_.routing.reach_of(node, call.tokens)[token].home_rows};
        label->slots()[k] = {slot, slot.rank_index, final_row, slot.weight};
      }
    });
  }

  MOEFERRY_HD void write_chunk_heads() const {
    b_.each(step_.nodes, [&](int node) {
      write_chunk_head(b_, node, {before(node, round_.begin), before(node, round_.end)}, node != step_.node);
    });
  }

  CopyFormat format;

 private:
  MOEFERRY_HD int before(int node, int token) const { return rows_before(b_.call, node, token); }

  /// Null if the token does not go to that node.
  MOEFERRY_HD Row packed_row(int token, int node) const {
    const int index = before(node, token);
    if (before(node, token + 1) == index) return {};
    return chunk_row(b_.call, own_arena(b_, outbox(b_, step_.packs, node)),
                     index - before(node, round_.begin));
  }

  const Block& b_;
  const Step& step_;
  Range round_;
  Range mine_;
};

/// The chunk of `source` that this step unpacks: in its carrier's inbox, or for a source of this node in its
/// own outbox.
template <class Block>
MOEFERRY_HD std::byte* arrived_chunk(const Block& b, int source) {
  const Step& step = b.call.step;
  const Location where = b.location(source);
  return b.grid.arena(where.carrier) +
         (where.node == step.node ? outbox(b, step.unpacks, step.node) : inbox(b, step.unpacks, where.box));
}

/// Copies this block's share of the round's received tokens from those chunks to their final rows. Where a
/// step copies behind, its local kernel takes them on from their lead rows.
template <class Block>
class PullRows : public JobSize {
 public:
  using Item = Delivery;

  MOEFERRY_HD explicit PullRows(const Block& block)
      : format(delivered_format(block.call)), b_(block), share_(block, [&](int q) {
          return indices_within(
              block, q, tokens_of_round(block.call, block.call.step.unpacks, block.state().most_tokens));
        }) {
    items = share_.items;
    busy = share_.busy;
    width = width_of(b_.call, copies());
  }

  MOEFERRY_HD Item locate(int item) const {
    const Received token = share_.locate(item);
    if (!token.wanted) return {};
    return Delivery::of(b_.call, copies(), token.row, [&](const Source& source) {
      const Range rows = b_.chunk_rows(token.rank);
      const int index = source.node_index - rows.begin;
      return is_below(index, rows.size()) ? chunk_row(b_.call, arrived_chunk(b_, token.rank), index) : Row{};
    });
  }

  MOEFERRY_HD Copy copy(const Item& item, int k) const { return item.copy(b_.call, k); }
  MOEFERRY_HD Weighing weighing(const Item& item, int k) const { return item.weighing(b_.call, k); }

  CopyFormat format;

 private:
  MOEFERRY_HD Copies copies() const {
    if (Block::kTrip || !b_.call.copies_behind) return Copies::kToAllRows;
    return b_.call.step.has_link_work() ? Copies::kToLeadRow : Copies::kFromLeadRow;
  }

  const Block& b_;
  BlockShare<Block> share_;
};

}  // namespace moeferry
