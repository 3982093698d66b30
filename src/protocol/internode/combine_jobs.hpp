#pragma once

// The places and the job that a combine needs across nodes, beside those of common/terms.hpp.

#include "protocol/common/terms.hpp"
#include "protocol/internode/chunks.hpp"

namespace moeferry {

/// Whether a carrier pulls its terms from their holders' stages. Otherwise those push them to its own.
template <class Block>
MOEFERRY_HD bool carriers_pull(const Block& b) {
  return !Block::kTrip && b.call.stage_path == Path::kSenderStage;
}

/// Where the terms of one round wait for their carriers: in the stage of the carrier or of their holder,
/// as CombineParams::stage_path says. Either has a part for each source. It is the `Place` of SendTerms.
template <class Block>
class CarrierLanding {
 public:
  MOEFERRY_HD explicit CarrierLanding(const Block& block)
      : tokens(tokens_of_round(block.call, block.call.step.packs, block.state().most_tokens)),
        b_(block),
        step_(block.call.step) {}

  /// A carrier reads its own terms from `x`, unless it must first add several of them.
  MOEFERRY_HD bool in_place(int owner, int holder, bool alone) const {
    return b_.location(owner).carrier == holder && (alone || b_.call.at_home || !b_.call.by_expert());
  }

  MOEFERRY_HD std::byte* row(int owner, int token, int k, int holder) const {
    return row_from_rail(owner, token, k, b_.location(holder).rail);
  }

  /// With its carrier, a token has a row for each slot, or for each rank of the node if those are fewer. With
  /// a holder it has one.
  MOEFERRY_HD std::byte* row_from_rail(int owner, int token, int k, int rail) const {
    const CombineParams& call = b_.call;
    const Location where = b_.location(owner);
    const bool with_holder = carriers_pull(b_);
    std::int64_t index =
        std::int64_t{with_holder ? owner : where.box} * call.round_tokens + token - tokens.begin;
    if (!with_holder) {
      const int width = call.staged_width;
      index = index * width + (width == call.top_k ? k : min(rail, width - 1));
    }
    const int keeper = with_holder ? b_.location(min(rail, b_.ranks() - 1)).on_rail : where.carrier;
    return b_.grid.arena(keeper) + b_.layout().stage() + index * call.term_stride;
  }

  Range tokens;

 private:
  const Block& b_;
  const Step& step_;
};

/// The carrier's reduce job. It sums the terms of each carried token into one row of the owner's chunk. With
/// the reduction at home it packs each of the token's home rows instead.
template <class Block>
class PackTerms : public JobSize {
 public:
  struct Item {
    bool wanted;
    int owner;
    const Carried* token;
    int only_slot;  ///< Or -1 for all.
    std::byte* to;
  };

  MOEFERRY_HD PackTerms(const Block& block, const CarrierLanding<Block>& landing)
      : format{.dtype = block.call.format.dtype,
               .weighted = block.call.weighted && !block.call.at_home,
               .round_terms = block.call.weighted && !block.call.at_home,
               .encode = block.call.fp8_wire},
        columns{0, block.call.hidden},
        b_(block),
        step_(block.call.step),
        landing_(landing),
        rail_(b_.location(block.rank()).rail),
        items_per_token_(block.call.at_home ? block.call.top_k : 1),
        share_(block, [&](int q) { return open_chunk(q); }) {
    items = share_.items * items_per_token_;
    busy = share_.busy;
    width = b_.call.at_home ? 1 : b_.call.top_k;
  }

  MOEFERRY_HD Item locate(int item) const {
    const CombineParams& call = b_.call;
    const int k = call.at_home ? item % items_per_token_ : -1;
    const Received entry = share_.locate(k < 0 ? item : item / items_per_token_);
    if (!entry.wanted) return {};
    const int box = b_.location(entry.rank).box;
    const Carried* token = step_.routing.carried(box, entry.index, call.top_k);
    if (k >= 0 && !token->slots()[k].has_home_row) return {};
    const int row =
        (k < 0 ? entry.index : token->home_rows.begin + static_cast<int>(token->slots()[k].index)) -
        b_.chunk_rows(entry.rank).begin;
    if (!is_below(row, b_.chunk_rows(entry.rank).size()) ||
        !is_below(token->token - landing_.tokens.begin, landing_.tokens.size()))
      return {};
    const std::int64_t chunk =
        entry.rank == b_.rank() ? own_sums(b_, step_.packs) : outbox(b_, step_.packs, box);
    return {true, entry.rank, token, k, chunk_row(call, own_arena(b_, chunk), row).data};
  }

