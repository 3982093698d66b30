#pragma once

// A dispatch on one node, as every block of every rank runs it. run_block() has opened the epoch. A large
// call may take pipelined_dispatch.hpp instead.

#include "protocol/common/handle_check.hpp"
#include "protocol/common/padding.hpp"
#include "protocol/intranode/dispatch_jobs.hpp"
#include "protocol/intranode/early_push.hpp"
#include "protocol/intranode/records.hpp"

namespace moeferry {

/// False if a wait gave up.
template <class Block>
MOEFERRY_HD bool plan_and_post_header(const Block& b) {
  const DispatchParams& call = b.call;
  if (call.reads_handle()) {
    if (!check_handle(b)) return false;
    if (call.starts()) post_header(b);
  } else if (call.starts()) {
    Planner planner(b);
    if (!planner.count()) return false;
    planner.post_counts();
    post_header(b);
    planner.place();
  }
  if (call.starts()) note_filled_buffer(b);
  return true;
}

/// Waits for the header and counts of every rank, and works out from them where all rows go.
template <class Block>
MOEFERRY_HD Outcome await_counts(const Block& b) {
  const DispatchParams& call = b.call;
  if (call.reads_handle()) return await_headers(b);
  Totals totals(b);
  const Outcome outcome = totals.add_up();
  // After a host wait, the first kernel has written the handle, and the second only needs the totals again.
  if (outcome == Outcome::kDone && (call.starts() || call.split)) totals.write_handle();
  b.grid.sync_block();
  if (call.host_ticket != 0 && outcome != Outcome::kBroken) tell_host(b, outcome == Outcome::kDone);
  return outcome;
}

/// The rounds that the rank with the most tokens needs. All ranks take part in each.
template <class Block>
MOEFERRY_HD int count_rounds(const Block& b) {
  const DispatchParams& call = b.call;
  const int tokens = b.state().most_tokens;
  if (call.one_round || call.zero_copy || call.split || tokens <= call.round_tokens) return 1;
  return ceil_div(tokens, call.round_tokens);
}

/// Turns all records into the handle. Those that did not fit beside the first rows come in rounds of their
/// own.
template <class Block>
MOEFERRY_HD bool receive_all_records(Block& b) {
  const DispatchParams& call = b.call;
  MOEFERRY_UNROLL(1)
  for (int round = 0;;) {
    receive_records(b, round);
    const bool more = !call.one_round && ++round * call.round_records < b.state().most_pairs;
    if (!more && count_rounds(b) == 1) return true;
    // The next records overwrite these. And a block finds the tokens of a round by searching entries of the
    // handle that other blocks write.
    if (!sync_node(b)) return false;
    if (!more) return true;
    send_records(b, round);
    if (!sync_node(b)) return false;
  }
}

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, DispatchParams>& b) {
  const DispatchParams& call = b.call;
  const bool plans = !call.reads_handle();

  // 1. Plan: count this rank's tokens for each rank and expert, and post the counts with the header. A
  //    repeated dispatch has its plan in the handle, and checks that instead.
  if (!plan_and_post_header(b)) return Outcome::kBroken;

  // 2. Wait for the peers, if sending depends on them. Direct rows need their counts, but see early_push.hpp.
  //    And peers may be reading this rank's stage for the last call, until their headers show that they have
  //    entered this one.
  const bool waits_first = call.starts() && call.path != Path::kMailbox && !pushes_early(b);
  if (waits_first) {
    if (const Outcome outcome = await_counts(b); outcome != Outcome::kDone) return outcome;
  }

  MOEFERRY_UNROLL(1)
  for (int round = 0;;) {
    // 3. Send the round's rows, with the first records beside them, and release them with a flag.
    if (round > 0 || call.starts()) {
      if (b.state().header[kFieldFault] == kNoFault) {
        b.grid.scatter(SendRows(b, round), b.scratch(), [&] {
          if (plans && round == 0) send_records(b, 0);
        });
      }
      post_flag(b);
    }

    // 4. Wait for the peers, if step 2 did not. A split call pauses before that, and a call with a host wait
    //    after it: a second kernel takes up either one here.
    if (round == 0) {
      if (call.split && call.starts()) return Outcome::kDone;
      if (!waits_first) {
        if (const Outcome outcome = await_counts(b); outcome != Outcome::kDone) return outcome;
      }
      if (!call.finishes()) return Outcome::kDone;
      fill_gaps(b);
    }

    // 5. Acquire what the peers sent, and write the receiver's half of the handle.
    if (!await_flags(b)) return Outcome::kBroken;
    if (call.one_round) b.grid.admit_next_kernel();
    if (round == 0 && plans && !receive_all_records(b)) return Outcome::kBroken;

    // 6. Copy the rows to their final places. In the rank layout, direct rows are there already.
    if (!call.zero_copy || (call.by_expert() && !call.copies_behind))
      deliver(b, receive_round(b, round), call.weighs);

    // 7. The next round overwrites the stages, so it waits until every rank has read them.
    if (++round >= count_rounds(b)) return Outcome::kDone;
    if (!sync_node(b)) return Outcome::kBroken;
  }
}

}  // namespace moeferry
