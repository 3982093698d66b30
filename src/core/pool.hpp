#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "core/arenas.hpp"
#include "moeferry/calls.hpp"

namespace moeferry {

/// Memory that all ranks of the node map, and that each rank hands out by itself. A call tells the peers
/// where its block lies, so nothing needs to be symmetric. Safe to use from any thread.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  /// Call at most once, before anything else. Until then the pool is empty.
  void adopt(Arenas pools, int rank, std::int64_t bytes);

  /// A block for work in `order` (see Backend::order_of), or null. Earlier work on a freed block may not have
  /// run yet, so only the same order gets it again. A graph may be replayed in any, so it needs `unused`
  /// memory.
  Memory take(std::int64_t bytes, std::uintptr_t order, bool unused);

  /// As a PoolPlace, or 0 unless the range lies in the pool and starts at a multiple of 16.
  std::uint32_t place_of(const void* data, std::int64_t bytes) const;

  /// Gives out no block until resume(). Returns the ranges that blocks hold now, less those of `unused`.
  std::vector<ByteRange> suspend(std::span<const std::span<const std::byte>> unused);
  void resume();
  /// Valid while the pool is open.
  Region* region() const noexcept { return region_; }

  /// Empties the pool for good. The mappings go with the last block.
  void release();
  bool is_open() const noexcept { return open_; }

  /// Every graph in which peers reach this rank's pool holds a copy.
  const std::shared_ptr<void>& graph_token() const noexcept { return graph_token_; }
  bool is_in_graphs() const noexcept { return graph_token_.use_count() > 1; }

  /// Where each rank's pool is mapped, or was.
  const std::vector<std::byte*>& bases() const noexcept { return bases_; }
  /// As Arenas::stride.
  std::int64_t stride() const noexcept { return stride_; }

  // As in Stats.
  std::atomic<std::uint64_t> pooled_calls = 0;
  std::atomic<std::uint64_t> misses = 0;

 private:
  struct Extent {
    std::int64_t bytes;
    std::uintptr_t order;  ///< That used it last, or 0.
  };

  void give_back(std::int64_t offset, Extent extent);

  std::vector<std::byte*> bases_;
  std::int64_t stride_ = 0;
  Region* region_ = nullptr;
  std::byte* own_ = nullptr;
  std::int64_t bytes_ = 0;
  std::atomic<bool> open_ = false;
  std::shared_ptr<void> graph_token_ = std::make_shared<char>();

  std::mutex mutex_;
  bool suspended_ = false;
  std::shared_ptr<void> mappings_;
  std::map<std::int64_t, Extent> free_;  ///< By offset.
};

}  // namespace moeferry
