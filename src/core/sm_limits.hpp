#pragma once

#include <algorithm>

namespace moeferry {

/// A block takes a whole SM. If a call could take them all, it and a collective on another stream would wait
/// for each other whenever two GPUs start them in different orders. NCCL takes at most this many by default.
inline constexpr int kSpareSms = 32;
inline constexpr int kUsualSms = 16;

/// The most SMs on which one of the `ranks` of a GPU may wait for its peers.
constexpr int most_waiting_sms(int sms, int ranks) {
  if (ranks == 1) return std::max(sms - kSpareSms, sms / 2);
  // The others may all wait while one rank still computes. Its GEMMs run in clusters of up to 8 blocks, which
  // start only where 8 SMs of one GPC are free. With half of the GPU free, some GPC has them.
  return std::max(sms / 2 / (ranks - 1), kUsualSms);
}

}  // namespace moeferry
