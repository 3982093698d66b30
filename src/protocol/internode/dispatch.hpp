#pragma once

// A dispatch across nodes, as every block of every rank runs it; step.hpp has the order of the numbered
// parts. A source packs each token once for each node that it goes to, and the transport takes the chunk to
// the source's carrier in that node. The ranks of the node pull their tokens straight from the carrier's
// arena into their final rows.

#include "protocol/common/padding.hpp"
#include "protocol/internode/labels.hpp"
#include "protocol/internode/notify.hpp"
#include "protocol/internode/reach.hpp"
#include "protocol/internode/run.hpp"

namespace moeferry {

/// 1. Plan: count this rank's tokens for each rank, expert and node. Post the counts to this node's
///    ranks, and write them into a notify message for each other node. A repeated dispatch checks its handle
///    instead.
template <class Block>
MOEFERRY_HD bool plan_for_all_nodes(const Block& b) {
  if (b.call.reads_handle()) {
    if (!check_internode_handle(b)) return false;
  } else {
    Planner planner(b);
    if (!planner.count()) return false;
    planner.post_counts();
    const int bytes = NotifyMessage::count_bytes(b.call.tokens);
    share_out_nodes(b, [&](int /*node*/, NotifyMessage& message) {
      b.each(b.call.buckets(), [&](int bucket) { message.set_count(bucket, bytes, planner.total(bucket)); });
    });
    planner.place();
    if (!plan_reach(b)) return false;
  }
  note_filled_buffer(b);
  return true;
}

/// 2. The transport has brought the other nodes' messages. Pass them on to this node's ranks, wait for the
///    header and counts of every rank, and work out from them where all rows go.
template <class Block>
MOEFERRY_HD Outcome await_notify_and_lay_out(const Block& b) {
  return await_notify(b, [&] {
    if (b.call.reads_handle()) return await_headers(b);
    Totals totals(b);
    const Outcome outcome = totals.add_up();
    if (outcome == Outcome::kDone) {
      totals.write_handle();
      acquire_messages(b);
      write_reach_checksums(b);
    }
    b.grid.sync_block();
    return outcome;
  });
}

/// 3. Pack a round's tokens into the outboxes, each with a label that holds its slots and their final rows
///    (see common/totals.hpp). A trip packs before those are known, and leaves them to the receiver; see
///    labels.hpp. The chunks are then sent.
template <class Block>
MOEFERRY_HD void pack_rows(const Block& b) {
  const PackRows job(b);
  b.grid.scatter(job, b.scratch(), [&] {
    if (!b.call.reads_handle()) job.write_labels();
    if (b.is_leader()) job.write_chunk_heads();
  });
}

/// 4b. Write the receiver's half of the handle, and pull the rows, from the chunks that Block::chunk_rows()
///     describes.
template <class Block>
MOEFERRY_HD bool pull_rows(const Block& b) {
  if (!b.call.reads_handle() && b.call.step.has_link_work()) {
    read_labels(b);
    // A block pulls by entries that other blocks have written.
    if (!sync_blocks(b, kLabelsRead)) return false;
  }
  deliver(b, PullRows(b), b.call.weighs);
  return true;
}

/// Notes the rows that the chunk of `source` holds. False if it is poisoned.
template <class Block>
MOEFERRY_HD bool open_chunk(const Block& b, int source) {
  const ChunkHead& head = *reinterpret_cast<const ChunkHead*>(arrived_chunk(b, source));
  b.chunk_rows(source) = {head.first,
                          head.first + static_cast<int>(min<unsigned>(head.rows, b.call.round_tokens))};
  return !head.poisoned;
}

/// 4a. Wait until every rank of the node has its chunks, and read their heads: the transport has brought this
///     rank's, but says nothing of its neighbours'. A poisoned chunk never counts as arrived, so the wait
///     ends when the watchdog has found the cause.
template <class Block>
MOEFERRY_HD bool await_chunks(Block& b) {
  recall_headers(b);
  if (b.call.step.unpacks == 0) {
    if (!b.call.reads_handle()) mark_unreceived(b, b.state().received);
    fill_gaps(b);
  }
  return sync_node(b) && poll_until(b, b.ranks(), [&](int q) { return open_chunk(b, q) ? -1 : q; });
}

/// 4. Unpack a round.
template <class Block>
MOEFERRY_HD bool unpack_rows(Block& b) {
  const bool link = b.call.step.has_link_work();
  if (!b.call.reads_handle()) recall_totals(b);
  if ((link && !await_chunks(b)) || !pull_rows(b)) return false;

  // 4c. The next round of this parity overwrites the chunks, so it waits until all have read them.
  return !link || b.call.step.packs < 0 || sync_node(b);
}

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, InternodeStep<DispatchParams>>& b) {
  const Step& step = b.call.step;
  return run_step(b, [&] {
    if (step.kind == Step::Kind::kPostNotify)
      return plan_for_all_nodes(b) ? post_notify(b) : Outcome::kBroken;
    if (step.kind == Step::Kind::kAwaitNotify) return await_notify_and_lay_out(b);
    // The caller could have changed the handle since the start of a split call.
    if (b.call.ticket != 0 && b.call.reads_handle() && !check_internode_handle(b)) return Outcome::kBroken;
    // Round r + 2 reuses the boxes of round r, so one step unpacks that and then packs this.
    const bool unpacks = step.unpacks >= 0 && (step.has_link_work() || b.call.copies_behind);
    if (unpacks && !unpack_rows(b)) return Outcome::kBroken;
    if (step.packs >= 0 && step.has_local_work()) pack_rows(b);
    return Outcome::kDone;
  });
}

}  // namespace moeferry
