#include "core/net_transport.hpp"
#include "net/gin_puts.hpp"

// A put could overwrite a box that its receiver still reads. So a chunk is put only after the receiver has
// signalled an invitation, and the next invitation on that link and parity follows the chunk's arrival. Hence
// each signal is at most one ahead of its reader, and nothing relies on the order of two puts. Every kernel
// ends with a flush, so no put ever has to wait for room in a queue.

namespace moeferry::gin {
namespace {

constexpr unsigned kWholeWarp = 0xffffffff;
constexpr Word kLookEveryNs = 1'000'000;
[[maybe_unused]] constexpr std::uint64_t kSliceCycles = 1'000'000;
constexpr std::int64_t kStripeAlignment = 4096;

__device__ ncclGinSignal_t invited(int link) { return 2 * link; }
__device__ ncclGinSignal_t arrived(int link) { return 2 * link + 1; }

/// Consumes an increment of the signal, if there is one. Its shadow, in device memory, counts those consumed.
__device__ bool take(const ncclGin& network, ncclGinSignal_t signal) {
  std::uint64_t& taken = *network.getSignalShadowPtr(signal);
  if (network.readSignal(signal, kSignalBits) == taken % (1 << kSignalBits)) return false;
  ++taken;
  return true;
}

class TransferThread {
 public:
  __device__ explicit TransferThread(const Transfers& transfers)
      : transfers_(transfers), port_(transfers.port), thread_(threadIdx.x) {}

  __device__ void run() {
    // A graph can replay this kernel after a halt has freed NCCL's memory. So check before touching that.
    const bool halted = is_halted();
    if (any(load_relaxed(&port_.local->broken) != 0 || load_relaxed(&port_.local->failed_epoch) != 0)) return;
    if (any(halted)) return report(kHalted);

    if (thread_ < transfers_.invitations) invite(transfers_.receives[thread_]);
    if (!exchange() || !flush()) report(breakdown_);
  }

 private:
  __device__ static bool any(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }
  __device__ bool is_halted() const { return load_relaxed(&port_.monitor->halt) != 0; }
  __device__ ncclGin stripe(int index) const {
    return {port_.communicator, transfers_.first_context + index};
  }
  __device__ ncclTeam world() const { return ncclTeamWorld(port_.communicator); }

  __device__ void invite(const Route& route) const {
    stripe(0).signal(world(), route.peer, Increment{invited(route.link_there)});
  }

  __device__ bool exchange() {
    const Send& send = transfers_.sends[thread_];
    const Route& receive = transfers_.receives[thread_];
    unsent_ = thread_ < transfers_.puts;
    stripes_due_ = thread_ < transfers_.arrivals ? receive.stripes : 0;
    do {
      if (unsent_ && take(stripe(0), invited(send.route.link_here))) {
        put(send);
        unsent_ = false;
      }
      if (stripes_due_ > 0 && take(stripe(stripes_due_ - 1), arrived(receive.link_here))) --stripes_due_;
      if (!any(unsent_ || stripes_due_ > 0)) return true;
    } while (again());
    return false;
  }

  /// The receiver does not know the size, so every stripe signals, even an empty one.
  __device__ void put(const Send& send) const {
    const Route& route = send.route;
    const auto& head = *reinterpret_cast<const ChunkHead*>(port_.arena + send.offset);
    const std::int64_t bytes = min<std::int64_t>(head.bytes, send.most_bytes);
    const std::int64_t share = round_up((bytes + route.stripes - 1) / route.stripes, kStripeAlignment);
    const Increment arrival{arrived(route.link_there)};
    MOEFERRY_UNROLL(1)
    for (int index = 0; index < route.stripes; ++index) {
      const std::int64_t begin = index * share;
      if (begin < bytes) {
        stripe(index).put(world(), route.peer, port_.window, send.peer_offset + begin, port_.window,
                          send.offset + begin, min(share, bytes - begin), arrival);
      } else {
        stripe(index).signal(world(), route.peer, arrival);
      }
    }
  }

