#pragma once

#include <vector>

#include "moeferry/group.hpp"

namespace moeferry::verify {

/// A network for each of `ranks` threads of this process. Nothing is buffered: bytes are copied once both
/// sides have started a transfer. If they name different sizes, both waits throw.
std::vector<Network> thread_networks(int ranks);

}  // namespace moeferry::verify
