#include "cuda/run_kernel.cuh"
#include "net/gin_puts.hpp"
#include "net/trip_kernels.hpp"
#include "protocol/internode/trip_control.hpp"

namespace moeferry::gpu {

__global__ void __launch_bounds__(kThreads, 1)
    trip_control(const __grid_constant__ Launch<TripStep<ControlParams>> launch) {
  run_kernel(launch);
}

const void* trip_control_kernel() { return reinterpret_cast<const void*>(trip_control); }

}  // namespace moeferry::gpu
