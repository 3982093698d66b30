#pragma once

// The two scatter jobs of a dispatch on one node; see common/rows.hpp.

#include "protocol/common/block_share.hpp"
#include "protocol/common/delivery.hpp"
#include "protocol/intranode/paths.hpp"

namespace moeferry {

template <class Block>
MOEFERRY_HD Row mailed_row(const Block& b, int receiver, int sender, int token) {
  std::byte* mailbox = b.grid.arena(receiver) + b.layout().mailbox(b.epoch);
  return staged_row(b.call, mailbox + sender * b.call.mailbox_part, token);
}

/// Sends this block's part of the rank's tokens along the call's path. Only the path through the stage has
/// later rounds.
template <class Block>
class SendRows : public JobSize {
 public:
  struct Item {
    bool wanted;
    int token;
  };

  MOEFERRY_HD SendRows(const Block& block, int round)
      : format(block.call.format), b_(block), staged_(block.call.path == Path::kSenderStage) {
    const DispatchParams& call = b_.call;
    Range tokens{0, round == 0 ? call.tokens : 0};
    if (staged_) tokens = round_of(round, call.round_tokens, call.tokens);
    round_start_ = tokens.begin;
    tokens = b_.my_part(tokens);
    first_ = tokens.begin;
    items = busy = b_.ranks() == 1 && dispatch_skips_arena_for_own_rows(call) ? 0 : tokens.size();
    width = staged_ ? 1 : call.top_k;
    format.to_output = call.path == Path::kDirect;
  }

  MOEFERRY_HD Item locate(int item) const { return {true, first_ + item}; }

  MOEFERRY_HD Copy copy(Item item, int k) const {
    const DispatchParams& call = b_.call;
    const Row from = call.x.row(item.token);
    if (staged_) {
      return {from,
              staged_row(call, b_.grid.arena(b_.rank()) + b_.layout().stage(), item.token - round_start_)};
    }
    const int index = item.token * call.top_k + k;
    const Slot slot = call.routing.slots[index];
    const int expert_row =
        call.path == Path::kDirect && call.by_expert() ? call.routing.remote_rows[index] : 0;
    const int to = slot.rank;
    if (!slot.lead || b_.peer(to).left_out()) return {};
    if (call.path == Path::kDirect) {
      const int row = call.by_expert() ? expert_row : b_.peer(to).base + slot.rank_index;
      return {from, call.out.row(row, b_.buffer_shift(to))};
    }
    if (to == b_.rank() && dispatch_skips_arena_for_own_rows(call)) return {};
    return {from, mailed_row(b_, to, b_.rank(), item.token)};
  }

  CopyFormat format;

 private:
  const Block& b_;
  bool staged_;
  int round_start_ = 0;
  int first_ = 0;
};

/// Copies this block's share of some received tokens to their final rows: from a mailbox, from a sender's
/// stage, or from their lead rows.
template <class Block>
class ReceiveRows : public JobSize {
 public:
  using Item = Delivery;

  /// `indices_of(q)` is the Range of rank q's tokens to copy, which must all be of this round.
  template <class IndicesOf>
  MOEFERRY_HD ReceiveRows(const Block& block, int round, Copies copies, IndicesOf&& indices_of)
      : format(delivered_format(block.call)),
        b_(block),
        round_(round),
        copies_(copies),
        share_(block, indices_of) {
    items = share_.items;
    busy = share_.busy;
    width = width_of(b_.call, copies);
  }

  MOEFERRY_HD Item locate(int item) const {
    const Received token = share_.locate(item);
    if (!token.wanted) return {};
    return Delivery::of(b_.call, copies_, token.row,
                        [&](const Source& source) { return sent_row(token, source); });
  }

  MOEFERRY_HD Copy copy(const Item& item, int k) const { return item.copy(b_.call, k); }
  MOEFERRY_HD Weighing weighing(const Item& item, int k) const { return item.weighing(b_.call, k); }

  CopyFormat format;

 private:
  MOEFERRY_HD Row sent_row(const Received& token, const Source& source) const {
    const DispatchParams& call = b_.call;
    if (token.rank == b_.rank() && dispatch_skips_arena_for_own_rows(call)) return call.x.row(source.token);
    if (b_.peer(token.rank).sends_by(Path::kMailbox)) {
      if (!is_below(source.token, call.mailbox_tokens)) return {};
      return mailed_row(b_, b_.rank(), token.rank, source.token);
    }
    const int index = source.token - round_ * call.round_tokens;
    if (!is_below(index, call.round_tokens)) return {};
    return staged_row(call, b_.grid.arena(token.rank) + b_.layout().stage(), index);
  }

  const Block& b_;
  int round_;
  Copies copies_;
  BlockShare<Block> share_;
};

/// The job that brings all tokens of a round to their rows. Direct tokens are in their lead rows already.
template <class Block>
MOEFERRY_HD ReceiveRows<Block> receive_round(const Block& b, int round) {
  const DispatchParams& call = b.call;
  const Copies of_sent_rows = call.copies_behind ? Copies::kToLeadRow : Copies::kToAllRows;
  return {b, round, call.zero_copy ? Copies::kFromLeadRow : of_sent_rows, [&](int q) {
            if (call.one_round || !b.peer(q).sends_by(Path::kSenderStage))
              return Range{0, round == 0 ? b.peer(q).count : 0};
            return indices_within(b, q, round_of(round, call.round_tokens, b.state().most_tokens));
          }};
}

}  // namespace moeferry
