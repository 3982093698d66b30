#include "cuda/leg_kernel.cuh"
#include "relay/combine.hpp"

namespace moeferry::gpu {

template <class Number>
__global__ void __launch_bounds__(kThreads, 1)
    combine_round(const __grid_constant__ Launch launch, const __grid_constant__ Leg leg) {
  run_leg_kernel<Number>(launch, leg,
                         [&](auto& block) { return move_rows(block, leg, CombineRound(block, leg)); });
}

const void* combine_round_kernel(DType dtype) {
  if (dtype == DType::kBFloat16) return reinterpret_cast<const void*>(combine_round<BFloat16>);
  if (dtype == DType::kFloat16) return reinterpret_cast<const void*>(combine_round<Float16>);
  return reinterpret_cast<const void*>(combine_round<Float32>);
}

}  // namespace moeferry::gpu
