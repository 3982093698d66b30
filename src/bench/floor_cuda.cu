// Each warp works alone on pieces of rows, through its own slot of shared memory. Before SM90 there are no
// bulk copies, and the warp moves 16-byte vectors directly.

#include <cuda_bf16.h>

#include <algorithm>

#include "bench/floor.hpp"
#include "bench/floor_ptx.cuh"
#include "verify/cuda_check.hpp"

namespace moeferry::bench {
namespace {

using verify::check_cuda;

constexpr int kWarps = 16;
constexpr int kLanes = 32;
constexpr unsigned kAllLanes = ~0U;
constexpr int kVector = sizeof(uint4);
constexpr int kLine = 128;
constexpr int kLargestSlot = 14 << 10;
constexpr int kCombinePiece = 2048;

// How a call's rows are cut into pieces.
struct Cut {
  int piece_bytes;
  int pieces_per_row;
  int slot_bytes;
};

// Walks one warp's pieces, with the next piece's plan already on its way. Neighbouring pieces go to different
// blocks, so that a single token keeps every SM busy.
class Pieces {
 public:
  __device__ Pieces(const FloorCall& call, const Cut& cut)
      : call_(call), cut_(cut), index_(threadIdx.x / kLanes * gridDim.x + blockIdx.x), next_(load_stop()) {}

  __device__ bool advance() {
    const unsigned token = index_ / cut_.pieces_per_row;
    if (token >= call_.tokens) return false;
    const int start = (index_ - token * cut_.pieces_per_row) * cut_.piece_bytes;
    bytes = min(cut_.piece_bytes, call_.row_bytes - start);
    local = call_.local + token * call_.pitch + start;
    remote = next_ != nullptr ? next_ + start : nullptr;
    index_ += kWarps * gridDim.x;
    next_ = load_stop();
    return true;
  }

  std::byte* remote = nullptr;  ///< This lane's destination, if it has one.
  std::byte* local = nullptr;
  int bytes = 0;

 private:
  __device__ std::byte* load_stop() const {
    const std::int64_t token = index_ / cut_.pieces_per_row;
    const int lane = threadIdx.x % kLanes;
    if (token >= call_.tokens || lane >= call_.stops_per_token) return nullptr;
    return call_.stops[token * call_.stops_per_token + lane];
  }

  const FloorCall& call_;
  const Cut& cut_;
  unsigned index_;
  std::byte* next_;
};

// The last warp signals, with one fence for all its lanes, while the first one already waits.
__device__ void signal_peers(const FloorCall& call) {
  const unsigned peer = kWarps * kLanes - 1 - threadIdx.x;
  if (peer < call.ranks) ptx::add_release(&call.flags[peer]->arrived[call.rank]);
}

__device__ void await_peers(const FloorCall& call, std::uint32_t signals) {
  if (threadIdx.x >= call.ranks) return;
  FloorFlags& mine = *call.own_flags;
  std::uint64_t start = 0;
  for (unsigned spins = 1; ptx::load_acquire(&mine.arrived[threadIdx.x]) < signals; ++spins) {
    if (spins % 1024 != 0) continue;
    if (ptx::load_acquire(&mine.timed_out) != 0) return;
    if (start == 0) start = ptx::nanoseconds();
    if (ptx::nanoseconds() - start > kFloorPatienceNs) atomicExch(&mine.timed_out, 1);
  }
}

[[maybe_unused]] __device__ std::byte* from_lane(std::byte* pointer, int lane) {
  return reinterpret_cast<std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), lane));
}

struct Sum {
  float2 pairs[4] = {};

