#pragma once

// The kernels of protocol/internode/trip.hpp. They are here because only this transport sees NCCL's headers.

#include "cuda/kernels.hpp"

namespace moeferry::gpu {

const void* trip_dispatch_kernel(Extra extra);
const void* trip_combine_kernel(DType dtype);
const void* trip_control_kernel();

}  // namespace moeferry::gpu
