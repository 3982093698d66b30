#pragma once

#include <cstdint>

#include "core/backend.hpp"
#include "group/mesh.hpp"

namespace moeferry {

/// Collective. Allocates and zeroes this rank's arena, and maps those of its node.
Arenas map_cuda_arenas(Mesh& mesh, const Topology& topology, int device, std::int64_t bytes);

}  // namespace moeferry
