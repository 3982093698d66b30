#pragma once

// Puts into words what the workers have reported.

#include <optional>

#include "core/backend.hpp"
#include "moeferry/error.hpp"

namespace moeferry {

/// What the barrier that begins Exchange::sleep() has in its header, in place of an Op.
inline constexpr std::uint32_t kSleepInHeaders = 256;

/// The error of the call in Monitor::latched. The exchange stays usable.
Error latched_error(Backend& backend);

/// The error with which a worker gave up; none if the host halted it. Any thread may ask, at any time.
std::optional<Error> fatal_error(Backend& backend, int own_rank);
Aborted replayed_asleep(int rank);

}  // namespace moeferry
