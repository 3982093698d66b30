#include "core/pool.hpp"

#include <algorithm>
#include <utility>

#include "core/arena_layout.hpp"

namespace moeferry {

void Pool::adopt(Arenas pools, int rank, std::int64_t bytes) {
  bases_ = std::move(pools.base);
  stride_ = pools.stride;
  region_ = pools.region;
  own_ = bases_[rank];
  bytes_ = bytes;
  mappings_ = std::move(pools.mappings);
  free_[0] = {bytes, 0};
  open_ = true;
}

Memory Pool::take(std::int64_t bytes, std::uintptr_t order, bool unused) {
  if (bytes > bytes_) return {};
  // As PyTorch's allocator, whose segments come from here.
  constexpr std::int64_t kAlignment = 512;
  bytes = round_up(max<std::int64_t>(bytes, 1), kAlignment);
  std::unique_lock lock(mutex_);
  if (suspended_) return {};
  // The first run of adjacent extents that is long enough. The top of the pool so stays unused for graphs.
  auto first = free_.end();
  std::int64_t end = -1;
  for (auto last = free_.begin(); last != free_.end(); ++last) {
    const auto [offset, extent] = *last;
    if (extent.order != 0 && (unused || extent.order != order)) continue;
    if (offset != end) first = last;
    end = offset + extent.bytes;
    const std::int64_t start = first->first;
    if (end - start < bytes) continue;
    free_.erase(first, std::next(last));
    if (end > start + bytes) free_[start + bytes] = {end - start - bytes, extent.order};
    auto on_free = [pool = weak_from_this(), mappings = mappings_, start, bytes, order](void* /*data*/) {
      if (const std::shared_ptr<Pool> alive = pool.lock()) alive->give_back(start, {bytes, order});
    };
    lock.unlock();
    return {own_ + start, std::move(on_free)};
  }
  return {};
}

void Pool::give_back(std::int64_t offset, Extent extent) {
  const std::lock_guard lock(mutex_);
  if (!open_) return;
  const auto join_next = [this](auto left) {
    const auto right = std::next(left);
    if (right == free_.end() || right->first != left->first + left->second.bytes) return;
    if (right->second.order != left->second.order) return;
    left->second.bytes += right->second.bytes;
    free_.erase(right);
  };
  const auto freed = free_.emplace(offset, extent).first;
  join_next(freed);
  if (freed != free_.begin()) join_next(std::prev(freed));
}

std::uint32_t Pool::place_of(const void* data, std::int64_t bytes) const {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(own_);
  if (!open_ || offset % PoolPlace::kUnit != 0 || std::cmp_greater(offset, bytes_ - bytes)) return 0;
  return PoolPlace::of(static_cast<std::int64_t>(offset));
}

std::vector<ByteRange> Pool::suspend(std::span<const std::span<const std::byte>> unused) {
  std::vector<ByteRange> gaps{{bytes_, bytes_}};
  for (const std::span<const std::byte> part : unused) {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(part.data()) - reinterpret_cast<std::uintptr_t>(own_);
    if (std::cmp_greater_equal(offset, bytes_)) continue;
    const auto begin = static_cast<std::int64_t>(offset);
    gaps.push_back({begin, begin + std::min<std::int64_t>(std::ssize(part), bytes_ - begin)});
  }
  const std::lock_guard lock(mutex_);
  suspended_ = true;
  for (const auto& [offset, extent] : free_) gaps.push_back({offset, offset + extent.bytes});
  std::ranges::sort(gaps);
  std::vector<ByteRange> held;
  std::int64_t end = 0;
  for (const ByteRange& gap : gaps) {
    if (gap.begin > end) held.push_back({end, gap.begin});
    end = std::max(end, gap.end);
  }
  return held;
}

void Pool::resume() {
  const std::lock_guard lock(mutex_);
  suspended_ = false;
}

void Pool::release() {
  // Unmapping waits for the device, so it happens outside the lock.
  std::shared_ptr<void> mappings;
  const std::lock_guard lock(mutex_);
  open_ = false;
  free_.clear();
  mappings.swap(mappings_);
}

}  // namespace moeferry
