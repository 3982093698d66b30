#pragma once

#include <chrono>

#include "core/arena_layout.hpp"
#include "core/links.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry {

/// Checks the options and fills in their defaults. Throws InvalidArgument.
Options resolve(const Options& options, int ranks);
std::chrono::duration<double> resolve_timeout(const Options& options);

/// The nodes that an exchange works with, on machines that form `found`.
Topology topology_for(const Options& options, const Topology& found);

/// Takes resolved options.
ArenaLayout layout_for(const Options& options, const Topology& topology);
std::int64_t pool_bytes_for(const Options& options, const Topology& topology);
ChunkLayout chunks_for(const Options& options, const Topology& topology, const ArenaLayout& layout);

/// How many pieces of `size` bytes fit in `room`, up to just past the limit on tokens.
constexpr int tokens_in(std::int64_t room, std::int64_t size) {
  return static_cast<int>(min(room / size, kMaxTokens + 1));
}

/// Across nodes, a round holds about this much of a rank's rows. Smaller ones would be bound by their
/// start-up, and larger ones would leave less to overlap.
constexpr std::int64_t round_bytes(DeviceKind device) {
  return device == DeviceKind::kCpu ? 2 << 20 : 8 << 20;
}
/// Only the last round of a split call overlaps the caller's work, so its rounds are larger.
inline constexpr std::int64_t kSplitRoundBytes = 24 << 20;

}  // namespace moeferry
