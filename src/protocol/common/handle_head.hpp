#pragma once

// What a combine or a repeated dispatch reads from its handle as it starts. handle_check.hpp checks the rest.

#include "protocol/common/block.hpp"
#include "protocol/common/checksums.hpp"

namespace moeferry {

/// Whether a combine's `x` is a zero-copy view whose slot a later dispatch has taken. A slot has an even
/// buffer for dispatch and an odd one for combine, and any handle that never had the slot may use the odd
/// one.
template <class Block>
MOEFERRY_HD bool holds_other_rows(const Block& b, const RoutingHead& head) {
  const int buffer = b.call.x_buffer;
  const bool reused = load_relaxed(&b.local().slot_routings[max(buffer, 0) / 2]) != head.epoch;
  return buffer >= 0 && reused && (buffer % 2 == 0 || head.buffer == buffer - 1);
}

/// Records whose rows a zero-copy dispatch puts in its slot, for holds_other_rows().
template <class Block>
MOEFERRY_HD void note_filled_buffer(const Block& b) {
  const DispatchParams& call = b.call;
  if (!call.zero_copy || !b.is_leader()) return;
  b.template each<kThirdQuarter>(1, [&](int /*only*/) {
    b.local().slot_routings[call.buffer / 2] =
        call.reads_handle() ? b.state().header[kFieldRouting] : static_cast<std::uint32_t>(b.epoch);
  });
}

template <class Block>
MOEFERRY_HD Fault fault_of_head(const Block& b, const RoutingHead& head, int received) {
  const RowParams& call = b.call;
  // Before any branch on the head, so that both loads are in flight together.
  bool stale = false;
  if constexpr (Combines<typename Block::Params>) stale = holds_other_rows(b, head);
  if (head.fingerprint == 0) return kFaultFailedHandle;
  if (head.fingerprint != call.routing.fingerprint) return kFaultForeignHandle;
  if (head.checksum != Checksums(call, head.epoch).of_head(head, received)) return kFaultDamagedHandle;
  if (received > call.max_received || (call.by_expert() && head.rows > call.rows)) return kFaultForeignHandle;
  if constexpr (Block::Params::kPipelined) {
    if (head.most_tokens > b.call.pass.most_tokens) return kFaultForeignHandle;
  }
  if constexpr (Combines<typename Block::Params>) {
    if (!call.starts()) return kNoFault;
    if (stale) return kFaultStaleView;
    // The host has pipelined the call by the shape, and the peers will choose the mailbox by the head.
    if (Block::Params::kPipelined && head.most_tokens <= call.mailbox_tokens) return kFaultForeignHandle;
    // A rank with too many tokens for a split combine refuses the call itself, unless it is masked by now.
    if (!Block::kSpansNodes && call.view.maskable && call.split && head.most_tokens > call.mailbox_tokens)
      return kFaultOutgrewMailbox;
  }
  return kNoFault;
}

template <class Block>
MOEFERRY_HD void read_handle_head(const Block& b) {
  const Routing& routing = b.call.routing;
  const RoutingHead head = *routing.head;
  BlockState& state = b.state();
  state.received = routing.rank_starts[b.ranks()];
  state.most_tokens = head.most_tokens;
  state.header[kFieldRouting] = head.epoch;
  bool ends_view = false;
  if constexpr (Combines<typename Block::Params>) {
    ends_view = b.call.ends_view && load_relaxed(&b.local().slot_routings[0]) == head.epoch;
  }
  state.header[kFieldFault] = fault_of_head(b, head, state.received);
  state.header[kFieldTraits] = b.header[kFieldTraits] | (ends_view ? 0U : kKeepsView);
}

MOEFERRY_HD void read_peer_from_handle(const RowParams& call, int rank, Peer& peer) {
  peer.base = call.routing.rank_bases[rank];
  peer.start = call.routing.rank_starts[rank];
  // These words may be damaged, and are used before their checksums are compared. So they are kept in bounds.
  const int end = call.routing.rank_starts[rank + 1];
  const bool in_bounds = peer.start >= 0 && peer.start <= end && end <= call.max_received &&
                         (call.padded_rows == 0 || end - peer.start <= call.padded_rows);
  peer.count = in_bounds && !peer.masked ? end - peer.start : 0;
}

}  // namespace moeferry
