#include "net/choice.hpp"

#include <algorithm>
#include <utility>

#include "net/paired_transport.hpp"
#include "protocol/common/monitor.hpp"
#include "system/os.hpp"

namespace moeferry {

Joined choose_transport(const TrialSetup& trial, std::shared_ptr<Backend> backend, const Candidates& make) {
  std::shared_ptr<NetTransport> gin;
  const std::optional<Error> obstacle = error_of([&] {
    gin = make.gin(*backend);
    run_trial(trial, backend, gin);
  });
  if (!make.nccl) {
    if (obstacle) obstacle->raise();
    backend->net = gin;
    return {backend, Transport::kGin};
  }
  if (!obstacle) {
    backend->net = pair_transports(gin, make.nccl(*backend));
    return {backend, Transport::kGin, Transport::kNccl};
  }

  // GIN halts the back end when it goes, also if only some ranks got as far as making it. This step also
  // keeps each rank's end of GIN alive until all have stopped, and throws if the obstacle was the loss of a
  // rank.
  const bool halted = load_acquire(&backend->monitor().halt) != 0;
  const bool touched = std::ranges::count(trial.mesh.all_gather<char>(halted ? 1 : 0), 1) != 0;
  // GIN that is absent is no news. GIN that is there and fails or hangs is a fault of the cluster.
  if (trial.mesh.rank() == 0 && (touched || obstacle->status() == Status::kPeerTimeout))
    log_failure("rows between nodes go through plain NCCL, not GIN", obstacle->what());
  if (touched) {
    // A late put can reach only the old arena, which lasts until the network has let go of it.
    gin.reset();
    backend.reset();
    make.await_teardown();
    backend = make.backend();
  }
  backend->net = make.nccl(*backend);
  return {backend, Transport::kNccl, Transport::kNccl, obstacle->what()};
}

}  // namespace moeferry
