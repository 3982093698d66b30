#pragma once

#include "cuda/reduce.cuh"
#include "cuda/scatter.cuh"
#include "cuda/weigh.cuh"

namespace moeferry::gpu {

struct GinPuts;

/// A kernel's grid as the protocol's workers; see protocol/common/block.hpp. `Number` is the type that
/// reduce() adds. The host must launch the kernel for no call that needs another Extra.
template <class Number, bool kDecodeOnly, Extra kExtra>
class Grid {
 public:
  static constexpr bool kDecode = kDecodeOnly;

  template <class Params>
  MOEFERRY_DEVICE explicit Grid(const Launch<Params>& launch)
      : device_(launch.device),
        port_(&reserved().barriers[threadIdx.x / 32], kDecode || launch.device.bulk_copies, kDecode) {
    if constexpr (Params::kPipelined) {
      // The link blocks come first, so that the GPU starts them first.
      const int link_blocks = launch.call.view.by_blocks.value();
      faces_link_ = block_ < link_blocks;
      block_ -= faces_link_ ? 0 : link_blocks;
      blocks_ = faces_link_ ? link_blocks : blocks_ - link_blocks;
    }
    if (thread() == 0) reserved().next_task = kWarps;
    load_argument(launch, reserved().sink);
    await_earlier_kernels();
  }

  MOEFERRY_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  MOEFERRY_DEVICE static constexpr int threads() { return kThreads; }
  MOEFERRY_DEVICE int block() const { return block_; }
  MOEFERRY_DEVICE int blocks() const { return blocks_; }
  MOEFERRY_DEVICE bool faces_link() const { return faces_link_; }
  MOEFERRY_DEVICE static void sync_block() { __syncthreads(); }
  MOEFERRY_DEVICE static bool block_any(bool vote) { return __syncthreads_or(vote) != 0; }
  MOEFERRY_DEVICE static std::byte* workspace() { return shared_memory + kReservedBytes; }
  MOEFERRY_DEVICE int workspace_bytes() const { return device_.shared_bytes - kReservedBytes; }
  MOEFERRY_DEVICE std::byte* arena(int rank) const {
    return device_.first_arena + rank * device_.arena_stride;
  }

  MOEFERRY_DEVICE std::byte* pool(int rank) const { return device_.first_pool + rank * device_.pool_stride; }
  /// Any sooner, the next kernel could take an SM that a peer or a collective needs for this one to end.
  MOEFERRY_DEVICE static void admit_next_kernel() { launch_dependents(); }

  MOEFERRY_DEVICE static const GinPuts& puts(const void* port) { return *static_cast<const GinPuts*>(port); }

  MOEFERRY_DEVICE static Word now() { return nanoseconds(); }
  MOEFERRY_DEVICE static std::uint32_t doorbell() { return 0; }
  MOEFERRY_DEVICE static void wake() {}
  MOEFERRY_DEVICE static void trap() { __trap(); }

  /// True when the clock is worth reading.
  MOEFERRY_DEVICE static bool pause(unsigned polls, std::uint32_t /*doorbell*/) {
    // After about a millisecond, half a microsecond more no longer matters.
    if (polls > 2048) __nanosleep(500);
    return polls % 64 == 0;
  }

  MOEFERRY_DEVICE static void prefetch(const void* address) { prefetch_to_l1(address); }

  MOEFERRY_DEVICE static void fill(std::byte* data, std::int64_t bytes, std::uint8_t value) {
    const std::int64_t head = min<std::int64_t>(-skew_of(data) & 15, bytes);
    const std::int64_t tail = head + ((bytes - head) & ~std::int64_t{15});
    if (thread() < head) data[thread()] = std::byte{value};
    if (tail + thread() < bytes) data[tail + thread()] = std::byte{value};
    const std::uint32_t word = value * 0x01010101U;
#pragma unroll 1
    for (std::int64_t at = head + 16 * thread(); at < tail; at += 16 * kThreads) {
      *reinterpret_cast<uint4*>(data + at) = {word, word, word, word};
    }
  }

  template <class Job, class SideWork = NoSideWork>
  MOEFERRY_DEVICE void scatter(const Job& job, Scratch scratch, SideWork side_work = {}) {
    begin_moving();
    side_work();
    if (job.items > 0) {
      const Mover mover = mover_in(scratch);
      Scatter<kExtra == Extra::kMicroscaling>(mover, job.format).run(job);
      if (port_.bulk()) {
        await_bulk_stores();
        fence_bulk_copies_of_global();
      }
    }
    end_moving();
  }

  template <class Job>
  MOEFERRY_DEVICE void weigh(const Job& job) {
    sync_block();
    if (kExtra == Extra::kWeighing && job.items > 0)
      weigh_rows({port_, nullptr, 0, &reserved().next_task}, job);
    end_moving();
  }

  template <class Job>
  MOEFERRY_DEVICE void reduce(const Job& job, Scratch scratch) {
    begin_moving();
    if (job.items > 0) {
      const Mover mover = mover_in(scratch);
      Reduce<Number>(mover, job.format, job.columns).run(job);
    }
    end_moving();
  }

 private:
  struct Reserved {
    std::uint64_t barriers[kWarps];
    int next_task;
    volatile int sink[kWarps];
  };
  static_assert(sizeof(Reserved) <= kReservedBytes);

  MOEFERRY_DEVICE static Reserved& reserved() { return *reinterpret_cast<Reserved*>(shared_memory); }

  MOEFERRY_DEVICE Mover mover_in(Scratch scratch) {
    // load_skewed() may read one vector past the last buffer.
    const int bytes = (scratch.bytes - 16) / kWarps & ~255;
    return {port_, scratch.data + thread() / 32 * bytes, bytes, &reserved().next_task};
  }

  /// Bulk copies go through the async proxy, which ordinary fences do not order. This orders them after all
  /// that this block has written or acquired.
  MOEFERRY_DEVICE void begin_moving() const {
    if (port_.bulk()) {
      fence_bulk_copies_of_global();
      fence_bulk_copies_of_shared();
    }
    sync_block();
  }

  MOEFERRY_DEVICE static void end_moving() {
    sync_block();
    if (thread() == 0) reserved().next_task = kWarps;
  }

  const DeviceView& device_;
  WarpPort port_;
  int block_ = static_cast<int>(blockIdx.x);
  int blocks_ = static_cast<int>(gridDim.x);
  bool faces_link_ = true;
};

}  // namespace moeferry::gpu
