#pragma once

#include <cstdint>
#include <memory>

#include "memory/address_space.hpp"

namespace moeferry {

/// Shared memory that has no name, so that it goes with its last mapping and only the mesh can hand it on.
std::shared_ptr<AddressSpace> make_host_space(int ranks, std::int64_t place_bytes);

}  // namespace moeferry
