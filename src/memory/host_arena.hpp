#pragma once

#include <cstdint>

#include "core/backend.hpp"
#include "group/stand_in.hpp"

namespace moeferry {

class Mesh;

/// Collective. Creates this rank's arena, and maps those of its node.
Arenas map_host_arenas(Mesh& mesh, const Topology& topology, std::int64_t bytes,
                       const SpaceMaker& stand_in = {});

}  // namespace moeferry
