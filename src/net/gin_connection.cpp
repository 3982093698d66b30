#include "net/gin_connection.hpp"

#include "core/text.hpp"
#include "memory/cuda_mapping.hpp"
#include "memory/cuda_scopes.hpp"
#include "system/detached_task.hpp"
#include "system/os.hpp"

namespace moeferry::gin {
namespace {

// NcclConfig is declared without NCCL's headers, and only this transport sees them.
static_assert(offsetof(NcclConfig, version) == offsetof(ncclConfig_t, version) &&
              offsetof(NcclConfig, net_name) == offsetof(ncclConfig_t, netName) &&
              offsetof(NcclConfig, name) == offsetof(ncclConfig_t, commName) &&
              offsetof(NcclConfig, max_peers) == offsetof(ncclConfig_t, maxP2pPeers) &&
              NcclConfig::kUnset == NCCL_CONFIG_UNDEF_INT && NcclConfig{}.magic == NCCL_API_MAGIC);

template <class Function>
Function* find(const NcclMessaging& nccl, const char* name) {
  if (void* function = nccl.find(name)) return reinterpret_cast<Function*>(function);
  throw SystemError(text("transport gin needs ", name, ", which the loaded NCCL lacks"));
}

/// With NCCL_COMM_BLOCKING=0 a setup call reports success while it is still under way, so always wait for it.
void await(const NcclCommunicator& communicator, int result, const char* call) {
  communicator.nccl.check(result, call);
  communicator.complete(NcclLibrary::kInProgress, call);
}

/// A function of the loaded library, with the type that the headers give it.
#define MOEFERRY_FIND_NCCL(nccl, function) find<decltype(function)>(nccl, #function)
#define MOEFERRY_CALL_NCCL(communicator, function, ...) \
  await(communicator, MOEFERRY_FIND_NCCL((communicator).nccl, function)(__VA_ARGS__), #function)

void check_library_and_driver(int device) {
  const int loaded = NcclMessaging().version;
  if (loaded < NCCL_VERSION_CODE) {
    throw SystemError(text("transport gin needs NCCL ", nccl_version_text(NCCL_VERSION_CODE),
                           " or later, whose headers moeferry was built with, but this process has NCCL ",
                           nccl_version_text(loaded),
                           "; `moeferry doctor libs` shows where that comes from"));
  }
  if (!has_gpudirect_rdma(device)) {
    throw SystemError(
        text("transport gin needs GPUDirect RDMA, which the driver does not offer on cuda:", device));
  }
}

/// Prefers connections along rails: they need no queues to all other ranks, and some networks offer no
/// others. NCCL's rails cover our links unless NCCL sees several of our nodes as one machine.
ncclGinConnectionType_t choose_reach(const ncclCommProperties& offer, const GinLinks& links) {
  if (offer.railedGinType == NCCL_GIN_TYPE_NONE) {
    throw SystemError(
        "transport gin needs a GIN back end, and NCCL found none that all ranks have. It takes an RDMA card "
        "that NCCL drives itself, or a network plugin with a GIN ABI that this NCCL accepts; `moeferry "
        "doctor libs` checks the plugin, and `moeferry doctor log` reads what NCCL_DEBUG=INFO prints");
  }
  if (!offer.deviceApiSupport) {
    throw SystemError(
        "transport gin needs NCCL's device API, which is off. It takes peer access between all GPUs of a "
        "machine, and neither NCCL_CUMEM_ENABLE=0 nor NCCL_WIN_ENABLE=0");
  }
  if (links.follow_rails(offer.nRanks / offer.nLsaTeams)) return NCCL_GIN_CONNECTION_RAIL;
  if (offer.ginType == NCCL_GIN_TYPE_NONE) {
    throw SystemError(
        "transport gin must cross rails, because ranks that NCCL finds on one machine are on different "
        "nodes, but NCCL offers GIN only along rails, as it does with NCCL_CROSS_NIC=0");
  }
  return NCCL_GIN_CONNECTION_FULL;
}

ncclCommProperties offer_of(NcclCommunicator& communicator) {
  ncclCommProperties offer = NCCL_COMM_PROPERTIES_INITIALIZER;
  communicator.use([&](void* handle) {
    MOEFERRY_CALL_NCCL(communicator, ncclCommQueryProperties, static_cast<ncclComm_t>(handle), &offer);
  });
  return offer;
}

ncclDevCommRequirements negotiate(const ncclCommProperties& offer, const GinLinks& links) {
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  requirements.ginConnectionType = choose_reach(offer, links);
  requirements.ginContextCount = links.contexts();
  requirements.ginSignalCount = links.signals_per_context();
#if MOEFERRY_GIN_HAS_TIMEOUTS
  requirements.ginStrongSignalsRequired = false;
  requirements.ginVaSignalsRequired = false;
#endif
  return requirements;
}

/// Destroys the device communicator and deregisters the window, also after a failed transfer. Returns whether
/// NCCL has let go of the arena.
bool release(NcclCommunicator& communicator, const Port& port, bool has_queues) {
  const NcclMessaging& nccl = communicator.nccl;
  bool released = false;
  communicator.use([&](void* untyped) {
    auto* handle = static_cast<ncclComm_t>(untyped);
    const BesideCaptures beside_captures;
    if (has_queues) MOEFERRY_FIND_NCCL(nccl, ncclDevCommDestroy)(handle, &port.communicator);
    released = port.window == nullptr ||
               MOEFERRY_FIND_NCCL(nccl, ncclCommWindowDeregister)(handle, port.window) == ncclSuccess;
  });
  return released;
}

}  // namespace

void Connection::require_offer(const NetSetup& setup, NcclCommunicator* plain) {
  setup.mesh.together([&] {
    check_library_and_driver(setup.device.index);
    if (plain) choose_reach(offer_of(*plain), GinLinks(setup.topology, setup.mesh.rank()));
  });
}

std::shared_ptr<Connection> Connection::open(const TransportSetup& setup, const GinLinks& links) {
  const int device = setup.device.index;
  const std::shared_ptr<NcclCommunicator> communicator = connect_nccl(setup.mesh, device, 0, setup.patience);
  const std::shared_ptr<Connection> made(new Connection(setup, communicator));
  ncclDevCommRequirements requirements{};
  setup.mesh.together([&] {
    const ncclCommProperties offer = offer_of(*communicator);
    requirements = negotiate(offer, links);
    made->has_proxy_ = offer.railedGinType == NCCL_GIN_TYPE_PROXY;
  });
  const auto create = [made, device, requirements, bytes = setup.layout.bytes] {
    check_cuda(cudaSetDevice(device), "select the exchange's device");
    made->create_port(bytes, requirements);
  };
  try {
    together_in_nccl(setup.mesh, create, setup.patience);
  } catch (const Error&) {
    communicator->abort(made->local_);  // create_port() may still be waiting inside NCCL.
    throw;
  }
  return made;
}

Connection::Connection(const TransportSetup& setup, std::shared_ptr<NcclCommunicator> communicator)
    : communicator_(std::move(communicator)),
      local_(setup.backend.local_state()),
      port_{.arena = setup.backend.arenas().base[setup.mesh.rank()],
            .local = local_.get(),
            .monitor = &setup.backend.monitor()} {}

// The driver can crash if NCCL unmaps its window while the arena is being unmapped. So the window is released
// first; if that fails, the arena is kept until the communicator has gone.
Connection::~Connection() {
  // NCCL's teardown waits for no peer, but a plugin's might, so the wait is bounded.
  constexpr Seconds kPatience{2};
  DetachedTask task =
      tear_down([communicator = communicator_, local = local_, port = port_, has_queues = has_queues_] {
        bool released = false;
        error_of([&] { released = release(*communicator, port, has_queues); });
        // The puts have been flushed, so an abort loses nothing, and it waits for no peer.
        communicator->abort(released ? nullptr : local);
      });
  task.wait(Deadline(kPatience));
}

void Connection::create_port(std::int64_t arena_bytes, const ncclDevCommRequirements& requirements) {
  communicator_->use([&](void* untyped) {
    auto* handle = static_cast<ncclComm_t>(untyped);
    MOEFERRY_CALL_NCCL(*communicator_, ncclCommWindowRegister, handle, port_.arena, arena_bytes,
                       &port_.window, NCCL_WIN_DEFAULT);
    MOEFERRY_CALL_NCCL(*communicator_, ncclDevCommCreate, handle, &requirements, &port_.communicator);
    has_queues_ = true;
    const auto contexts = static_cast<int>(port_.communicator.ginContextCount);
    if (contexts < requirements.ginContextCount) {
      throw SystemError(text("transport gin needs ", requirements.ginContextCount,
                             " GIN contexts, but NCCL gave ", contexts));
    }
  });
#if !MOEFERRY_GIN_HAS_TIMEOUTS
  static_assert(std::endian::native == std::endian::little);
  port_.communicator.abortFlag = reinterpret_cast<std::uint32_t*>(&port_.monitor->halt);
#endif
}

}  // namespace moeferry::gin
