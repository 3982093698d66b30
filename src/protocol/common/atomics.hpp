#pragma once

// Memory operations of the protocol. Loads and stores have system scope, since the other side may be another
// GPU or the host. Additions have the scope of one GPU. A GPU orders memory between kernels, and the CPU back
// end has no such boundary, so there even relaxed loads acquire and relaxed stores release.

#include <atomic>
#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace moeferry {

using Word = std::uint64_t;

#ifdef __CUDA_ARCH__

MOEFERRY_HD Word load_relaxed(const Word* at) {
  Word value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at));
  return value;
}
MOEFERRY_HD Word load_acquire(const Word* at) {
  Word value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
MOEFERRY_HD std::uint32_t load_acquire(const std::uint32_t* at) {
  std::uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
MOEFERRY_HD void store_relaxed(Word* at, Word value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
MOEFERRY_HD void store_release(Word* at, Word value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
MOEFERRY_HD Word add_acquire_release(Word* at, Word value) {
  Word before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(at), "l"(value)
               : "memory");
  return before;
}
MOEFERRY_HD Word fetch_add_relaxed(Word* at, Word value) {
  Word before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(at), "l"(value));
  return before;
}
MOEFERRY_HD void add_relaxed(Word* at, Word value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(value));
}
MOEFERRY_HD void fence_system() { __threadfence_system(); }

// These act on a block's workspace.
MOEFERRY_HD std::uint32_t block_or(std::uint32_t* at, std::uint32_t bits) { return atomicOr(at, bits); }
MOEFERRY_HD void block_max(int* at, int value) { atomicMax(at, value); }
MOEFERRY_HD int block_load(const int* at) { return *static_cast<const volatile int*>(at); }

MOEFERRY_HD int count_bits(std::uint32_t bits) { return __popc(bits); }
MOEFERRY_HD int floor_log2(int value) { return 31 - __clz(value); }

#else

inline Word load_acquire(const Word* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline std::uint32_t load_acquire(const std::uint32_t* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline Word load_relaxed(const Word* at) { return load_acquire(at); }
inline void store_release(Word* at, Word value) {
  std::atomic_ref(*at).store(value, std::memory_order_release);
}
inline void store_relaxed(Word* at, Word value) { store_release(at, value); }
inline Word add_acquire_release(Word* at, Word value) { return std::atomic_ref(*at).fetch_add(value); }
inline Word fetch_add_relaxed(Word* at, Word value) { return add_acquire_release(at, value); }
inline void add_relaxed(Word* at, Word value) {
  std::atomic_ref(*at).fetch_add(value, std::memory_order_relaxed);
}
inline void fence_system() {}

inline std::uint32_t block_or(std::uint32_t* at, std::uint32_t bits) {
  return std::atomic_ref(*at).fetch_or(bits, std::memory_order_relaxed);
}
inline int block_load(const int* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
inline void block_max(int* at, int value) {
  const std::atomic_ref<int> target(*at);
  int seen = block_load(at);
  while (seen < value && !target.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

inline int count_bits(std::uint32_t bits) { return std::popcount(bits); }
inline int floor_log2(int value) { return 31 - std::countl_zero(static_cast<unsigned>(value)); }

#endif

}  // namespace moeferry