  MOEFERRY_HD Term term(const Item& item, int index) const {
    const int k = item.only_slot < 0 ? index : item.only_slot;
    const CarriedSlot slot = item.token->slots()[k];
    if (!b_.call.by_slot() && !slot.lead) return {};
    if (slot.rail == rail_ && landing_.in_place(item.owner, b_.rank(), slot.alone)) {
      const int received = item.token->received;
      if (!is_below(received, b_.call.by_expert() ? b_.call.max_received : b_.call.rows)) return {};
      return b_.call.by_expert() ? held_term(b_.call, received, k) : Term{b_.call.x.at(received)};
    }
    return {landing_.row_from_rail(item.owner, item.token->token, k, slot.rail)};
  }

  SumFormat format;
  Range columns;

 private:
  /// Finds the carried tokens of `owner` in this round, and notes the rows that they make.
  MOEFERRY_HD Range open_chunk(int owner) const {
    const Location where = b_.location(owner);
    if (where.carrier != b_.rank()) return {0, 0};
    const auto carried = [&](int index) { return step_.routing.carried(where.box, index, b_.call.top_k); };
    const auto count_below = [&](int token) {
      if (token == 0) return 0;
      return partition_point(step_.routing.carried_tokens,
                             [&](int index) { return carried(index)->token < token; });
    };
    const Range indices{count_below(landing_.tokens.begin), count_below(landing_.tokens.end)};
    Range rows = indices;
    if (b_.call.at_home && indices.size() > 0)
      rows = {carried(indices.begin)->home_rows.begin, carried(indices.end - 1)->home_rows.end};
    rows.end =
        rows.begin + static_cast<int>(min<unsigned>(rows.size(), b_.call.round_tokens * b_.call.chunk_width));
    b_.chunk_rows(owner) = rows;
    if (b_.is_leader() && owner != b_.rank()) write_chunk_head(b_, where.box, rows, true);
    return indices;
  }

  const Block& b_;
  const Step& step_;
  const CarrierLanding<Block>& landing_;
  unsigned rail_;
  int items_per_token_;
  BlockShare<Block> share_;
};

/// The rows that have come home in one round, in a chunk from each node. It is the `Place` of SumTerms.
template <class Block>
class ArrivedTerms {
 public:
  MOEFERRY_HD explicit ArrivedTerms(const Block& block)
      : tokens(tokens_of_round(block.call, block.call.step.unpacks, block.call.tokens)),
        b_(block),
        step_(block.call.step) {}

  MOEFERRY_HD bool has_unweighted_rows() const { return b_.call.by_slot(); }

  /// A node's row takes the place in the sum of the token's highest slot on that node.
  MOEFERRY_HD Term term(int token, int k) const {
    const CombineParams& call = b_.call;
    const Slot slot = call.routing.slots[token * call.top_k + k];
    if (!slot.filled || (call.rows_once && slot.superseded) || b_.peer(slot.rank).left_out()) return {};
    const NodeSlot on_node = step_.routing.node_slots[token * call.top_k + k];
    if (!call.by_slot() && !(call.at_home ? slot.lead : on_node.highest)) return {};
    const int node = b_.location(slot.rank).node;
    const int row = rows_before(b_.call, node, token) - rows_before(b_.call, node, tokens.begin) +
                    (call.at_home ? on_node.index : 0);
    const std::int64_t chunk =
        node == step_.node ? own_sums(b_, step_.unpacks) : inbox(b_, step_.unpacks, node);
    return {chunk_row(call, own_arena(b_, chunk), row).data,
            call.by_slot() ? call.weight_of(token, k, slot) : 1.0F, call.fp8_wire};
  }

  Range tokens;

 private:
  const Block& b_;
  const Step& step_;
};

}  // namespace moeferry
