#include "cuda/team.cuh"
#include "protocol/combine.hpp"
#include "protocol/dispatch.hpp"
#include "protocol/lean.hpp"

namespace moeferry::gpu {

static_assert((2 * kLeastMoverBytes / kWarps - 256) / (kWireBlock * BFloat16::kBytes) >= kLeanTerms);

__global__ void __launch_bounds__(kThreads, 1) dispatch_few_rows(const __grid_constant__ Launch launch) {
  run_kernel<BFloat16, Scope::kLeanCalls>(launch, as_lean(launch.call, Op::kDispatch),
                                          [](auto& block) { return dispatch(block); });
}

__global__ void __launch_bounds__(kThreads, 1) combine_few_rows(const __grid_constant__ Launch launch) {
  run_kernel<BFloat16, Scope::kLeanCalls>(launch, as_lean(launch.call, Op::kCombine),
                                          [](auto& block) { return combine(block); });
}

const void* lean_kernel(Op op) {
  return reinterpret_cast<const void*>(op == Op::kDispatch ? dispatch_few_rows : combine_few_rows);
}

}  // namespace moeferry::gpu
