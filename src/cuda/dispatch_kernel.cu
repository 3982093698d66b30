#include "cuda/team.cuh"
#include "protocol/dispatch.hpp"

namespace moeferry::gpu {

__global__ void __launch_bounds__(kThreads, 1) dispatch_rows(const __grid_constant__ Launch launch) {
  run_kernel<BFloat16, Scope::kOneNode>(launch, launch.call, [](auto& block) { return dispatch(block); });
}

const void* dispatch_kernel() { return reinterpret_cast<const void*>(dispatch_rows); }

}  // namespace moeferry::gpu
