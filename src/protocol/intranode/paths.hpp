#pragma once

// The one place where the path of a row is chosen.
//
//                    dispatch                             combine
//   kDirect          pushed to its final row              pulled from the experts' output
//   kMailbox         pushed to a mailbox, copied out      pushed to a mailbox, summed there
//   kSenderStage     copied to the stage, then pulled     weighted and summed into the stage, then pulled
//   kReceiverStage                                        pushed to the owner's stage, summed there
//
// Rows in a pool skip those stops, rank by rank: see push.hpp, and combine_reads_in_place().

#include "protocol/common/params.hpp"

namespace moeferry {

/// The path of the rows that this rank sends. Each rank chooses for itself, and says so in its header.
inline Path dispatch_path(const DispatchParams& call) {
  // Up to here, saving the wait for the peers is worth the mailbox's extra copy.
  constexpr int kMostMailedTokens = 32;
  if (call.zero_copy) return Path::kDirect;
  if (call.split || call.tokens <= min(call.mailbox_tokens, kMostMailedTokens)) return Path::kMailbox;
  return Path::kSenderStage;
}

/// Whether a dispatch copies this rank's own tokens straight from `x`. It cannot if they are quantised on the
/// way, or if the caller may reuse `x` before the finish.
MOEFERRY_HD bool dispatch_skips_arena_for_own_rows(const DispatchParams& call) {
  return !call.split && !call.zero_copy && call.format.quantize == Quantize::kNone;
}

/// The path of a combine's rows. All ranks choose alike, since their handles agree on `most_tokens`.
MOEFERRY_HD Path combine_path(const CombineParams& call, int most_tokens) {
  if (call.all_in_place()) return Path::kDirect;
  return most_tokens <= call.mailbox_tokens ? Path::kMailbox : call.stage_path;
}

/// Whether few of a combine's rows could be read in place, since most must be summed on their rank first.
inline bool sums_most_rows(const CombineParams& call, int ranks) {
  return call.sums_on_rank() && has_many_rows_on_a_rank(call.top_k, ranks);
}

/// Which stage a large combine goes through, if a stage holds `stage_rows` rows.
///
/// Where a rank has several rows of a token, it must sum them before they cross the link. With the sender's
/// stage that is a pass over its own memory, which any SM can make, and the SMs that face the link only pull.
/// That stage needs room for the tokens of every rank, though, and with many more ranks than slots few rows
/// need summing.
inline Path combine_stage_path(const CombineParams& call, int ranks, int stage_rows) {
  return call.sums_on_rank() && has_some_rows_on_a_rank(call.top_k, ranks) && stage_rows >= 2 * ranks
             ? Path::kSenderStage
             : Path::kReceiverStage;
}

/// How a combine goes through a stage.
struct StageRounds {
  int count = 1;
  int tokens = 0;  ///< Of each rank, in one round.
  std::int64_t odd_offset = 0;
};

/// Rounds are as large as the stage, unless some rank pipelines them. Their count never falls as
/// `most_tokens` rises.
MOEFERRY_HD StageRounds stage_rounds(const CombineParams& call, int most_tokens, bool pipelined) {
  if (most_tokens <= call.pipeline_whole_tokens) return {1, most_tokens};
  const int tokens = pipelined ? call.pipeline_round_tokens : call.round_tokens;
  return {ceil_div(most_tokens, tokens), tokens, pipelined ? call.odd_round_offset : 0};
}

MOEFERRY_HD bool is_staged(Path path) { return path >= Path::kSenderStage; }

/// Whether a token's `owner` reads a term straight from the `x` of its `holder`. Off the direct path that
/// still works for a term that the owner can reach and that needs no summing first: `lent` says that `x` is
/// in the holder's pool, and `alone` that the token has no other slot on that rank.
MOEFERRY_HD bool combine_reads_in_place(const CombineParams& call, int owner, int holder, bool lent,
                                        bool alone) {
  const bool reachable = call.zero_copy || lent || (owner == holder && !call.split);
  return reachable && !call.fp8_wire && (alone || call.at_home || !call.x_by_expert());
}

}  // namespace moeferry
