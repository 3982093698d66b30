#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace moeferry {

/// Holds `object` until the graph, and all that was made from it, has gone.
void keep_alive_with(cudaGraph_t graph, std::shared_ptr<void> object);

}  // namespace moeferry
