#pragma once

#include <vector>

#include "group/mesh.hpp"
#include "group/nodes.hpp"

namespace moeferry {

/// Collective. Checks each rank's GPU, and finds out whose memory it can use by mapping and reading a page of
/// every rank of its machine. Device numbers and attributes cannot tell: each process sees GPUs of its own.
std::vector<Reach> probe_gpus(Mesh& mesh, int device);

}  // namespace moeferry
