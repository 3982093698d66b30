#pragma once

// Stores that bypass the cache. An output too large to stay there then costs one trip to memory and not two.

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace moeferry::cpu {

inline constexpr std::int64_t kLeastStreamedBytes = 8 << 20;

inline void stream_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __x86_64__
  if (bytes >= 64) {
    done = -reinterpret_cast<std::uintptr_t>(to) % 16;
    if (done != 0) std::memcpy(to, from, done);
    for (; done + 16 <= bytes; done += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    }
  }
#endif
  if (done != bytes) std::memcpy(to + done, from + done, bytes - done);
}

/// An ordinary release does not cover streamed stores.
inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace moeferry::cpu
