#pragma once

// Every rank sees every header, so all reach the same verdict on a call without a second message.

#include "protocol/turn.hpp"

namespace moeferry {

template <class Team>
MOEFERRY_HD void post_header(const Block<Team>& b) {
  for (int q = b.team.block(); q < b.ranks(); q += b.team.blocks()) {
    if (b.peer(q).masked) continue;
    Word* header = b.words(q, b.layout().header(b.number, b.rank()));
    b.each(kFields, [&](int field) {
      store_relaxed(&header[field], HeaderWord::make(b.number, b.state().header[field]));
    });
  }
  b.team.notify();
}

template <class Team>
MOEFERRY_HD Word header_word(const Block<Team>& b, int rank, int field) {
  return load_relaxed(b.words(b.rank(), b.layout().header(b.number, rank)) + field);
}

/// Hands the headers to the host, which words the error. It keeps the first until it has been seen.
template <class Team>
MOEFERRY_HD void latch_failure(const Block<Team>& b, Overflow overflow = {}) {
  Monitor& monitor = b.monitor();
  if (!b.is_scribe() || b.team.any(b.is_first_thread() && load_acquire(&monitor.latched) != 0)) return;
  b.each(b.ranks() * kFields, [&](int i) {
    monitor.headers[i / kFields][i % kFields] = HeaderWord::value(header_word(b, i / kFields, i % kFields));
  });
  b.each(b.ranks(), [&](int q) { monitor.has_header[q] = b.peer(q).masked ? 0 : 1; });
  b.team.sync();
  if (!b.is_first_thread()) return;
  monitor.overflow = overflow;
  store_release(&monitor.latched, 1);
}

/// Notes one word of a peer's header. False if it fails the call.
template <class Team>
MOEFERRY_HD bool accept_field(const Block<Team>& b, Peer& peer, int field, std::uint32_t value) {
  if (field < kAgreedFields) return value == b.state().header[field];
  const auto number = static_cast<int>(value);
  switch (field) {
    case kFieldFault:
      return value == kNoFault;
    case kFieldTokens:
      peer.tokens = number;
      return value <= kMaxTokens;
    case kFieldBlocks:
      peer.blocks = number;
      return value >= 1 && value <= kMaxBlocks;
    case kFieldMailed:
      peer.mailed = number;
      return true;
    case kFieldBuffer:
      peer.buffer = number;
      return value == 0 || value < static_cast<std::uint32_t>(b.layout().sizes.zero_copy_buffers);
    default:
      return true;
  }
}

template <class Team>
MOEFERRY_HD void time_arrival(const Block<Team>& b, int rank, bool arrived) {
  Word& since = b.peer(rank).awaited_since;
  if (arrived == (since == 0)) return;
  const Word now = b.team.now();
  if (arrived) add_relaxed(&b.local().counters.waited_ns[rank], now - since);
  since = arrived ? 0 : now;
}

/// Waits for every rank to enter the call. Outside split calls, that proves that it has left the previous
/// one.
template <class Team>
MOEFERRY_HD Outcome await_headers(const Block<Team>& b) {
  bool agreed = true;
  const bool arrived = poll_until(b, b.ranks() * kFields, [&](int i) {
    const int q = i / kFields;
    const int field = i % kFields;
    if (b.peer(q).masked) return -1;
    const Word word = header_word(b, q, field);
    const bool present = HeaderWord::is_from(word, b.number);
    if (field == 0 && b.is_scribe() && q != b.rank()) time_arrival(b, q, present);
    if (!present) return q;
    agreed &= accept_field(b, b.peer(q), field, HeaderWord::value(word));
    return -1;
  });
  if (!arrived) return Outcome::kBroken;
  if (!b.team.any(!agreed)) return Outcome::kDone;
  latch_failure(b);
  return Outcome::kFailed;
}

/// Reads a handle that an earlier dispatch made.
template <class Team>
MOEFERRY_HD void load_routing(const Block<Team>& b) {
  const Routing& routing = b.call.routing;
  b.each(b.ranks() + 1, [&](int q) {
    if (q < b.ranks()) {
      Peer& peer = b.peer(q);
      const int start = routing.rank_starts[q];
      const int end = routing.rank_starts[q + 1];
      peer.base = routing.rank_bases[q];
      peer.start = start;
      peer.count = peer.masked ? 0 : end - start;
      return;
    }
    const RoutingHead head = *routing.head;
    BlockState& state = b.state();
    state.header[kFieldRouting] = head.call;
    state.most_tokens = head.most_tokens;
    state.received = routing.rank_starts[b.ranks()];
    if (head.fingerprint == 0) {
      state.header[kFieldFault] = kFaultFailedHandle;
    } else if (head.fingerprint != routing.fingerprint || state.received > b.call.max_received) {
      state.header[kFieldFault] = kFaultForeignHandle;
    }
  });
  b.team.sync();
}

}  // namespace moeferry
