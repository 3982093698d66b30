#pragma once

// The first two steps of every call across nodes. Each source sends a notify message to its carrier in every
// other node. The carrier posts the header and counts in it to the ranks of its node, as the source would
// have itself. So every rank reaches its verdict, and lays out its rows, with the code of one node.

#include "protocol/common/totals.hpp"
#include "protocol/internode/chunks.hpp"
#include "protocol/internode/lateness.hpp"

namespace moeferry {

template <class Block>
MOEFERRY_HD NotifyMessage& notify_message_at(const Block& b, std::int64_t offset) {
  return *reinterpret_cast<NotifyMessage*>(own_arena(b, offset));
}

/// Shares out all nodes among the blocks, and calls `body(node, message)` with the message for each. That for
/// this rank's own node is never sent.
template <class Block, class Body>
MOEFERRY_HD void share_out_nodes(const Block& b, Body&& body) {
  const Step& step = b.call.step;
  MOEFERRY_UNROLL(1)
  for (int node = b.grid.block(); node < step.nodes; node += b.grid.blocks()) {
    body(node, notify_message_at(b, notify_out(b, node)));
  }
}

/// Whether this step is replayed from a graph whose transfers use a connection that has been replaced since.
template <class Block>
MOEFERRY_HD bool is_stale(const Block& b) {
  return b.call.step.generation != load_relaxed(&b.local().stranded);
}

/// Writes the header into the message for each other node.
template <class Block>
MOEFERRY_HD void write_notify_messages(const Block& b) {
  const int room = b.call.step.chunks.notify_bytes;
  share_out_nodes(b, [&]([[maybe_unused]] int node, NotifyMessage& message) {
    b.each(kFields, [&](int field) { message.header[field] = b.state().header[field]; });
    int bytes = sizeof(NotifyMessage);
    if constexpr (Dispatches<typename Block::Params>) {
      if (!b.call.reads_handle())
        bytes += round_up(b.call.buckets() * NotifyMessage::count_bytes(b.call.tokens), 16);
    }
    if constexpr (MovesRows<typename Block::Params>) {
      // Only a host that waits reads these, and only if the call succeeds.
      const bool wanted = b.call.step.host_waits && b.state().header[kFieldFault] == kNoFault;
      if (wanted) bytes = room;
      b.template each<kSecondQuarter>(wanted ? kCountedRounds : 0, [&](int round) {
        const Range tokens = tokens_of_round(b.call, round, b.call.tokens);
        message.round_rows(room)[round] =
            rows_before(b.call, node, tokens.end) - rows_before(b.call, node, tokens.begin);
      });
    }
    if (!b.is_first_thread()) return;
    message.head.bytes = Block::kTrip ? bytes : room;
    message.head.stamp = stamp_of(b.epoch, 0);
  });
}

/// Posts the header to this node's ranks, and writes it into the messages.
template <class Block>
MOEFERRY_HD Outcome post_notify(const Block& b) {
  if (is_stale(b)) {
    b.grid.sync_block();
    if (b.is_first_thread()) b.state().header[kFieldFault] = kFaultStaleGraph;
    b.grid.sync_block();
  }
  post_header(b);
  start_timing_wait(b, 0);
  write_notify_messages(b);
  return Outcome::kDone;
}

/// Posts a header of `source` to every rank of this node. Its first word releases what this block has written
/// or acquired, which in a trip includes the source's chunk.
template <class Block, class ValueOf>
MOEFERRY_HD void post_header_of(const Block& b, int source, ValueOf&& value_of) {
  MOEFERRY_UNROLL(1)
  for (int q = 0; q < b.ranks(); ++q) {
    if (!b.maps(q)) continue;
    Word* header = b.words(q, b.layout().header(b.epoch, source));
    b.template each<kFourthQuarter>(kFields - 1, [&](int i) {
      store_relaxed(&header[1 + i], HeaderWord::make(b.epoch, value_of(1 + i)));
    });
  }
  b.template each_neighbour<kSecondQuarter>([&](int q) {
    Word* first = b.words(q, b.layout().header(b.epoch, source));
    const Word word = HeaderWord::make(b.epoch, value_of(0));
    Block::kTrip ? store_release(first, word) : store_relaxed(first, word);
  });
  b.grid.wake();
}

/// Posts the header and counts of `source` to every rank of this node. One block serves them all, so a rank
/// that has this header knows that the others will get it too.
template <class Block>
MOEFERRY_HD void forward_notify_message(const Block& b, int source) {
  const Step& step = b.call.step;
  const NotifyMessage& message = notify_message_at(b, notify_in(b, b.location(source).box));
  // What a replaced connection delivers, if anything, means nothing. A header that fails the call stands in
  // for it.
  const bool arrived = Block::kTrip || !is_stale(b);
  if (!Block::kTrip && arrived && (message.head.poisoned || message.head.stamp != stamp_of(b.epoch, 0)))
    return;

  const int room = (step.chunks.notify_bytes - static_cast<int>(sizeof(NotifyMessage))) / 4;
  const bool plans = arrived && message.header[kFieldOp] == static_cast<std::uint32_t>(Op::kDispatch);
  const int buckets = plans ? min<unsigned>(b.ranks() + message.header[kFieldExperts], room) : 0;
  const int bytes = NotifyMessage::count_bytes(message.header[kFieldTokens]);
  MOEFERRY_UNROLL(1)
  for (int q = 0; q < b.ranks(); ++q) {
    if (!b.maps(q)) continue;
    Word* counts = b.words(q, b.layout().counts(b.epoch, source));
    b.each(buckets,
           [&](int i) { store_relaxed(&counts[i], CountWord::make(b.epoch, message.count(i, bytes))); });
  }
  post_header_of(b, source, [&](int field) {
    if (arrived) return message.header[field];
    return field == kFieldFault ? std::uint32_t{kFaultStaleGraph} : b.state().header[field];
  });
}

/// Whether this block forwards the messages of `source`.
template <class Block>
MOEFERRY_HD bool forwards(const Block& b, int source) {
  const Location where = b.location(source);
  return where.carrier == b.rank() && source != b.rank() && !b.peer(source).masked &&
         b.call.view.by_blocks.remainder(where.box) == b.grid.block();
}

template <class Block>
MOEFERRY_HD void forward_notify_messages(const Block& b) {
  MOEFERRY_UNROLL(1)
  for (int source = 0; source < b.ranks(); ++source) {
    if (forwards(b, source)) forward_notify_message(b, source);
  }
}

/// In a trip no kernel ends between the writing of a message or chunk and its reading by another block. So
/// that block acquires them, through the headers that it has polled.
template <class Block>
MOEFERRY_HD void acquire_messages([[maybe_unused]] const Block& b) {
  if constexpr (Block::kTrip) {
    b.each(b.ranks(), [&](int q) { load_acquire(b.words(b.rank(), b.layout().header(b.epoch, q))); });
    b.grid.sync_block();
  }
}

/// Copies the rows of each round from the messages to where the host reads them.
template <class Block>
MOEFERRY_HD void tell_round_rows(const Block& b) {
  acquire_messages(b);
  const Step& step = b.call.step;
  const int rounds = min(rounds_for(b.state().most_tokens, b.call.round_tokens), kCountedRounds);
  const auto rows_in = [&](std::int64_t message, int round) {
    return notify_message_at(b, message).round_rows(step.chunks.notify_bytes)[round];
  };
  b.each(step.nodes * rounds, [&](int i) {
    const int node = i / rounds;
    step.round_rows[node].as_source[i % rounds] = rows_in(notify_out(b, node), i % rounds);
  });
  b.each(b.ranks() * rounds, [&](int i) {
    const Location where = b.location(i / rounds);
    if (where.carrier != b.rank() || where.node == step.node) return;
    step.round_rows[where.box].as_carrier[i % rounds] = rows_in(notify_in(b, where.box), i % rounds);
  });
}

/// A rank whose host did not wait has queued the chunks of the failed call already, and they no longer pair
/// up. If there is such a rank, this makes every rank restart its transport.
template <class Block>
MOEFERRY_HD void note_stranded_chunks(const Block& b) {
  bool queued_blind = false;
  b.each(b.ranks(),
         [&](int q) { queued_blind |= HeaderWord::value(header_word(b, q, kFieldHostWait)) == 0; });
  if (!b.grid.block_any(queued_blind) || !b.is_first_thread()) return;
  store_release(&b.monitor().stranded, add_acquire_release(&b.local().stranded, 1) + 1);
}

/// Forwards the messages that have come to this rank, and waits in `await_all()` for the headers of all
/// ranks. Then gives the verdict to a host that waits for it.
template <class Block, class AwaitAll>
MOEFERRY_HD Outcome await_notify(const Block& b, AwaitAll&& await_all) {
  const Step& step = b.call.step;
  forward_notify_messages(b);
  const Outcome outcome = await_all();
  if (outcome == Outcome::kBroken || !b.is_leader()) return outcome;

  end_timing_wait(b, outcome);
  if (outcome == Outcome::kFailed && step.strands_chunks) note_stranded_chunks(b);
  if (!Block::kTrip && outcome == Outcome::kDone && b.is_first_thread()) {
    count_network_bytes(b, std::int64_t{step.nodes - 1} * step.chunks.notify_bytes);
  }
  if (b.call.host_ticket != 0) {
    if constexpr (MovesRows<typename Block::Params>) {
      if (outcome == Outcome::kDone) tell_round_rows(b);
    }
    tell_host(b, outcome == Outcome::kDone);
  }
  return outcome;
}

}  // namespace moeferry
