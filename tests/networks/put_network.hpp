#pragma once

namespace moeferry::verify {

/// While this lives, the CPU exchanges that this process makes across nodes run the protocol of transport
/// gin. Their puts go over Unix sockets: the newest first, and each reads its source only when its turn
/// comes. The chunks of rounds still take the group's network.
class StandInForGin {
 public:
  StandInForGin();
  StandInForGin(const StandInForGin&) = delete;
  StandInForGin& operator=(const StandInForGin&) = delete;
  ~StandInForGin();
};

}  // namespace moeferry::verify
