#include "net/transports.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "system/os.hpp"

#if MOEFERRY_WITH_CUDA
#include "memory/cuda_scopes.hpp"
#include "net/nccl_communicator.hpp"
#endif

namespace moeferry {
namespace {

#if MOEFERRY_WITH_CUDA
/// The trial moves less than a MB on each link.
constexpr Seconds kTrialPatience{10};
/// Holds only where there is NCCL to fall back on.
constexpr Seconds kGinSetupPatience{30};

TrialSetup trial_on_gpu(const NetSetup& setup) {
  const auto copy = [device = setup.device.index](void* to, const void* from, std::size_t bytes, Stream on) {
    const OnDevice on_device(device);
    const BesideCaptures beside_captures;
    auto* stream = static_cast<cudaStream_t>(on);
    // A copy to pageable memory would wait inside the driver, where it can hold up NCCL's threads.
    check_cuda(cudaStreamSynchronize(stream), "run the trial of GIN");
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy the bytes of GIN's trial");
    check_cuda(cudaStreamSynchronize(stream), "copy the bytes of GIN's trial");
  };
  return {setup.mesh, setup.links, setup.chunks, copy, std::min(kTrialPatience, setup.mesh.limits().timeout)};
}

Joined join_over_gin(const NetSetup& setup, const BackendMaker& make_backend) {
  try {
    require_gin(setup, nullptr);
    return choose_transport(
        trial_on_gpu(setup),
        {.gin = [&](Backend& on) { return make_gin_transport({setup, on}); }, .backend = make_backend});
  } catch (const Error& error) {
    if (!setup.maskable) throw;
    Error(error.status(), text("maskable needs transport gin across nodes: ", error.what()), error.ranks())
        .raise();
  }
}

Joined join_gpus(const NetSetup& setup, Transport demand, const BackendMaker& make_backend) {
  const OnDevice on_device(setup.device.index);  // For the teardown of a transport that is not taken.
  if (demand == Transport::kGin || setup.maskable) return join_over_gin(setup, make_backend);
  const std::shared_ptr<NcclCommunicator> plain = connect_plain_nccl(setup);
  const auto make_nccl = [&](Backend& on) { return make_nccl_transport({setup, on, plain}); };
  const auto without_gin = [&](const char* reason) {
    const std::shared_ptr<Backend> backend = make_backend(Transport::kNccl);
    backend->net = make_nccl(*backend);
    return Joined{backend, Transport::kNccl, Transport::kNccl, reason};
  };
  const Seconds patience = std::min(kGinSetupPatience, setup.mesh.limits().timeout);
  try {
    if (demand == Transport::kNccl) return without_gin("transport is nccl");
    // GIN takes a larger arena, so this comes first.
    if (const auto absent = error_of([&] { require_gin(setup, plain.get()); }))
      return without_gin(absent->what());
    return choose_transport(
        trial_on_gpu(setup),
        {.gin = [&](Backend& on) { return make_gin_transport({setup, on, nullptr, patience}); },
         .nccl = make_nccl,
         .backend = make_backend,
         .await_teardown = await_nccl_tasks});
  } catch (const Error&) {
    plain->abort();
    throw;
  }
}
#endif

}  // namespace

bool may_take_gin(const Options& options) {
  return (options.device.kind == DeviceKind::kCuda || gin_stand_in) &&
         (options.transport == Transport::kAuto || options.transport == Transport::kGin);
}

Joined join_nodes(const NetSetup& setup, [[maybe_unused]] Transport demand,
                  const BackendMaker& make_backend) {
#if MOEFERRY_WITH_CUDA
  if (setup.device.kind == DeviceKind::kCuda) return join_gpus(setup, demand, make_backend);
#endif
  const Transport network = gin_stand_in ? Transport::kGin : Transport::kHost;
  const std::shared_ptr<Backend> backend = make_backend(network);
  backend->net = gin_stand_in ? gin_stand_in({setup, *backend}) : make_host_transport({setup, *backend});
  return {backend, network};
}

}  // namespace moeferry
