#pragma once

// A combine across nodes, as every block of every rank runs it; step.hpp has the order of the numbered parts.
// The carrier of a token adds up its node's terms, and packs one row for the owner. The owner adds the rows
// of all nodes, its own among them.
//
// Only one of 3a and 3b crosses to another rank, and the other is local work. Usually holders push their
// terms. Where they must first sum many, the carriers pull, so that those sums leave the SMs that face the
// link.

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

/// 3a. Weight and sum this rank's rows for each received token, and put the result where its carrier finds
/// it.
template <class Block>
MOEFERRY_HD void land_terms(const Block& b) {
  send_terms(b, CarrierLanding(b), false);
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

/// A poisoned chunk never counts as arrived, so this wait ends when the watchdog has found the cause.
template <class Block>
MOEFERRY_HD bool check_chunks(const Block& b) {
  const Step& step = b.call.step;
  return poll_until(b, b.ranks(), [&](int q) {
    const int node = b.location(q).node;
    return node != step.node && head_at(b, inbox(b, step.unpacks, node)).poisoned ? q : -1;
  });
}

/// This kernel's part of 3. A round's terms overwrite those of the round before, so a barrier comes between.
/// It must be in a kernel that faces the link: before the pushing, or after the pulling.
template <class Block>
MOEFERRY_HD bool pack_round(Block& b) {
  const Step& step = b.call.step;
  const bool link = step.has_link_work();
  const bool pulls = carriers_pull(b);
  if (link) recall_headers(b);
  if (link && !pulls && step.packs > 0 && !sync_node(b)) return false;
  if (pulls ? step.has_local_work() : link) land_terms(b);
  if (link && !sync_node(b)) return false;
  if (pulls ? link : step.has_local_work()) pack_terms(b);
  const int most_tokens = b.state().most_tokens;
  const bool has_more = tokens_of_round(b.call, step.packs, most_tokens).end < most_tokens;
  return !link || !pulls || !has_more || sync_node(b);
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
    if (step.has_link_work() && step.unpacks >= 0 && !check_chunks(b)) return Outcome::kBroken;
    // Round r + 2 reuses the boxes of round r, so one step packs this and unpacks that.
    if (step.packs >= 0 && !pack_round(b)) return Outcome::kBroken;
    if (step.has_local_work() && step.unpacks >= 0) unpack_terms(b);
    return Outcome::kDone;
  });
}

}  // namespace moeferry
