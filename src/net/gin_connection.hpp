#pragma once

#include <memory>

#include "net/gin_kernel.hpp"
#include "net/gin_links.hpp"
#include "net/nccl_communicator.hpp"
#include "net/transports.hpp"

namespace moeferry::gin {

/// What NCCL holds for a rank's kernel: a communicator, the arena as a window, queues and signals.
class Connection {
 public:
  /// As require_gin().
  static void require_offer(const NetSetup& setup, NcclCommunicator* plain);
  /// Collective. Throws on every rank, naming what is missing, if GIN cannot work on one.
  static std::shared_ptr<Connection> open(const TransportSetup& setup, const GinLinks& links);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  /// No kernel may use the port any more. Waits for no peer.
  ~Connection();

  const Port& port() const noexcept { return port_; }
  /// Whether a thread of NCCL's makes the puts, and not the GPU.
  bool has_proxy() const noexcept { return has_proxy_; }
  std::optional<Error> failure() { return communicator_->failure(); }

 private:
  Connection(const TransportSetup& setup, std::shared_ptr<NcclCommunicator> communicator);

  void create_port(std::int64_t arena_bytes, const ncclDevCommRequirements& requirements);

  std::shared_ptr<NcclCommunicator> communicator_;
  /// Also keeps the arena and the monitor alive.
  std::shared_ptr<LocalState> local_;
  Port port_{};
  bool has_queues_ = false;
  bool has_proxy_ = false;
};

}  // namespace moeferry::gin
