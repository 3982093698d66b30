#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/arena_layout.hpp"
#include "core/backend.hpp"
#include "core/links.hpp"
#include "core/placement.hpp"
#include "exchange/algorithm.hpp"
#include "exchange/call_history.hpp"
#include "lifecycle/lifecycle.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry {

/// The arrays that view one zero-copy buffer.
struct BufferViews {
  std::weak_ptr<void> owner;  ///< Of all of them.
  std::int64_t end = 0;       ///< None reaches past this offset in the arena.
};

struct Exchange::State {
  // Fixed at construction.
  int rank = 0;
  int size = 0;
  std::vector<int> original_ranks;
  Options options;
  Topology topology;
  std::uint64_t id = 0;
  ArenaLayout layout;
  PlacementTable placement;
  Links links;
  ChunkLayout chunks;
  /// Even small calls are pipelined if they are given `local_sms`: on the CPU, and with MOEFERRY_LARGE_PATHS.
  bool favours_large_calls = false;

  bool spans_nodes() const noexcept { return topology.nodes() > 1; }
  /// See protocol/intranode/early_push.hpp.
  bool ends_views_at_combine() const noexcept {
    return options.zero_copy_slots == 1 && !options.maskable && !spans_nodes();
  }
  /// See RoutingShape::carried.
  int carried() const noexcept { return spans_nodes() ? static_cast<int>(links.sources.size()) + 1 : 0; }

  /// Owns the back end and the control channel. Safe to use from any thread.
  std::shared_ptr<Lifecycle> lifecycle;
  // These five belong to the thread that is in a call.
  std::unique_ptr<Algorithm> algorithm;
  CallHistory history;
  std::vector<BufferViews> views;  ///< By buffer.
  std::vector<Region*> withdrawn;  ///< By the latest sleep.
  bool told_of_pin = false;        ///< The log has said why a sleep leaves the arena alone.
  std::atomic<bool> asleep = false;
  /// Set while a thread is in a call.
  std::atomic<bool> in_call = false;
};

}  // namespace moeferry
