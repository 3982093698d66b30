#pragma once

// The movers of a short kernel that works only on its rank's own memory; see protocol/common/rows.hpp. All
// blocks share one job, and rows go through registers. That keeps fewer bytes in flight than a link needs,
// but takes little code and no fence. Rows must be whole aligned vectors, and scales must be words.

#include "cuda/numbers.cuh"
#include "cuda/tasks.cuh"

namespace moeferry::gpu {

/// `Number` is the type that reduce() adds.
template <class Number = BFloat16>
class LocalMovers {
 public:
  /// A warp moves this much of a row at a time.
  static constexpr int kPieceBytes = 2048;

  /// The first item of this warp, in a job whose rows have `row_bytes`.
  MOEFERRY_DEVICE static int first_item(int row_bytes) {
    return first_task() / ceil_div(row_bytes, kPieceBytes);
  }

  /// All copies of an item must come from one row.
  template <class Job>
  MOEFERRY_DEVICE static void scatter(const Job& job) {
    each_piece(job, job.format.bytes, [&](const auto& item, int start) {
      const int at = start + 16 * lane();
      const int left = job.format.bytes - at;
      uint4 values[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * kWarpBytes < left) values[i] = vector_at(item.from.data + at + i * kWarpBytes);
      }
      // Each piece takes the next 32 words of the scales, and the last takes any that remain.
      const int first_word = start / kPieceBytes * 32 + lane();
      const bool is_last = start + kPieceBytes >= job.format.bytes;
      const int words = min(job.format.scale_bytes / 4, is_last ? INT32_MAX : first_word + 1);
      const std::uint32_t scale = first_word < words ? word_at(item.from, first_word) : 0;
#pragma unroll 1
      for (int k = lane(); k - lane() < job.width; k += 32) {
        const Row mine = k < job.width ? job.copy(item, k).to : Row{};
        each_lane(__ballot_sync(kWholeWarp, mine.data != nullptr), [&](int owner) {
          const Row to{from_lane(mine.data, owner), from_lane(mine.scales, owner),
                       __shfl_sync(kWholeWarp, static_cast<long long>(mine.scale_step), owner)};
#pragma unroll
          for (int i = 0; i < kVectors; ++i) {
            if (i * kWarpBytes < left) vector_at(to.data + at + i * kWarpBytes) = values[i];
          }
#pragma unroll 1
          for (int word = first_word; word < words; word += 32)
            word_at(to, word) = word == first_word ? scale : word_at(item.from, word);
        });
      }
    });
  }

  /// Neither rounds the terms nor encodes the sum, and takes all columns.
  template <class Job>
  MOEFERRY_DEVICE static void reduce(const Job& job) {
    const int bytes = job.columns.end * Number::kBytes;
    each_piece(job, bytes, [&](const auto& item, int start) {
      const int at = start + 16 * lane();
      Octet sums[kVectors] = {};
#pragma unroll 1
      for (int k = lane(); k - lane() < job.width; k += 32) {
        Term mine = k < job.width ? job.term(item, k) : Term{};
        if (!job.format.weighted) mine.weight = 1.0F;
        for (unsigned owners = __ballot_sync(kWholeWarp, mine.data != nullptr); owners != 0;)
          owners = add_next_terms(sums, mine, owners, at, bytes - at);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (at + i * kWarpBytes < bytes)
          vector_at(item.to + at + i * kWarpBytes) = narrow<Number>(sums[i], 0);
      }
    });
  }

 private:
  static constexpr int kWarpBytes = 32 * 16;
  static constexpr int kVectors = kPieceBytes / kWarpBytes;
  static constexpr int kTermsInFlight = 4;

  /// Neighbouring tasks fall to different SMs, since a row's pieces take alike and rows do not.
  MOEFERRY_DEVICE static int first_task() {
    return static_cast<int>(threadIdx.x / 32 * gridDim.x + blockIdx.x);
  }

  MOEFERRY_DEVICE static uint4& vector_at(const std::byte* address) {
    return *reinterpret_cast<uint4*>(const_cast<std::byte*>(address));
  }
  MOEFERRY_DEVICE static std::uint32_t& word_at(const Row& row, int word) {
    return *reinterpret_cast<std::uint32_t*>(row.scale_byte(4 * word));
  }

  /// Shares out the pieces of all rows among the warps, and calls `body(item, first byte)` for each.
  template <class Job, class Body>
  MOEFERRY_DEVICE static void each_piece(const Job& job, int row_bytes, Body&& body) {
    const int pieces = ceil_div(row_bytes, kPieceBytes);
#pragma unroll 1
    for (int task = first_task(); task < job.items * pieces; task += static_cast<int>(gridDim.x) * kWarps) {
      const auto item = job.locate(task / pieces);
      if (item.wanted) body(item, task % pieces * kPieceBytes);
    }
  }

  /// Adds the terms that the lowest lanes of `owners` hold, and returns the other lanes.
  MOEFERRY_DEVICE static unsigned add_next_terms(Octet (&sums)[kVectors], const Term& mine, unsigned owners,
                                                 int at, int left) {
    uint4 loaded[kTermsInFlight][kVectors] = {};
    unsigned rest = owners;
#pragma unroll
    for (auto& vectors : loaded) {
      if (rest == 0) break;
      const std::byte* from = from_lane(mine.data, __ffs(static_cast<int>(rest)) - 1) + at;
      rest &= rest - 1;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * kWarpBytes < left) vectors[i] = vector_at(from + i * kWarpBytes);
      }
    }
#pragma unroll
    for (const auto& vectors : loaded) {
      if (owners == 0) break;
      const float weight = __shfl_sync(kWholeWarp, mine.weight, __ffs(static_cast<int>(owners)) - 1);
      owners &= owners - 1;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        Octet values = widen_vector(vectors[i]);
        if (weight != 1.0F) scale(values, weight);
        add(sums[i], values);
      }
    }
    return rest;
  }

  /// A vector of FP32 fills half of the result.
  MOEFERRY_DEVICE static Octet widen_vector(uint4 vector) {
    if constexpr (Number::kBytes == 2) {
      return widen<Number>(vector);
    } else {
      return widen(vector, {});
    }
  }
};

}  // namespace moeferry::gpu
