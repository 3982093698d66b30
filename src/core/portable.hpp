#pragma once

// What host and device code share.

#include <cstdint>

#ifdef __CUDACC__
#define MOEFERRY_HD __host__ __device__ __forceinline__
#else
#define MOEFERRY_HD inline
#endif

#ifdef __CUDA_ARCH__
#define MOEFERRY_UNROLL(count) _Pragma(MOEFERRY_QUOTE(unroll count))
#define MOEFERRY_QUOTE(words) #words
#else
#define MOEFERRY_UNROLL(count)
#endif

namespace moeferry {

template <class T>
MOEFERRY_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MOEFERRY_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T, class Unit>
MOEFERRY_HD constexpr T ceil_div(T value, Unit unit) {
  return (value + static_cast<T>(unit) - 1) / static_cast<T>(unit);
}

template <class T, class Unit>
MOEFERRY_HD constexpr T round_up(T value, Unit unit) {
  return ceil_div(value, unit) * static_cast<T>(unit);
}

/// Whether `index` lies in [0, limit).
MOEFERRY_HD constexpr bool is_below(int index, int limit) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(limit);
}

struct Range {
  int begin;
  int end;

  MOEFERRY_HD constexpr int size() const { return end - begin; }

  /// One of `parts` consecutive pieces that differ in size by at most 1, the larger ones first.
  MOEFERRY_HD constexpr Range part(int index, int parts) const {
    const int base = static_cast<int>(static_cast<unsigned>(size()) / static_cast<unsigned>(parts));
    const int extra = size() - base * parts;
    const int first = begin + index * base + smaller(index, extra);
    return {first, first + base + (index < extra ? 1 : 0)};
  }
};

}  // namespace moeferry