  __device__ void add(uint4 vector) {
    const std::uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i].x += __uint_as_float(words[i] << 16);
      pairs[i].y += __uint_as_float(words[i] & 0xffff0000);
    }
  }
  __device__ uint4 rounded() const {
    std::uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __nv_bfloat162_raw pair = __float22bfloat162_rn(pairs[i]);
      words[i] = pair.x | static_cast<std::uint32_t>(pair.y) << 16;
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

#if MOEFERRY_FLOOR_BULK

class Mover {
 public:
  __device__ explicit Mover(const Cut& cut) : slot_bytes_(cut.slot_bytes) {
    extern __shared__ __align__(kLine) std::byte slots[];
    __shared__ std::uint64_t barriers[kWarps];
    slot_ = slots + threadIdx.x / kLanes * cut.slot_bytes;
    barrier_ = &barriers[threadIdx.x / kLanes];
    if (lane_ == 0) ptx::init_barrier(barrier_);
    __syncwarp();
  }

  __device__ void push(const Pieces& piece) {
    if (lane_ == 0) {
      ptx::expect_bytes(barrier_, piece.bytes);
      ptx::bulk_load(slot_, piece.local, piece.bytes, barrier_);
    }
    std::byte* const remote = piece.remote;
    ptx::wait_barrier(barrier_, phase_);
    if (remote != nullptr) ptx::bulk_store(remote, slot_, piece.bytes);
    ptx::wait_stores_read();
    __syncwarp();
  }

  __device__ void pull(const Pieces& piece) {
    const std::byte* const remote = piece.remote;
    const int count = __popc(__ballot_sync(kAllLanes, remote != nullptr));
    const int share = slot_bytes_ / max(count, 1) / kLine * kLine;
    for (int done = 0; done < piece.bytes; done += share) {
      const int bytes = min(share, piece.bytes - done);
      if (lane_ == 0) ptx::expect_bytes(barrier_, bytes * count);
      __syncwarp();
      if (remote != nullptr) ptx::bulk_load(slot_ + lane_ * share, remote + done, bytes, barrier_);
      ptx::wait_barrier(barrier_, phase_);
#pragma unroll 2
      for (int at = lane_ * kVector; at < bytes; at += kLanes * kVector) {
        Sum sum;
#pragma unroll 4
        for (int i = 0; i < count; ++i) sum.add(*reinterpret_cast<const uint4*>(slot_ + i * share + at));
        *reinterpret_cast<uint4*>(piece.local + done + at) = sum.rounded();
      }
      __syncwarp();
    }
  }

  __device__ static void after_pushing() {
    ptx::wait_stores_written();
    ptx::proxy_fence();
  }
  __device__ static void before_pulling() { ptx::proxy_fence(); }

 private:
  const int lane_ = threadIdx.x % kLanes;
  int slot_bytes_;
  std::byte* slot_;
  std::uint64_t* barrier_;
  std::uint32_t phase_ = 0;
};

#else

class Mover {
 public:
  __device__ explicit Mover(const Cut&) {}

  __device__ void push(const Pieces& piece) {
    for_each_step(piece, [&](int at, std::byte* remote, int count) {
      uint4 vectors[kUnroll];
      for_each_vector(piece, at, [&](int i, int offset) {
        vectors[i] = *reinterpret_cast<uint4*>(piece.local + offset);
      });
      for (int stop = 0; stop < count; ++stop) {
        std::byte* const to = from_lane(remote, stop);
        for_each_vector(piece, at,
                        [&](int i, int offset) { *reinterpret_cast<uint4*>(to + offset) = vectors[i]; });
      }
    });
  }

  __device__ void pull(const Pieces& piece) {
    for_each_step(piece, [&](int at, std::byte* remote, int count) {
      Sum sums[kUnroll];
#pragma unroll 4
      for (int stop = 0; stop < count; ++stop) {
        const std::byte* const from = from_lane(remote, stop);
        for_each_vector(piece, at, [&](int i, int offset) {
          sums[i].add(__ldcg(reinterpret_cast<const uint4*>(from + offset)));
        });
      }
      for_each_vector(piece, at, [&](int i, int offset) {
        *reinterpret_cast<uint4*>(piece.local + offset) = sums[i].rounded();
      });
    });
  }

  __device__ static void after_pushing() {}
  __device__ static void before_pulling() {}

 private:
  static constexpr int kUnroll = 4;

  template <typename Step>
  __device__ static void for_each_step(const Pieces& piece, Step step) {
    std::byte* const remote = piece.remote;
    const int count = __popc(__ballot_sync(kAllLanes, remote != nullptr));
    for (int at = 0; at < piece.bytes; at += kUnroll * kLanes * kVector) step(at, remote, count);
  }

  template <typename Visit>
  __device__ static void for_each_vector(const Pieces& piece, int at, Visit visit) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int offset = at + (i * kLanes + threadIdx.x % kLanes) * kVector;
      if (offset < piece.bytes) visit(i, offset);
    }
  }
};

