#pragma once

#include <string>

#include "group/mesh.hpp"
#include "group/nodes.hpp"
#include "memory/address_space.hpp"

namespace moeferry {

/// The least size of a place in the space that is probed.
inline constexpr std::int64_t kProbeBytes = 16 << 10;

/// Collective. Finds out whose memory each rank can use, by mapping a page of each candidate, reading it and
/// storing to it. Device numbers and attributes cannot tell: each process sees GPUs of its own, and a GPU
/// that has fabric handles may lack the IMEX channel that they need.
///
/// The candidates are the ranks of its machine and, `across_machines`, those of its NVLink domain that have
/// the same `node_name`. Sets the site's `reach`, `domains` and `fabric`.
void probe_peers(Mesh& mesh, AddressSpace& space, bool across_machines, const std::string& node_name,
                 Site& site);

}  // namespace moeferry
