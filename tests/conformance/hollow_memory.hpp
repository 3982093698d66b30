#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "verify/failure.hpp"

namespace moeferry::verify {

/// Gigabytes of addresses that cost megabytes. Only the `length` bytes at each of `kept` hold what is written
/// to them, and start as zeros. All others share a few pages.
inline std::shared_ptr<std::byte> hollow_memory(std::int64_t bytes, const std::vector<std::int64_t>& kept,
                                                std::int64_t length) {
  constexpr std::int64_t kShared = 1 << 20;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  const auto map = [](void* at, std::int64_t size, int access, int flags, int file) {
    void* const start = mmap(at, size, access, flags, file, 0);
    require(start != MAP_FAILED, "cannot map ", size, " bytes");
    return static_cast<std::byte*>(start);
  };
  const std::int64_t total = bytes + kShared;
  const std::shared_ptr<std::byte> memory(map(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1),
                                          [total](std::byte* start) { munmap(start, total); });
  const int file = memfd_create("hollow", MFD_CLOEXEC);
  require(ftruncate(file, kShared) == 0, "cannot make a file in memory");
  for (std::int64_t at = 0; at < bytes; at += kShared) {
    map(memory.get() + at, kShared, kAccess, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file);
  }
  close(file);
  for (const std::int64_t at : kept) {
    const std::int64_t into_page = at % getpagesize();
    map(memory.get() + at - into_page, into_page + length, kAccess, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS,
        -1);
  }
  return memory;
}

}  // namespace moeferry::verify
