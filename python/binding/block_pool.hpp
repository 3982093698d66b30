#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "moeferry/calls.hpp"

namespace moeferry::python {

/// Host memory for large outputs. malloc hands those back to the kernel when they are freed, and faulting the
/// pages in again costs more than the call that fills them. Safe to use from any thread.
class BlockPool : public std::enable_shared_from_this<BlockPool> {
 public:
  static constexpr std::size_t kMinBytes = std::size_t{1} << 20;

  /// The block returns to the pool when its last owner goes, or to the kernel if the pool has gone first.
  Memory take(std::size_t bytes);

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(void* data) const noexcept;
  };
  using Block = std::unique_ptr<void, Unmap>;
  static constexpr std::size_t kMaxIdleBlocks = 4;

  Block take_idle(std::size_t bytes);
  void give_back(Block block);

  std::mutex mutex_;
  std::vector<Block> idle_;  ///< Oldest first.
};

}  // namespace moeferry::python
