#pragma once

#include <sys/types.h>
#include <unistd.h>

namespace moeferry {

/// Tells the process that made it from a forked child, where the kernel allows without a system call.
class ForkGuard {
 public:
  ForkGuard() noexcept;
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  bool in_child() const noexcept {
    return wiped_on_fork_ != nullptr ? *wiped_on_fork_ == 0 : getpid() != pid_;
  }

 private:
  pid_t pid_ = getpid();
  char* wiped_on_fork_ = nullptr;
};

}  // namespace moeferry
