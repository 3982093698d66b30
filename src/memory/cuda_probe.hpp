#pragma once

#include <memory>

#include "group/mesh.hpp"
#include "memory/address_space.hpp"

namespace moeferry {

/// Collective. Checks each rank's GPU, and returns a space for probe_peers().
std::shared_ptr<AddressSpace> make_cuda_probe_space(Mesh& mesh, int device);

}  // namespace moeferry
