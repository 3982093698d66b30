#include "core/arena_layout.hpp"

#include <initializer_list>

namespace moeferry {

ArenaLayout::ArenaLayout(int ranks, const ArenaSizes& wanted) : sizes(wanted), ranks_(ranks) {
  constexpr std::int64_t kPartAlignment = 1024;
  for (std::int64_t* size : {&sizes.record_share, &sizes.mailbox, &sizes.trips, &sizes.sums, &sizes.kept,
                             &sizes.stage, &sizes.zero_copy_buffer}) {
    *size = round_up(*size, kPartAlignment);
  }

  bytes = round_up(recovery(ranks), kPartAlignment);
  const auto reserve = [this](std::int64_t size) {
    const std::int64_t offset = bytes;
    bytes += round_up(size, kPartAlignment);
    return offset;
  };
  const std::int64_t copies = 2 * ranks;
  flags_ = reserve(std::int64_t{8} * ranks * kMaxBlocks);
  headers_ = reserve(copies * 8 * kHeaderWords);
  counts_ = reserve(copies * 8 * (ranks + kMaxExperts));
  records_ = reserve(copies * sizes.record_share);
  mailboxes_ = reserve(2 * sizes.mailbox);
  reserve(sizes.trips);
  reserve(sizes.sums);
  reserve(2 * sizes.kept);
  stage_ = reserve(sizes.stage);
  zero_copy_ = reserve(sizes.zero_copy_buffers * sizes.zero_copy_buffer);
  // The granularity of CUDA's virtual memory, and the size of a huge page.
  bytes = round_up(bytes, 2 << 20);
}

}  // namespace moeferry
