#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "relay/leg.hpp"

namespace moeferry::gpu {

inline constexpr int kThreads = 512;
/// Shared memory before the protocol's workspace.
inline constexpr int kReservedBytes = 256;

/// The first argument of every kernel. Those of legs take the Leg as their second.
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

const void* greeting_kernel();
const void* dispatch_round_kernel();
const void* combine_round_kernel(DType dtype);

}  // namespace moeferry::gpu
