#pragma once

#include <cstdint>
#include <memory>

#include "memory/address_space.hpp"

namespace moeferry {

enum class SpaceUse {
  kProbe,    ///< Only its own functions touch the memory. Dropping any other kind waits for the device.
  kNode,     ///< Kernels touch it.
  kNetwork,  ///< A network card may too.
};

/// The places lie at equal distances in one range of addresses, so a kernel needs no table of them.
std::shared_ptr<AddressSpace> make_cuda_space(int device, int ranks, std::int64_t place_bytes, SpaceUse use);

}  // namespace moeferry
