#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace moeferry {

class AddressSpace;

using SpaceMaker = std::function<std::shared_ptr<AddressSpace>(int ranks, std::int64_t place_bytes)>;

/// Lets a test on one machine meet what only several have. Both parts are otherwise empty.
struct StandIn {
  /// Ranks that differ in this are on different machines, although no node name keeps them apart.
  std::string machine;
  /// Takes the place of the host's memory on all ranks, and is probed as a GPU's is.
  SpaceMaker host_space;
};

}  // namespace moeferry
