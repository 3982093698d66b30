#include "system/fork_guard.hpp"

#include <sys/mman.h>

namespace moeferry {

ForkGuard::ForkGuard() noexcept {
  void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return;
  if (madvise(page, 1, MADV_WIPEONFORK) != 0) {
    munmap(page, 1);
    return;
  }
  wiped_on_fork_ = static_cast<char*>(page);
  *wiped_on_fork_ = 1;
}

ForkGuard::~ForkGuard() {
  if (wiped_on_fork_ != nullptr) munmap(wiped_on_fork_, 1);
}

}  // namespace moeferry
