#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/backend.hpp"
#include "core/net_transport.hpp"
#include "group/mesh.hpp"
#include "moeferry/exchange.hpp"
#include "moeferry/group.hpp"
#include "moeferry/topology.hpp"
#include "net/choice.hpp"

namespace moeferry {

class NcclCommunicator;

struct NetSetup {
  Mesh& mesh;
  const Topology& topology;
  const Links& links;
  Device device;
  bool maskable;
  const ArenaLayout& layout;
  const ChunkLayout& chunks;
  /// The network of Transport::kHost, with peers numbered as in `mesh`.
  Network network;
  /// If set, makes the network, and `network` is ignored.
  NetworkMaker network_maker;
  /// Polled by a waiting host thread.
  std::function<void()> poll;
};

struct TransportSetup : NetSetup {
  Backend& backend;
  /// The communicator of the NCCL transport. GIN makes its own, since it must be able to abort that.
  std::shared_ptr<NcclCommunicator> plain;
  /// For each step of setting GIN up, if that is not the mesh's timeout.
  std::optional<Seconds> patience;
};

/// Only tests set this. It gives CPU ranks a transport with puts, so that they run what GPUs do over GIN.
inline std::function<std::shared_ptr<NetTransport>(const TransportSetup&)> gin_stand_in;

/// Whether these resolved options let the nodes be joined by GIN.
bool may_take_gin(const Options& options);

// These functions are collective, and throw on every rank or on none.

/// Makes the back end and its transport. `demand` is the resolved Options::transport.
Joined join_nodes(const NetSetup& setup, Transport demand, const BackendMaker& make_backend);

std::shared_ptr<NetTransport> make_host_transport(const TransportSetup& setup);
/// Connects what make_nccl_transport() takes as TransportSetup::plain.
std::shared_ptr<NcclCommunicator> connect_plain_nccl(const NetSetup& setup);
std::shared_ptr<NetTransport> make_nccl_transport(const TransportSetup& setup);
/// Throws, naming what is missing, unless GIN is worth setting up. From `plain`, if given, it learns cheaply
/// whether NCCL offers GIN.
void require_gin(const NetSetup& setup, NcclCommunicator* plain);
std::shared_ptr<NetTransport> make_gin_transport(const TransportSetup& setup);

}  // namespace moeferry
