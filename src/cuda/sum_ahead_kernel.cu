#include "cuda/run_kernel.cuh"
#include "protocol/intranode/sum_ahead.hpp"

namespace moeferry::gpu {

template <class Number>
__global__ void __launch_bounds__(kThreads, 1)
    sum_ahead(const __grid_constant__ Launch<SumAheadParams> launch) {
  run_kernel<Number>(launch);
}

const void* sum_ahead_kernel(DType dtype) {
  if (dtype == DType::kBFloat16) return reinterpret_cast<const void*>(sum_ahead<BFloat16>);
  if (dtype == DType::kFloat16) return reinterpret_cast<const void*>(sum_ahead<Float16>);
  return reinterpret_cast<const void*>(sum_ahead<Float32>);
}

}  // namespace moeferry::gpu
