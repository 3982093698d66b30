#pragma once

#include "exchange/call_scope.hpp"
#include "exchange/overlap.hpp"

namespace moeferry {

/// Whether `call` reads what the unfinished `older` has yet to write, or writes what that still reads.
template <class Params>
bool depends_on(const Params& call, const RowParams& older) {
  if ((!call.reads_handle() || !older.reads_handle()) && call.routing.head == older.routing.head) return true;
  const auto extent = [](const RowParams& of, const Rows& rows, bool has_tokens) {
    return Extent(rows, rows.data ? (has_tokens ? of.tokens : of.rows) : 0, of.format.bytes);
  };
  const Extent written = extent(older, older.out, older.op == Op::kCombine);
  if constexpr (Combines<Params>) {
    if (written.overlaps(extent(call, call.bias[0], true)) ||
        written.overlaps(extent(call, call.bias[1], true)))
      return true;
  }
  return written.overlaps(extent(call, call.x, !Combines<Params>));
}

/// Finishes the calls that cannot be under way beside the split `call`, and counts the one that may remain.
template <class Params>
void make_room_for_split_call(CallScope& scope, Params& call) {
  const std::deque<Unfinished>& unfinished = scope.state().history.unfinished;
  // Headers and mailboxes exist only twice.
  if (unfinished.size() == 2) scope.finish_through(unfinished.front().ticket);
  const auto is_needed = [&]<class Older>(const Older& older) {
    if constexpr (MovesRows<Older>) return depends_on(call, older);
    return true;
  };
  if (!unfinished.empty() && std::visit(is_needed, unfinished.front().last_kernel.params)) scope.finish_all();
  call.phase = Phase::kStart;
  call.unfinished = static_cast<int>(unfinished.size());
}

}  // namespace moeferry
