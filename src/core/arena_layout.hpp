#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "moeferry/types.hpp"

namespace moeferry {

/// Blocks of workers in one call.
inline constexpr int kMaxBlocks = 256;
inline constexpr int kMaxZeroCopySlots = 1024;
/// 8-byte words reserved for each call header.
inline constexpr int kHeaderWords = 32;

/// The sizes of the parts of an arena that depend on the caller's shapes.
struct ArenaSizes {
  std::int64_t record_share = 0;      ///< Routing records from one rank, in one call or round.
  std::int64_t mailbox = 0;           ///< Rows that are pushed without asking first, in one call.
  std::int64_t kept = 0;              ///< The biases and weights of one split combine, until its finish.
  std::int64_t trips = 0;             ///< The boxes of a TripLayout.
  std::int64_t sums = 0;              ///< The rows that are summed ahead of a small combine.
  std::int64_t stage = 0;             ///< Rows of one round of a larger owned call.
  std::int64_t zero_copy_buffer = 0;  ///< A slot has two: one for dispatch, one for combine.
  int zero_copy_buffers = 0;
};

/// Byte offsets into a rank's arena, the same on every rank. Peers write the control words and the owner
/// polls them. They come first and depend on the rank count alone, so no shape can leave payload where a
/// later call expects a flag. Whatever takes an `epoch` exists twice, for even and odd ones.
class ArenaLayout {
 public:
  ArenaLayout() = default;
  ArenaLayout(int ranks, const ArenaSizes& sizes);

  ArenaSizes sizes;
  std::int64_t bytes = 0;

  MOEFERRY_HD static constexpr std::int64_t doorbell() { return 0; }
  /// The last epoch that `rank` has left.
  MOEFERRY_HD static constexpr std::int64_t retired(int rank) { return kLine + 16 * rank; }
  /// Whether `rank` has itself been waiting for long.
  MOEFERRY_HD static constexpr std::int64_t stalled(int rank) { return retired(rank) + 8; }
  /// What `rank` has done since a call failed or a mask was lifted: a RecoveryWords.
  MOEFERRY_HD std::int64_t recovery(int rank) const { return retired(ranks_) + 32 * rank; }
  MOEFERRY_HD std::int64_t flag(int rank, int block) const {
    return flags_ + 8 * (rank * kMaxBlocks + block);
  }
  MOEFERRY_HD std::int64_t header(std::uint64_t epoch, int rank) const {
    return headers_ + 8 * kHeaderWords * copy(epoch, rank);
  }
  /// What `rank` sends to each rank, then to each expert position.
  MOEFERRY_HD std::int64_t counts(std::uint64_t epoch, int rank) const {
    return counts_ + 8 * (ranks_ + kMaxExperts) * copy(epoch, rank);
  }
  MOEFERRY_HD std::int64_t records(std::uint64_t epoch, int rank) const {
    return records_ + sizes.record_share * copy(epoch, rank);
  }
  MOEFERRY_HD std::int64_t mailbox(std::uint64_t epoch) const {
    return mailboxes_ + sizes.mailbox * static_cast<int>(epoch & 1);
  }
  /// Room for the biases and weights of one of the two unfinished split combines. No peer touches it.
  std::int64_t kept(int which) const { return stage_ - (2 - which) * sizes.kept; }
  /// No peer touches this either.
  std::int64_t sums() const { return kept(0) - sizes.sums; }
  std::int64_t trips() const { return sums() - sizes.trips; }
  MOEFERRY_HD std::int64_t stage() const { return stage_; }
  MOEFERRY_HD std::int64_t zero_copy(int buffer) const {
    return zero_copy_ + sizes.zero_copy_buffer * buffer;
  }

 private:
  static constexpr int kLine = 128;

  MOEFERRY_HD std::int64_t copy(std::uint64_t epoch, int rank) const {
    return static_cast<int>(epoch & 1) * ranks_ + rank;
  }

  int ranks_ = 0;
  std::int64_t flags_ = 0;
  std::int64_t headers_ = 0;
  std::int64_t counts_ = 0;
  std::int64_t records_ = 0;
  std::int64_t mailboxes_ = 0;
  std::int64_t stage_ = 0;
  std::int64_t zero_copy_ = 0;
};

/// An offset into a rank's pool, as one word of a header. 0 names none.
struct PoolPlace {
  static constexpr int kUnit = 16;
  static constexpr std::uint32_t of(std::int64_t offset) {
    return static_cast<std::uint32_t>(offset / kUnit) + 1;
  }
  MOEFERRY_HD static std::int64_t offset(std::uint32_t place) { return (std::int64_t{place} - 1) * kUnit; }
};

/// The distance between rows in a mailbox or the stage. Long rows start on a cache line.
constexpr std::int64_t staged_stride(std::int64_t row_bytes, std::int64_t scale_bytes) {
  const std::int64_t bytes = round_up(row_bytes, 16) + scale_bytes;
  return round_up(bytes, bytes >= 1024 ? 128 : 16);
}

}  // namespace moeferry
