#pragma once

#include <chrono>

#include "core/arena_layout.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry {

/// Checks the options and fills in their defaults. Throws InvalidArgument.
Options resolve(const Options& options, int ranks);
std::chrono::duration<double> resolve_timeout(const Options& options);

/// Takes resolved options.
ArenaLayout layout_for(const Options& options, const Topology& topology);

}  // namespace moeferry
