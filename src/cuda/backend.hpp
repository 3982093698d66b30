#pragma once

#include <memory>

#include "core/backend.hpp"

namespace moeferry {

std::shared_ptr<Backend> make_cuda_backend(BackendSetup setup);

}  // namespace moeferry
