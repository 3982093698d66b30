#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"

namespace moeferry::gpu {

inline constexpr int kThreads = 512;
/// Shared memory before the protocol's workspace.
inline constexpr int kReservedBytes = 256;

/// The one argument of every kernel.
struct Launch {
  Call call;
  std::byte* first_arena;
  std::int64_t arena_stride;
  int shared_bytes;
  bool bulk_copies;
};

const void* dispatch_kernel();
const void* combine_kernel(DType dtype);
const void* control_kernel();
/// For calls that pass is_lean().
const void* lean_kernel(Op op);

}  // namespace moeferry::gpu
