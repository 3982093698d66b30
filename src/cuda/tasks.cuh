#pragma once

#include "cuda/kernels.hpp"
#include "cuda/warp_port.cuh"
#include "protocol/common/block.hpp"

namespace moeferry::gpu {

inline constexpr int kWarps = kThreads / 32;

extern __shared__ __align__(128) std::byte shared_memory[];

/// Each line of a kernel's argument misses the constant cache once. Here the warps take those misses side by
/// side.
template <class Argument>
MOEFERRY_DEVICE void load_argument(const Argument& argument, volatile int (&sink)[kWarps]) {
  constexpr int kLineWords = 16;
  const int word = min<int>(threadIdx.x / 32 * kLineWords, sizeof(argument) / 4 - 1);
  if (lane() == 0) sink[threadIdx.x / 32] = reinterpret_cast<const int*>(&argument)[word];
}

/// What one warp has for moving rows. Depth comes from the number of warps: each keeps a buffer in flight.
struct Mover {
  WarpPort& port;
  std::byte* buffer;
  int buffer_bytes;
  int* next_task;

  /// Calls `body(item, granules)` for this warp's share of a job whose rows have `granules` pieces. Warps
  /// take items as they come free. With fewer items than warps, or a few uneven ones, they share each row.
  template <class Job, class Body>
  MOEFERRY_DEVICE void each_task(const Job& job, int granules, Body&& body) const {
    int log_parts = job.busy >= kWarps ? 0 : floor_log2(kWarps) - floor_log2(2 * job.busy - 1);
    if (job.uneven && job.busy < 4 * kWarps) log_parts = max(log_parts, 1);
    const int tasks = job.items << log_parts;
#pragma unroll 1
    for (int task = static_cast<int>(threadIdx.x / 32); task < tasks;) {
      const Range part = Range{0, granules}.part_of_power(task & ((1 << log_parts) - 1), log_parts);
      if (part.size() > 0) {
        const auto item = job.locate(task >> log_parts);
        if (item.wanted) body(item, part);
      }
      if (tasks <= kWarps) break;
      if (lane() == 0) task = atomicAdd(next_task, 1);
      task = __shfl_sync(kWholeWarp, task, 0);
    }
  }
};

/// The size of the fewest equal pieces, of at most `most`, that cover `count`.
MOEFERRY_DEVICE int even_piece(int count, int most) {
  if (count <= most) return count;
  return static_cast<int>(ceil_div<unsigned>(count, ceil_div<unsigned>(count, most)));
}

}  // namespace moeferry::gpu
