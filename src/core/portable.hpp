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

#ifdef __CUDACC__
__device__ __forceinline__ std::uint64_t nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

template <class T>
MOEFERRY_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MOEFERRY_HD constexpr T max(T a, T b) {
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

/// How many of the indices below `count` satisfy `holds`, given that those come first.
template <class Holds>
MOEFERRY_HD int partition_point(int count, Holds&& holds) {
  int first = 0;
  while (first < count) {
    const int middle = first + (count - first) / 2;
    if (holds(middle)) {
      first = middle + 1;
    } else {
      count = middle;
    }
  }
  return first;
}

/// Divides numbers from 0 to 2^31 - 1 with a multiplication. A GPU takes some 25 dependent instructions to
/// divide.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value) : value_(value) {
    while (std::int64_t{1} << (shift_ - 31) < value) ++shift_;
    if (value > 0) multiplier_ = static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift_, value));
  }

  MOEFERRY_HD constexpr int value() const { return value_; }
  MOEFERRY_HD constexpr int divide(int number) const {
    return static_cast<int>(static_cast<std::uint32_t>(number) * std::uint64_t{multiplier_} >> shift_);
  }
  MOEFERRY_HD constexpr int remainder(int number) const { return number - divide(number) * value_; }

 private:
  int value_ = 0;
  int shift_ = 31;
  std::uint32_t multiplier_ = 0;
};

struct Range {
  int begin;
  int end;

  MOEFERRY_HD constexpr int size() const { return end - begin; }

  /// One of `parts` consecutive pieces that differ in size by at most 1, the larger ones first.
  MOEFERRY_HD constexpr Range part(int index, const Divisor& parts) const {
    const int base = parts.divide(size());
    const int extra = size() - base * parts.value();
    const int first = begin + index * base + min(index, extra);
    return {first, first + base + (index < extra ? 1 : 0)};
  }

  /// One of the consecutive pieces of 2^`log_parts`, the last ones shorter or empty.
  MOEFERRY_HD constexpr Range part_of_power(int index, int log_parts) const {
    const int length = (size() + (1 << log_parts) - 1) >> log_parts;
    return {min(begin + index * length, end), min(begin + (index + 1) * length, end)};
  }
};

}  // namespace moeferry