  /// Waits until the network has read the sends.
  __device__ bool flush() {
    MOEFERRY_UNROLL(1)
    for (int index = 0; index < transfers_.contexts; ++index) {
#if MOEFERRY_GIN_HAS_TIMEOUTS
      while (any(stripe(index).flush(ncclCoopWarp(), cuda::memory_order_acquire, ncclGin_None(),
                                     kSliceCycles) != ncclSuccess)) {
        if (!again()) return false;
      }
#else
      // This flush has no timeout. If stuck, it ends on Monitor::halt, which the host sets at its own
      // deadline.
      stripe(index).flush(ncclCoopWarp());
      if (any(is_halted())) return false;
#endif
    }
    return true;
  }

  /// Whether to poll again. False, on the whole warp, after a halt, another kernel's failure or the timeout.
  __device__ bool again() {
    const Word now = __shfl_sync(kWholeWarp, nanoseconds(), 0);
    if (began_ == 0) began_ = looked_ = now;
    if (now - looked_ < kLookEveryNs) return true;
    looked_ = now;
    if (any(is_halted() || load_relaxed(&port_.local->broken) != 0)) return false;
    // This rank may itself have been held up past the deadline, so it polls on for one more period first.
    if (expired_) breakdown_ = kTimedOut;
    expired_ = now - began_ >= load_relaxed(&port_.monitor->timeout_ns);
    return breakdown_ != kTimedOut;
  }

  /// Tells the host why this kernel gave up, unless another has.
  __device__ void report(Breakdown breakdown) const {
    if (!any(thread_ == 0 && add_acquire_release(&port_.local->broken, 1) == 0)) return;
    if (breakdown == kTimedOut) blame();
    __threadfence_system();
    __syncwarp();
    if (thread_ == 0) store_release(&port_.monitor->breakdown, breakdown);
  }

  /// A flush does not say for whom it waits, so then every peer is suspect.
  __device__ void blame() const {
    const bool flushing = !any(unsent_ || stripes_due_ > 0);
    if (unsent_ || (flushing && thread_ < transfers_.puts)) {
      port_.monitor->blame[transfers_.sends[thread_].route.peer] = kMissing;
    }
    if (stripes_due_ > 0 || (flushing && thread_ < transfers_.invitations)) {
      port_.monitor->blame[transfers_.receives[thread_].peer] = kMissing;
    }
  }

  const Transfers& transfers_;
  const Port& port_;
  int thread_;
  bool unsent_ = false;
  int stripes_due_ = 0;
  Word began_ = 0;
  Word looked_ = 0;
  bool expired_ = false;
  Breakdown breakdown_ = kHalted;
};

__global__ __launch_bounds__(kThreads) void transfer_chunks(const __grid_constant__ Transfers transfers) {
  TransferThread(transfers).run();
}

__global__ __launch_bounds__(kThreads) void flush_puts(const gpu::GinPuts* puts) {
  [[maybe_unused]] const Word began = nanoseconds();
  for (int context = 0; context < puts->contexts; ++context) {
    const ncclGin network(puts->communicator, context);
#if MOEFERRY_GIN_HAS_TIMEOUTS
    while (__any_sync(kWholeWarp, network.flush(ncclCoopWarp(), cuda::memory_order_acquire, ncclGin_None(),
                                                kSliceCycles) != ncclSuccess)) {
      if (__any_sync(kWholeWarp, nanoseconds() - began > kFlushPatienceNs)) return;
    }
#else
    // The host ends this, through the communicator's abort flag.
    network.flush(ncclCoopWarp());
#endif
  }
}

}  // namespace

const void* flush_kernel() { return reinterpret_cast<const void*>(flush_puts); }
const void* kernel() { return reinterpret_cast<const void*>(transfer_chunks); }

}  // namespace moeferry::gin
