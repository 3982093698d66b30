#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace moeferry {

class Region;

/// Offsets into a rank's arena or pool.
struct ByteRange {
  std::int64_t begin;
  std::int64_t end;

  std::int64_t size() const noexcept { return end - begin; }
  auto operator<=>(const ByteRange&) const = default;
};

/// The arenas of this rank's node, zeroed and mapped into this process.
struct Arenas {
  /// By rank; null for the ranks of other nodes.
  std::vector<std::byte*> base;
  /// On a GPU: the distance from each rank's arena to the next one's, so that a kernel needs no table.
  std::int64_t stride = 0;
  /// Keeps the mappings alive, also after their owners have gone.
  std::shared_ptr<void> mappings;
  /// Changes what is mapped. It lives as long as `mappings`.
  Region* region = nullptr;
  /// Ranks whose kernels must fit on this rank's GPU together, itself included.
  int ranks_on_device = 1;
  /// Whether some of those are threads of this process. A wait for the device is then a wait for them too.
  bool shares_context = false;
};

}  // namespace moeferry
