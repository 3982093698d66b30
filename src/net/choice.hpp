#pragma once

// Which transport joins GPU nodes. Nothing here needs CUDA or NCCL.

#include <functional>
#include <memory>
#include <string>

#include "core/backend.hpp"
#include "net/trial.hpp"

namespace moeferry {

/// Collective. Makes a back end on new arenas, with the room that `network` needs.
using BackendMaker = std::function<std::shared_ptr<Backend>(Transport network)>;

/// A back end that has its transport, and what the Topology says about that.
struct Joined {
  std::shared_ptr<Backend> backend;
  Transport network = Transport::kAuto;
  Transport host_wait_network = Transport::kAuto;
  std::string why_not_gin;
};

struct Candidates {
  /// Collective, and throws on every rank or on none.
  using TransportMaker = std::function<std::shared_ptr<NetTransport>(Backend&)>;

  TransportMaker gin;
  /// If empty, GIN is demanded, and it carries everything.
  TransportMaker nccl;
  BackendMaker backend;
  /// Waits briefly for what a dropped transport still does in the background.
  std::function<void()> await_teardown;
};

/// Collective. Takes GIN if its larger arena fits, and it can be made and passes its trial on every rank.
/// Otherwise all ranks take NCCL, or throw if GIN is demanded.
Joined choose_transport(const TrialSetup& trial, const Candidates& make);

}  // namespace moeferry
