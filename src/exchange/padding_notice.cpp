#include "exchange/padding_notice.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/text.hpp"
#include "system/os.hpp"

namespace moeferry {

void PaddingNotice::consider(const Exchange::State& state, const RowParams& call, int rows_per_token) {
  const bool by_slot = rows_per_token > 1;
  bool& told = by_slot ? told_of_slots_ : told_of_limit_;
  if (told || state.rank != 0) return;

  // Less padding costs a 50 GB/s link no more time than a call's kernels take.
  constexpr double kLeastPadding = 4e6;
  const double nodes = state.topology.nodes();
  const double rows_on_a_link = by_slot ? std::min<double>(call.top_k / nodes, rows_per_token)
                                        : 1 - std::pow(1 - 1 / nodes, call.top_k);
  const double row_on_every_link = (nodes - 1) * call.staged_stride;
  const double sent = row_on_every_link * call.max_tokens * rows_per_token;
  const double used = row_on_every_link * call.tokens * rows_on_a_link;
  if (sent < 2 * used || sent - used < kLeastPadding) return;

  told = true;
  std::string way_out = "Use";
  if (by_slot) {
    way_out =
        "Sum on each node (reduction \"per_rank\"; in deep_ep, allow_multiple_reduction=True or "
        "MOEFERRY_LOW_LATENCY_REDUCTION=per_rank), or use";
  } else if (call.tokens < call.max_tokens) {
    way_out = text("Lower the limit of ", call.max_tokens, " tokens to what a step needs, or use");
  }
  const auto kilobytes = [](double bytes) { return std::llround(bytes / 1000); };
  log_failure(
      "most of what this call sends between nodes is padding",
      text("NCCL moves ", kilobytes(sent), " KB from each rank for about ", kilobytes(used), " KB of rows. ",
           way_out, " GIN, which sends only rows; it is not in use because ", state.topology.why_not_gin()));
}

}  // namespace moeferry
