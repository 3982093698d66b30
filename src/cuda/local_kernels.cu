// These take a few microseconds, of which the workspace and the epoch of run_block() would be half. So they
// run their jobs bare. The call's own kernel reports any failure.

#include "cuda/local_movers.cuh"
#include "protocol/intranode/copy_behind.hpp"
#include "protocol/intranode/sum_ahead.hpp"

namespace moeferry::gpu {

/// Returns the tokens to work on. The entries of this warp's first one, in `slot_rows` and in `entries`, load
/// while that count does. There are none while the exchange sleeps, since its memory is unmapped; see
/// report_breakdown(). Any other breakdown must not keep a dispatch that has succeeded from being completed.
template <class Params, class Entry>
MOEFERRY_DEVICE Range await_tokens(const Launch<Params>& launch, const Entry* entries,
                                   int entries_per_token) {
  const Params& call = launch.call;
  load_argument(launch, *reinterpret_cast<volatile int (*)[kWarps]>(shared_memory));
  const int first = LocalMovers<>::first_item(call.format.bytes);
  await_earlier_kernels();
  launch_dependents();
  if (first < call.max_received) {
    prefetch_to_l1(call.routing.slot_rows + first * call.top_k);
    prefetch_to_l1(entries + first * entries_per_token);
  }
  const int tokens = received_tokens(call);
  const bool is_asleep = load_relaxed(&call.view.local->broken) >= LocalState::kStopped;
  return {0, is_asleep ? 0 : tokens};
}

template <class Number>
__global__ void __launch_bounds__(kThreads, 1)
    sum_ahead(const __grid_constant__ Launch<SumAheadParams> launch) {
  const SumAheadParams& call = launch.call;
  LocalMovers<Number>::reduce(SumHeldRows(call, await_tokens(launch, call.slot_weights, call.top_k)));
}

__global__ void __launch_bounds__(kThreads, 1)
    copy_behind(const __grid_constant__ Launch<CopyBehindParams> launch) {
  const CopyBehindParams& call = launch.call;
  LocalMovers<>::scatter(CopyLeadRows(call, await_tokens(launch, call.routing.sources, 1)));
}

const void* sum_ahead_kernel(DType dtype) {
  if (dtype == DType::kBFloat16) return reinterpret_cast<const void*>(sum_ahead<BFloat16>);
  if (dtype == DType::kFloat16) return reinterpret_cast<const void*>(sum_ahead<Float16>);
  return reinterpret_cast<const void*>(sum_ahead<Float32>);
}

const void* copy_behind_kernel() { return reinterpret_cast<const void*>(copy_behind); }

}  // namespace moeferry::gpu
