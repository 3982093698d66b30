#include "cuda/run_kernel.cuh"
#include "protocol/intranode/dispatch.hpp"

namespace moeferry::gpu {

template <Extra kExtra>
__global__ void __launch_bounds__(kThreads, 1)
    dispatch_rows(const __grid_constant__ Launch<DispatchParams> launch) {
  run_kernel<BFloat16, false, kExtra>(launch, launch.call);
}

const void* dispatch_kernel(Extra extra) {
  if (extra == Extra::kMicroscaling)
    return reinterpret_cast<const void*>(dispatch_rows<Extra::kMicroscaling>);
  return reinterpret_cast<const void*>(dispatch_rows<Extra::kWeighing>);
}

}  // namespace moeferry::gpu
