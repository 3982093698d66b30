#include "net/transports.hpp"

#include <algorithm>
#include <utility>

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

Joined join_gpus(const NetSetup& setup, Transport demand, const BackendMaker& make_backend) {
  std::shared_ptr<Backend> backend = make_backend();
  const OnDevice on_device(setup.device.index);  // For the teardown of a transport that is not taken.
  if (demand == Transport::kGin) {
    return choose_transport(trial_on_gpu(setup), std::move(backend),
                            {.gin = [&](Backend& on) { return make_gin_transport({setup, on}); }});
  }
  const std::shared_ptr<NcclCommunicator> plain = connect_plain_nccl(setup);
  const auto make_nccl = [&](Backend& on) { return make_nccl_transport({setup, on, plain}); };
  if (demand == Transport::kNccl) {
    backend->net = make_nccl(*backend);
    return {backend, Transport::kNccl, Transport::kNccl, "transport is nccl"};
  }
  const Seconds patience = std::min(kGinSetupPatience, setup.mesh.limits().timeout);
  try {
    return choose_transport(
        trial_on_gpu(setup), std::move(backend),
        {.gin = [&](Backend& on) { return make_gin_transport({setup, on, plain, patience}); },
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

Joined join_nodes(const NetSetup& setup, [[maybe_unused]] Transport demand,
                  const BackendMaker& make_backend) {
#if MOEFERRY_WITH_CUDA
  if (setup.device.kind == DeviceKind::kCuda) return join_gpus(setup, demand, make_backend);
#endif
  const std::shared_ptr<Backend> backend = make_backend();
  backend->net = make_host_transport({setup, *backend});
  return {backend, Transport::kHost};
}

}  // namespace moeferry
