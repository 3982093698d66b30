#include "cuda/leg_kernel.cuh"
#include "relay/dispatch.hpp"
#include "relay/greeting.hpp"

namespace moeferry::gpu {

__global__ void __launch_bounds__(kThreads, 1)
    exchange_greetings(const __grid_constant__ Launch launch, const __grid_constant__ Leg leg) {
  run_leg_kernel<BFloat16>(launch, leg, [&](auto& block) {
    return leg.kind == Leg::Kind::kGreet ? greet(block, leg) : meet(block, leg);
  });
}

__global__ void __launch_bounds__(kThreads, 1)
    dispatch_round(const __grid_constant__ Launch launch, const __grid_constant__ Leg leg) {
  run_leg_kernel<BFloat16>(launch, leg,
                           [&](auto& block) { return move_rows(block, leg, DispatchRound(block, leg)); });
}

const void* greeting_kernel() { return reinterpret_cast<const void*>(exchange_greetings); }
const void* dispatch_round_kernel() { return reinterpret_cast<const void*>(dispatch_round); }

}  // namespace moeferry::gpu
