#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "group/stand_in.hpp"
#include "moeferry/group.hpp"

namespace moeferry {

class Lifecycle;
class ThreadHub;

/// The exchanges that one rank has made from a group. Exchanges keep this instead of the Group::State, so
/// that they do not keep the all-gather callback alive.
struct Roster {
  std::mutex mutex;
  std::vector<std::weak_ptr<Lifecycle>> exchanges;
  /// Calls of Group::abort() so far. A construction gives up when it changes.
  std::atomic<std::uint64_t> aborts{0};
};

struct Group::State {
  int rank;
  int size;
  /// Exactly one of `all_gather` and `hub` is set.
  AllGather all_gather;
  std::shared_ptr<ThreadHub> hub;
  /// At most one of `network` and `network_maker` is set.
  Network network;
  NetworkMaker network_maker;
  StandIn stand_in;

  std::shared_ptr<Roster> roster = std::make_shared<Roster>();
};

}  // namespace moeferry
