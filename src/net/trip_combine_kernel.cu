#include "cuda/run_kernel.cuh"
#include "net/gin_puts.hpp"
#include "net/trip_kernels.hpp"
#include "protocol/internode/trip_combine.hpp"

namespace moeferry::gpu {

template <class Number>
__global__ void __launch_bounds__(kThreads, 1)
    trip_combine(const __grid_constant__ Launch<TripStep<CombineParams>> launch) {
  run_kernel<Number>(launch);
}

const void* trip_combine_kernel(DType dtype) {
  if (dtype == DType::kBFloat16) return reinterpret_cast<const void*>(trip_combine<BFloat16>);
  if (dtype == DType::kFloat16) return reinterpret_cast<const void*>(trip_combine<Float16>);
  return reinterpret_cast<const void*>(trip_combine<Float32>);
}

}  // namespace moeferry::gpu
