#pragma once

// A combine across nodes, as every block of every rank runs it; step.hpp has the order of the numbered parts.
// Each rank pushes its terms to the carrier of their token, which adds them up and packs one row for the
// owner. The owner adds the rows of all nodes, its own among them.

#include "protocol/common/kept_arguments.hpp"
#include "protocol/internode/checksums.hpp"
#include "protocol/internode/combine_jobs.hpp"
#include "protocol/internode/notify.hpp"
#include "protocol/internode/run.hpp"

namespace moeferry {

/// 1. Check the handle. Post the header to this node's ranks, and write it into a notify message for each
/// other node.
template <class Block>
MOEFERRY_HD Outcome check_and_post_notify(const Block& b) {
  return check_internode_handle(b) ? post_notify(b) : Outcome::kBroken;
}

/// 2. The transport has brought the other nodes' messages. Pass them on, and wait for the header of every
/// rank.
template <class Block>
MOEFERRY_HD Outcome await_notify_and_headers(const Block& b) {
  return await_notify(b, [&] { return await_headers(b); });
}

/// 3a. Weight and sum this rank's rows for each received token, and push the result to the token's carrier.
template <class Block>
MOEFERRY_HD bool push_terms(Block& b) {
  send_terms(b, CarrierLanding(b), false);
  return sync_node(b);
}

/// 3b. As a carrier, sum the node's terms into the outboxes. From there they go to the owners of their
/// tokens.
template <class Block>
MOEFERRY_HD void pack_terms(const Block& b) {
  const CarrierLanding landing(b);
  b.grid.reduce(PackTerms(b, landing), b.scratch());
}

/// 4. A round's chunks have come. Add up this rank's tokens.
template <class Block>
MOEFERRY_HD void unpack_terms(const Block& b) {
  const ArrivedTerms terms(b);
  b.grid.reduce(SumTerms(b, terms), b.scratch());
}

/// The part of a step that waits. A poisoned chunk never counts as arrived, so that wait ends when the
/// watchdog has found the cause.
template <class Block>
MOEFERRY_HD bool check_chunks_and_push_terms(Block& b) {
  const Step& step = b.call.step;
  const bool arrived = poll_until(b, step.unpacks >= 0 ? b.ranks() : 0, [&](int q) {
    const int node = b.location(q).node;
    return node != step.node && head_at(b, inbox(b, step.unpacks, node)).poisoned ? q : -1;
  });
  if (!arrived || step.packs < 0) return arrived;
  recall_headers(b);
  // These terms overwrite those of the round before, so they wait until every carrier has read those.
  return (step.packs == 0 || sync_node(b)) && push_terms(b);
}

template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, InternodeStep<CombineParams>>& b) {
  const Step& step = b.call.step;
  return run_step(b, [&] {
    if (step.kind == Step::Kind::kPostNotify) return check_and_post_notify(b);
    if (step.kind == Step::Kind::kAwaitNotify) return await_notify_and_headers(b);
    // The caller could have changed the handle since the start of a split call.
    if (b.call.ticket != 0 && !check_internode_handle(b)) return Outcome::kBroken;
    if (b.call.kept) keep_arguments(b);
    if (step.has_link_work() && !check_chunks_and_push_terms(b)) return Outcome::kBroken;
    // Round r + 2 reuses the boxes of round r, so one step packs this and unpacks that.
    if (step.has_local_work() && step.packs >= 0) pack_terms(b);
    if (step.has_local_work() && step.unpacks >= 0) unpack_terms(b);
    return Outcome::kDone;
  });
}

}  // namespace moeferry
