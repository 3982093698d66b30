#include "block_pool.hpp"

#include <sys/mman.h>

#include <new>
#include <utility>

namespace moeferry::python {

void BlockPool::Unmap::operator()(void* data) const noexcept { munmap(data, bytes); }

Memory BlockPool::take(std::size_t bytes) {
  Block block = take_idle(bytes);
  if (!block) {
    // The headroom lets the block serve the next batch too, whose routing gives a few more rows.
    constexpr std::size_t kHugePage = std::size_t{2} << 20;
    const std::size_t size = (bytes + bytes / 8 + kHugePage - 1) / kHugePage * kHugePage;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    madvise(data, size, MADV_HUGEPAGE);
    block = Block(data, Unmap{size});
  }
  const Unmap unmap = block.get_deleter();
  return {block.release(), [pool = weak_from_this(), unmap](void* data) {
            Block returned(data, unmap);
            if (const auto alive = pool.lock()) alive->give_back(std::move(returned));
          }};
}

BlockPool::Block BlockPool::take_idle(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto size = [](const Block& block) { return block.get_deleter().bytes; };
  auto best = idle_.end();
  for (auto block = idle_.begin(); block != idle_.end(); ++block) {
    const bool fits = size(*block) >= bytes && size(*block) / 4 <= bytes;
    if (fits && (best == idle_.end() || size(*block) <= size(*best))) best = block;
  }
  if (best == idle_.end()) return {nullptr, Unmap{0}};
  Block taken = std::move(*best);
  idle_.erase(best);
  return taken;
}

void BlockPool::give_back(Block block) {
  const std::scoped_lock lock(mutex_);
  if (idle_.size() == kMaxIdleBlocks) idle_.erase(idle_.begin());
  idle_.push_back(std::move(block));
}

}  // namespace moeferry::python
