#pragma once

#include "core/hop.hpp"
#include "net/gin_kernel.hpp"
#include "net/gin_links.hpp"

namespace moeferry::gin {

/// Loading the kernel at its first launch would wait for the device, and so for a peer.
void load_kernel();

/// The parcels in either direction that one kernel takes: MOEFERRY_GIN_BATCH, else kThreads.
int batch_size();

/// Queues the kernels that move a shipment: one, unless it has more than `per_kernel` parcels in a direction.
void launch(const Port& port, const GinLinks& links, const Shipment& shipment, cudaStream_t stream,
            int per_kernel);

}  // namespace moeferry::gin
