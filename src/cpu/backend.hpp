#pragma once

#include <memory>

#include "core/backend.hpp"

namespace moeferry {

std::shared_ptr<Backend> make_cpu_backend(BackendSetup setup);

}  // namespace moeferry
