#pragma once

#include <cstddef>
#include <cstdint>

#include "core/microscaling.hpp"
#include "protocol/common/params.hpp"

namespace moeferry::gpu {

inline constexpr int kThreads = 512;
/// Shared memory before the protocol's workspace.
inline constexpr int kReservedBytes = 256;

/// What a kernel needs beside the protocol's parameters.
struct DeviceView {
  std::byte* first_arena;  ///< Where rank 0's would be mapped.
  std::int64_t arena_stride;
  std::byte* first_pool;
  std::int64_t pool_stride;
  int shared_bytes;
  bool bulk_copies;  ///< Rows may move by TMA, where the GPU has it.
};

/// The argument of a kernel.
template <class Params>
struct Launch {
  Params call;
  DeviceView device;
};

/// What a kernel can do beside copying and summing. Each of these takes so many registers that the calls
/// which do not need it would spill, so they have kernels without.
enum class Extra { kNone, kWeighing, kMicroscaling };

inline Extra extra_for(const DispatchParams& call) {
  if (is_microscaled(call.format.quantize)) return Extra::kMicroscaling;
  return call.weighs ? Extra::kWeighing : Extra::kNone;
}

// There is a kernel for each type of protocol/work.hpp, and for a combine one for each type of number. Those
// of trips are the transport's.
const void* dispatch_kernel(Extra extra);  ///< Extra::kNone gets the one that weighs.
const void* combine_kernel(DType dtype);
const void* sum_ahead_kernel(DType dtype);
const void* copy_behind_kernel();
const void* signalled_combine_kernel();
const void* control_kernel();
const void* pipelined_dispatch_kernel();
const void* pipelined_combine_kernel(DType dtype);
const void* internode_dispatch_kernel(Extra extra);
const void* internode_combine_kernel(DType dtype);
const void* internode_control_kernel();

// For calls that pass is_decode().
const void* decode_dispatch_kernel(Path path, bool has_table);
const void* decode_combine_kernel();

}  // namespace moeferry::gpu
