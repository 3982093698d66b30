#pragma once

#include "net/gin_kernel.hpp"

namespace moeferry::gpu {

/// What a trip's kernel puts through. It lies in device memory, and has the functions of a PutPort.
struct GinPuts {
  struct Link {
    std::int16_t here;
    std::int16_t there;
  };

#ifdef __CUDACC__
  __device__ void put(int peer, int signal, std::int64_t from, std::int64_t to, std::int64_t bytes) const {
    context_of(signal).put(ncclTeamWorld(communicator), peer, window, to, window, from, bytes,
                           gin::Increment{signal_of(links[peer].there, signal)}, ncclGin_None(),
                           ncclCoopThread(), ncclGin_None(), cuda::thread_scope_thread,
                           cuda::thread_scope_system);
  }

  __device__ void put_word(int peer, std::int64_t to, Word word) const {
    context_of(0).putValue(ncclTeamWorld(communicator), peer, window, to, word);
  }

  __device__ Word arrivals(int peer, int signal) const {
    return context_of(signal).readSignal(signal_of(links[peer].here, signal), gin::kSignalBits);
  }

  __device__ ncclGin context_of(int signal) const { return {communicator, signal % contexts}; }
  __device__ ncclGinSignal_t signal_of(int link, int signal) const {
    return first_signal + link * ceil_div(TripLayout::kSets, contexts) + signal / contexts;
  }
#endif

  ncclDevComm communicator;
  ncclWindow_t window;
  int contexts;
  int first_signal;
  Link links[kMaxRanks];  ///< By peer; see GinLinks::Link.
};

}  // namespace moeferry::gpu
