#include "net/choice.hpp"

#include <utility>

#include "net/paired_transport.hpp"
#include "system/os.hpp"

namespace moeferry {

Joined choose_transport(const TrialSetup& trial, const Candidates& make) {
  std::shared_ptr<Backend> backend;
  std::shared_ptr<NetTransport> gin;
  const std::optional<Error> obstacle = error_of([&] {
    backend = make.backend(Transport::kGin);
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

  // This keeps each rank's end of GIN alive until all have stopped, and throws if the obstacle was the loss
  // of a rank.
  trial.mesh.together([] {});
  if (trial.mesh.rank() == 0)
    log_failure("rows between nodes go through plain NCCL, not GIN", obstacle->what());
  // The arena is given up. A late put could reach it, and so could NCCL's clean-up of a failed registration.
  gin.reset();
  backend.reset();
  make.await_teardown();
  backend = make.backend(Transport::kNccl);
  backend->net = make.nccl(*backend);
  return {backend, Transport::kNccl, Transport::kNccl, obstacle->what()};
}

}  // namespace moeferry
