#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/backend.hpp"
#include "core/net_transport.hpp"
#include "group/mesh.hpp"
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
  /// The communicator of the NCCL transport, unless GIN is demanded. GIN makes its own, since it must be able
  /// to abort that; from this one it learns cheaply whether NCCL offers GIN.
  std::shared_ptr<NcclCommunicator> plain;
  /// For each step of setting GIN up, if that is not the mesh's timeout.
  std::optional<Seconds> patience;
};

// These functions are collective, and throw on every rank or on none.

/// Makes the back end and its transport. `demand` is the resolved Options::transport.
Joined join_nodes(const NetSetup& setup, Transport demand, const BackendMaker& make_backend);

std::shared_ptr<NetTransport> make_host_transport(const TransportSetup& setup);
/// Connects what make_nccl_transport() takes as TransportSetup::plain.
std::shared_ptr<NcclCommunicator> connect_plain_nccl(const NetSetup& setup);
std::shared_ptr<NetTransport> make_nccl_transport(const TransportSetup& setup);
std::shared_ptr<NetTransport> make_gin_transport(const TransportSetup& setup);

}  // namespace moeferry