#endif

// The arguments that are read first share a cache line.
__global__ void __launch_bounds__(kWarps* kLanes, 1)
    floor_dispatch(const __grid_constant__ Cut cut, const __grid_constant__ FloorCall call) {
  std::uint32_t& counter = call.own_flags->calls[blockIdx.x];
  const std::uint32_t calls = counter + 1;
  Pieces pieces(call, cut);
  Mover mover(cut);
  while (pieces.advance()) mover.push(pieces);
  Mover::after_pushing();
  __syncthreads();
  signal_peers(call);
  if (blockIdx.x != 0) return;
  await_peers(call, calls * gridDim.x);
  if (threadIdx.x == 0) counter = calls;
}

__global__ void __launch_bounds__(kWarps* kLanes, 1)
    floor_combine(const __grid_constant__ Cut cut, const __grid_constant__ FloorCall call) {
  if (blockIdx.x == 0) signal_peers(call);
  std::uint32_t& counter = call.own_flags->calls[blockIdx.x];
  const std::uint32_t calls = counter + 1;
  Pieces pieces(call, cut);
  Mover mover(cut);
  bool more = pieces.advance();
  await_peers(call, calls);
  __syncthreads();
  if (threadIdx.x == 0) counter = calls;
  Mover::before_pulling();
  for (; more; more = pieces.advance()) mover.pull(pieces);
}

__global__ void pause_stream(std::uint64_t nanoseconds) {
  const std::uint64_t start = ptx::nanoseconds();
  while (ptx::nanoseconds() - start < nanoseconds) __nanosleep(1000);
}

// Equal pieces of at most `largest` bytes, and smaller ones while some warp would have nothing to do.
Cut cut_rows(const FloorCall& call, int blocks, int shared_bytes, int largest) {
  constexpr int kSmallestPiece = kLanes * kVector;
  const auto divide_up = [](int a, int b) { return (a + b - 1) / b; };
  const int pieces = std::max(divide_up(call.row_bytes, largest), blocks * kWarps / std::max(call.tokens, 1));
  const int piece_bytes =
      std::max(kSmallestPiece, divide_up(divide_up(call.row_bytes, pieces), kLine) * kLine);
  return {piece_bytes, divide_up(call.row_bytes, piece_bytes), shared_bytes / kWarps};
}

}  // namespace

int prepare_floor_cuda(int devices) {
  int self = 0;
  check_cuda(cudaGetDevice(&self), "cudaGetDevice");
  for (int peer = 0; peer < devices; ++peer) {
    const cudaError_t status = peer == self ? cudaSuccess : cudaDeviceEnablePeerAccess(peer, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check_cuda(status, "cudaDeviceEnablePeerAccess");
    cudaGetLastError();
  }
  int limit = 0;
  check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, self),
             "reading the shared memory limit");
  const int shared_bytes = kWarps * std::min(kLargestSlot, (limit - 1024) / kWarps / kLine * kLine);
  for (const auto kernel : {floor_dispatch, floor_combine}) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
               "cudaFuncSetAttribute");
  }
  return shared_bytes;
}

void floor_dispatch_cuda(const FloorCall& call, int blocks, int shared_bytes, Stream stream) {
  floor_dispatch<<<blocks, kWarps * kLanes, shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      cut_rows(call, blocks, shared_bytes, shared_bytes / kWarps), call);
  check_cuda(cudaGetLastError(), "launching the floor's dispatch");
}

void floor_combine_cuda(const FloorCall& call, int blocks, int shared_bytes, Stream stream) {
  floor_combine<<<blocks, kWarps * kLanes, shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      cut_rows(call, blocks, shared_bytes, kCombinePiece), call);
  check_cuda(cudaGetLastError(), "launching the floor's combine");
}

void queue_pause(int microseconds, Stream stream) {
  pause_stream<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(std::uint64_t{1000} * microseconds);
  check_cuda(cudaGetLastError(), "launching a pause");
}

}  // namespace moeferry::bench
