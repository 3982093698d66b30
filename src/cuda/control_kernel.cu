#include "cuda/team.cuh"
#include "protocol/control.hpp"

namespace moeferry::gpu {

__global__ void __launch_bounds__(kThreads, 1) run_control(const __grid_constant__ Launch launch) {
  run_kernel<BFloat16, Scope::kOneNode>(launch, launch.call, [](auto& block) { return control(block); });
}

const void* control_kernel() { return reinterpret_cast<const void*>(run_control); }

}  // namespace moeferry::gpu
