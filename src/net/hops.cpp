#include "net/hops.hpp"

#include "core/text.hpp"

namespace moeferry {

std::shared_ptr<Hop> make_hop(const HopSetup& setup) {
  const Transport engine = setup.topology.network();
  if (engine == Transport::kHost) return make_host_hop(setup);
#if MOEFERRY_WITH_CUDA
  if (engine == Transport::kNccl) return make_nccl_hop(setup);
  if (engine == Transport::kGin) return make_gin_hop(setup);
#endif
  throw InvalidArgument(text("transport is ", engine, ", but moeferry was built without it"));
}

}  // namespace moeferry
