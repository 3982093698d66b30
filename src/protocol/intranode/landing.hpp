#pragma once

#include "protocol/common/flags.hpp"
#include "protocol/common/terms.hpp"
#include "protocol/intranode/paths.hpp"

namespace moeferry {

/// Where the terms of one round of a combine wait for their owners: in a mailbox, in a stage, or in place in
/// the holder's `x`. It is the `Place` of SendTerms and SumTerms.
template <class Block>
class Landing {
 public:
  MOEFERRY_HD Landing(const Block& block, Path path, const StageRounds& rounds, int round)
      : tokens{0, block.state().most_tokens},
        b_(block),
        area_(block.layout().mailbox(block.epoch)),
        holder_part_(block.call.mailbox_part),
        with_holder_(path == Path::kSenderStage) {
    if (!is_staged(path)) return;
    tokens = round_of(round, rounds.tokens, tokens.end);
    area_ = block.layout().stage() + (round & 1) * rounds.odd_offset;
    holder_part_ = 0;
  }

  MOEFERRY_HD bool in_place(int owner, int holder, bool alone) const {
    // A holder may send before any header has come, its own included.
    const std::uint32_t lent = holder == b_.rank() ? b_.call.lent : b_.peer(holder).lent;
    return combine_reads_in_place(b_.call, owner, holder, lent != 0, alone);
  }

  /// With its owner, a token has a row for each slot, or for each rank if those are fewer. With a holder it
  /// has one.
  MOEFERRY_HD std::byte* row(int owner, int token, int k, int holder) const {
    const CombineParams& call = b_.call;
    if (with_holder_) {
      return staged_row(call, b_.grid.arena(holder) + area_, owner * tokens.size() + token - tokens.begin)
          .data;
    }
    const int index =
        (token - tokens.begin) * call.staged_width + (call.staged_width == call.top_k ? k : holder);
    return staged_row(call, b_.grid.arena(owner) + area_ + holder * holder_part_, index).data;
  }

  MOEFERRY_HD bool has_unweighted_rows() const {
    return b_.call.by_slot() || (!b_.call.summed && in_place(b_.rank(), b_.rank(), true));
  }

  /// What slot k adds to one of this rank's tokens.
  MOEFERRY_HD Term term(int token, int k) const {
    const CombineParams& call = b_.call;
    const Slot slot = call.routing.slots[token * call.top_k + k];
    const int expert_row = call.by_expert() ? call.routing.remote_rows[token * call.top_k + k] : 0;
    const float weight = call.weight_of(token, k, slot);
    const int holder = slot.rank;
    const bool counts = call.by_slot() ? slot.filled && !(call.rows_once && slot.superseded) : slot.lead;
    if (!counts || b_.peer(holder).left_out()) return {};
    if (!in_place(b_.rank(), holder, slot.alone)) {
      return {row(b_.rank(), token, k, holder), call.by_slot() ? weight : 1.0F, call.fp8_wire};
    }
    const int its_row = call.x_by_expert() ? expert_row : b_.peer(holder).base + slot.rank_index;
    if (holder == b_.rank()) return {call.x.at(its_row), weight};
    if (call.zero_copy) return {call.x.at(its_row) + b_.buffer_shift(holder), weight};
    const std::byte* lent = b_.grid.pool(holder) + PoolPlace::offset(b_.peer(holder).lent);
    return {lent + std::int64_t{its_row} * call.format.bytes, weight};
  }

  Range tokens;  ///< Of each owner, in this round.

 private:
  const Block& b_;
  std::int64_t area_;
  std::int64_t holder_part_;
  bool with_holder_;
};

/// The rounds of a combine through a stage, once all headers have come.
template <class Block>
MOEFERRY_HD StageRounds agreed_rounds(const Block& b) {
  const bool needs_no_stage = !b.any_rank(kWithholds) && (b.call.at_home || !b.call.by_expert());
  if (needs_no_stage) return {1, b.state().most_tokens};
  return stage_rounds(b.call, b.state().most_tokens, b.any_rank(kPipelines));
}

/// Ends a combine. A caller may free or rewrite a lent `x` as soon as its call has ended, so the first
/// barrier waits for all readers. A lender that gives up on a stalled reader ends early, though, and that
/// reader would sum whatever has replaced the rows. The second barrier shows it that no lender has.
template <class Block>
MOEFERRY_HD Outcome hand_back_lent_rows(Block& b) {
  MOEFERRY_UNROLL(1)
  for (int barrier = 0; barrier < 2 && b.any_rank(kLends); ++barrier) {
    if (!sync_node(b)) return Outcome::kBroken;
  }
  return Outcome::kDone;
}

}  // namespace moeferry
