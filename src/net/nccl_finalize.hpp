#pragma once

#include <functional>

#include "moeferry/nccl.hpp"

namespace moeferry {

/// As finalize_communicators(). Each thread that calls NCCL runs `prepare_thread` first, if there is one.
void finalize_in_group(std::span<void* const> communicators, const FinalizeOptions& options,
                       std::function<void()> prepare_thread);

}  // namespace moeferry
