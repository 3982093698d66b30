#pragma once

// Puts into words what the workers have reported.

#include <optional>

#include "core/backend.hpp"
#include "moeferry/error.hpp"

namespace moeferry {

/// The error of a failed call that nobody has seen yet. The exchange stays usable.
std::optional<Error> take_error(Backend& backend);

/// The PeerTimeout or PeerLost that ended a wait. Any thread may ask, any number of times.
std::optional<Error> fatal_error(Backend& backend);

}  // namespace moeferry
