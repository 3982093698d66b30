#pragma once

// The two jobs of a combine, on one node and across nodes alike; see rows.hpp. A *term* is a row that is
// added to a token. Its *holder* is the rank of its expert, and its *owner* the rank of the token. A `Place`
// says where terms wait between the two jobs:
//
//   tokens                         the tokens of each owner in this round
//   in_place(owner, holder, alone) whether the owner reads a term from the holder's `x`, so that none is sent
//   row(owner, token, k, holder)   where a holder puts a term
//   term(token, k)                 what slot k adds to one of this rank's tokens
//   has_unweighted_rows()          whether any of those terms still needs its weight

#include "protocol/common/block_share.hpp"
#include "protocol/common/checksums.hpp"

namespace moeferry {

/// In the expert layouts: the row of `x` that slot k of a received token adds.
MOEFERRY_HD Term held_term(const CombineParams& call, int received, int k) {
  const int row = call.routing.slot_rows[received * call.top_k + k];
  const float weight = call.slot_weights[received * call.top_k + k];
  // Twins share a row. With the reduction at home, the owner leaves out the superseded ones instead.
  const bool superseded = call.rows_once && !call.by_slot() && is_superseded(call, received, k);
  if (!is_below(row, call.rows) || superseded) return {};
  return {call.x.at(row), weight};
}

/// Pushes this rank's terms to their Place. It is a scatter job if they are rows of `x` as they stand, and a
/// reduce job if they must be weighted, summed or encoded first.
template <class Block, class Place, class Format>
class SendTerms : public JobSize {
 public:
  struct Item {
    bool wanted;
    int row;
    int owner;
    int token;
    int only_slot;  ///< Or -1 for all.
    std::byte* to;
  };

  MOEFERRY_HD SendTerms(const Block& block, const Place& landing, const Format& term_format,
                        int items_per_token)
      : format(term_format),
        columns{0, block.call.hidden},
        b_(block),
        landing_(landing),
        share_(block,
               [&](int q) {
                 const bool none = landing.in_place(q, block.rank(), false);
                 return none ? Range{0, 0} : indices_within(block, q, landing.tokens);
               }),
        items_per_token_(items_per_token) {
    items = share_.items * items_per_token;
    busy = share_.busy;
    width = b_.call.x_by_expert() && items_per_token == 1 ? b_.call.top_k : 1;
    uneven = !b_.call.by_slot() && has_many_rows_on_a_rank(width, b_.ranks());
  }

  MOEFERRY_HD Item locate(int item) const {
    const CombineParams& call = b_.call;
    const int k = items_per_token_ == 1 ? -1 : item % items_per_token_;
    const Received token = share_.locate(k < 0 ? item : item / items_per_token_);
    if (!token.wanted || (k >= 0 && call.routing.slot_rows[token.row * call.top_k + k] < 0)) return {};
    const Source source = call.routing.sources[token.row];
    if (landing_.in_place(token.rank, b_.rank(), source.alone != 0)) return {};
    if (!is_below(source.token - landing_.tokens.begin, landing_.tokens.size())) return {};
    if (!is_below(source.lead, call.top_k)) return {};
    std::byte* to = landing_.row(token.rank, source.token, k < 0 ? source.lead : k, b_.rank());
    return {true, token.row, token.rank, source.token, k, to};
  }

  MOEFERRY_HD Term term(const Item& item, int index) const {
    if (!b_.call.x_by_expert()) return {b_.call.x.at(item.row)};
    return held_term(b_.call, item.row, item.only_slot < 0 ? index : item.only_slot);
  }

  MOEFERRY_HD Copy copy(const Item& item, int k) const {
    auto* from = const_cast<std::byte*>(term(item, k).data);
    if (!from) return {};
    return {{from}, {b_.call.by_slot() ? landing_.row(item.owner, item.token, k, b_.rank()) : item.to}};
  }

  Format format;
  Range columns;

 private:
  const Block& b_;
  const Place& landing_;
  BlockShare<Block> share_;
  int items_per_token_;
};

template <class Block, class Place>
MOEFERRY_HD void send_terms(const Block& b, const Place& landing, bool encode) {
  const CombineParams& call = b.call;
  if (!encode && (call.by_slot() || !call.x_by_expert())) {
    b.grid.scatter(SendTerms(b, landing, CopyFormat{.bytes = call.format.bytes}, 1), b.scratch());
    return;
  }
  const SumFormat format{
      .dtype = call.format.dtype, .weighted = call.weighted && !call.by_slot(), .encode = encode};
  b.grid.reduce(SendTerms(b, landing, format, call.by_slot() ? call.top_k : 1), b.scratch());
}

/// Adds up this rank's tokens: the biases, then the terms in the order of their (lead) slots. `Place` says
/// where the terms of its `tokens` lie.
template <class Block, class Place>
class SumTerms : public JobSize {
 public:
  struct Item {
    bool wanted;
    int token;
    std::byte* to;
  };

  MOEFERRY_HD SumTerms(const Block& block, const Place& landing)
      : columns{0, block.call.hidden}, b_(block), landing_(landing) {
    const CombineParams& call = b_.call;

    format.dtype = call.format.dtype;
    format.to_output = true;
    format.weighted = call.weighted && landing.has_unweighted_rows();
    format.round_terms = format.weighted && !call.by_slot();
    biases_ = call.biases();
    width = biases_ + call.top_k;

    const Range all{min(landing.tokens.begin, call.tokens), min(landing.tokens.end, call.tokens)};
    Range mine = b_.my_part(all);
    if (all.size() > 0 && 2 * all.size() <= b_.grid.blocks()) {
      // Several blocks share each token, by columns.
      const int log_sharers = floor_log2(b_.grid.blocks()) - floor_log2(2 * all.size() - 1);
      const int token = b_.grid.block() >> log_sharers;
      const Range part = Range{0, ceil_div(call.hidden, kWireBlock)}.part_of_power(
          b_.grid.block() - (token << log_sharers), log_sharers);
      columns = {part.begin * kWireBlock, min(part.end * kWireBlock, call.hidden)};
      mine = {all.begin + token, all.begin + token + (token < all.size() && part.size() > 0 ? 1 : 0)};
    }
    first_ = mine.begin;
    items = busy = mine.size();
  }

  MOEFERRY_HD Item locate(int item) const { return {true, first_ + item, b_.call.out.at(first_ + item)}; }

  MOEFERRY_HD Term term(const Item& item, int index) const {
    const CombineParams& call = b_.call;
    if (index < biases_) return {index == 0 ? call.bias[0].at(item.token) : call.bias[1].at(item.token)};
    return landing_.term(item.token, index - biases_);
  }

  SumFormat format;
  Range columns;

 private:
  const Block& b_;
  const Place& landing_;
  int biases_ = 0;
  int first_ = 0;
};

}  // namespace moeferry
