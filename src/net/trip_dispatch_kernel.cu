#include "cuda/run_kernel.cuh"
#include "net/gin_puts.hpp"
#include "net/trip_kernels.hpp"
#include "protocol/internode/trip_dispatch.hpp"

namespace moeferry::gpu {

template <Extra kExtra>
__global__ void __launch_bounds__(kThreads, 1)
    trip_dispatch(const __grid_constant__ Launch<TripStep<DispatchParams>> launch) {
  run_kernel<BFloat16, false, kExtra>(launch, launch.call);
}

const void* trip_dispatch_kernel(Extra extra) {
  if (extra == Extra::kNone) return reinterpret_cast<const void*>(trip_dispatch<Extra::kNone>);
  if (extra == Extra::kWeighing) return reinterpret_cast<const void*>(trip_dispatch<Extra::kWeighing>);
  return reinterpret_cast<const void*>(trip_dispatch<Extra::kMicroscaling>);
}

}  // namespace moeferry::gpu
