#pragma once

#include <cstdint>
#include <memory>

#include "memory/address_space.hpp"

namespace moeferry {

/// The places lie at equal distances in one range of addresses, so a kernel needs no table of them.
/// `for_network` lets a network card reach the shared memory. Dropping the result waits for the device.
std::shared_ptr<AddressSpace> make_cuda_space(int device, int ranks, std::int64_t place_bytes,
                                              bool for_network);

}  // namespace moeferry
