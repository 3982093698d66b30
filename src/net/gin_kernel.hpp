#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cstddef>
#include <cstdint>

#include "protocol/common/monitor.hpp"

static_assert(NCCL_VERSION_CODE == MOEFERRY_NCCL_VERSION_CODE,
              "the compiler finds the headers of another NCCL before those that CMake chose");

namespace moeferry::gin {

/// From this release on signals can be weak, as EFA needs, and a flush takes a timeout.
#define MOEFERRY_GIN_HAS_TIMEOUTS (NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0))

#ifdef __CUDACC__
#if MOEFERRY_GIN_HAS_TIMEOUTS
using Increment = ncclGin_WeakSignalInc;
#else
using Increment = ncclGin_SignalInc;
#endif
#endif
/// EFA's signals are narrower than 64 bits.
inline constexpr int kSignalBits = 16;

/// The kernel is one warp, with a thread for each chunk in either direction.
inline constexpr int kThreads = 32;

/// What the kernel reaches the network and its rank through.
struct Port {
  ncclDevComm communicator;
  ncclWindow_t window;  ///< The arena, as registered with NCCL.
  std::byte* arena;
  LocalState* local;
  Monitor* monitor;
};

/// The link that one chunk takes (see GinLinks::Link), and the number of contexts that it is striped over.
struct Route {
  std::int16_t peer;
  std::int16_t link_here;
  std::int16_t link_there;
  std::int16_t stripes;
};

struct Send {
  Route route;
  std::int64_t offset;
  std::int64_t peer_offset;
  std::int64_t most_bytes;
};

/// The kernel's argument. It invites the first `invitations` of `receives`, puts each of `sends` once that
/// has been invited, and waits for the first `arrivals` of `receives`.
struct Transfers {
  Port port;
  int first_context;
  int contexts;
  int invitations;
  int puts;
  int arrivals;
  Route receives[kThreads];
  Send sends[kThreads];
};

const void* kernel();
/// One warp that takes a GinPuts, and waits until its puts have arrived. It gives up after kFlushPatienceNs.
const void* flush_kernel();
inline constexpr Word kFlushPatienceNs = 1'000'000'000;

}  // namespace moeferry::gin
