#pragma once

#include <string>

#include "moeferry/group.hpp"

namespace moeferry::verify {

/// Collective. Connects the ranks with Gloo's TCP transport, this one listening on `address`. The bytes of
/// dropped transfers are held until the last copy of the network has gone, which also closes the connections.
Network gloo_network(int rank, int size, const Group::AllGather& all_gather,
                     const std::string& address = "127.0.0.1");

}  // namespace moeferry::verify
