#include "exchange/construct.hpp"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/disagreement.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "exchange/sizing.hpp"
#include "group/nodes.hpp"
#include "group/rendezvous.hpp"
#include "memory/host_arena.hpp"
#include "memory/probe.hpp"
#include "net/transports.hpp"
#include "system/os.hpp"

#if MOEFERRY_WITH_CUDA
#include "cuda/backend.hpp"
#include "memory/cuda_arena.hpp"
#include "memory/cuda_probe.hpp"
#endif

namespace moeferry {
namespace {

constexpr const char* kDomainSplits = "machines that NVLink joins stay separate nodes, and use the network";

void require_equal(std::string_view field, const std::vector<std::string>& values) {
  if (std::ranges::count(values, values.front()) != std::ssize(values)) throw disagreement(field, values);
}

/// Options that others are derived from come first, so that the error names what the caller set.
void compare_scalars(Mesh& mesh, const Options& options) {
  const std::vector<std::pair<const char*, std::string>> fields = {
      {"device", options.device.kind == DeviceKind::kCpu ? "cpu" : "cuda"},
      {"num_experts", text(options.num_experts)},
      {"hidden", text(options.hidden)},
      {"top_k", text(options.top_k)},
      {"max_tokens", text(options.max_tokens)},
      {"dtype", text(options.dtype)},
      {"split_tokens", text(options.split_tokens)},
      {"at_home_top_k", text(options.at_home_top_k)},
      {"zero_copy_slots", text(options.zero_copy_slots)},
      {"zero_copy_rows", text(options.zero_copy_rows)},
      {"maskable", options.maskable ? "true" : "false"},
      {"transport", text(options.transport)},
      {"arena_bytes", text(options.arena_bytes)},
      {"pool_bytes", options.pool_bytes ? text(*options.pool_bytes) : "the default"},
  };
  constexpr std::size_t kWidth = 32;
  std::string mine;
  for (const auto& [name, value] : fields) mine += (value + std::string(kWidth, '\0')).substr(0, kWidth);
  std::vector<std::string> all = mesh.all_gather_bytes(mine);
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (all[rank].size() != mine.size()) mesh.fail_malformed(rank);
  }
  for (std::size_t field = 0; field < fields.size(); ++field) {
    std::vector<std::string> values;
    values.reserve(all.size());
    for (const std::string& theirs : all) {
      const std::string padded = theirs.substr(field * kWidth, kWidth);
      values.push_back(padded.substr(0, padded.find('\0')));
    }
    require_equal(fields[field].first, values);
  }
}

void compare_placements(Mesh& mesh, const std::vector<int>& placement) {
  std::string mine;
  for (const int owner : placement) mine += bytes_of(static_cast<std::int16_t>(owner));
  const std::vector<std::string> all = mesh.all_gather_bytes(mine);
  if (std::ranges::count(all, mine) == mesh.size()) return;
  for (std::size_t expert = 0; expert < kMaxExperts; ++expert) {
    std::vector<std::string> owners;
    for (const std::string_view theirs : all) {
      const std::size_t at = std::min(expert * sizeof(std::int16_t), theirs.size());
      const auto owner = from_bytes<std::int16_t>(theirs.substr(at, sizeof(std::int16_t)));
      owners.push_back(owner ? text(*owner) : "the default");
    }
    require_equal(text("placement[", expert, "]"), owners);
  }
}

Site survey(Mesh& mesh, const Options& options, const Origin& origin) {
  Site site{.machines = mesh.machines(), .device = options.device.kind};
  std::shared_ptr<AddressSpace> probed;
  if (options.device.kind == DeviceKind::kCpu) {
    const std::vector<char> networked = mesh.all_gather<char>(origin.network || origin.network_maker ? 1 : 0);
    for (int rank = 0; rank < mesh.size(); ++rank) {
      if (networked[rank] == 0) site.without_network.push_back(rank);
    }
    if (origin.stand_in.host_space) probed = origin.stand_in.host_space(mesh.size(), kProbeBytes);
  } else {
#if MOEFERRY_WITH_CUDA
    probed = make_cuda_probe_space(mesh, options.device.index);
#else
    throw InvalidArgument(text("device is ", options.device, ", but moeferry was built without CUDA"));
#endif
  }
  // The other transports are demands for what joins machines.
  const bool across_machines =
      options.transport == Transport::kAuto || options.transport == Transport::kMemory;
  if (probed) probe_peers(mesh, *probed, across_machines, options.node, site);
  return site;
}

Topology find_topology(const Site& site, const Options& options, int rank) {
  Topology topology = choose_topology(site, options.transport, options.maskable && !may_take_gin(options));
  // Said now, since NCCL often fails between such GPUs too, with an error that names no cause.
  if (const std::string reason = why_machine_splits(site, topology, rank); !reason.empty())
    log_failure("rows between the GPUs of one machine go through NCCL, not NVLink or peer memory", reason);
  if (const std::string reason = rank == 0 ? why_domain_splits(site, topology) : ""; !reason.empty())
    log_failure(kDomainSplits, reason);
  return topology_for(options, topology);
}

Arenas map_arenas(Mesh& mesh, const Exchange::State& state, std::int64_t bytes) {
#if MOEFERRY_WITH_CUDA
  const Device device = state.options.device;
  if (device.kind == DeviceKind::kCuda) return map_cuda_arenas(mesh, state.topology, device.index, bytes);
#endif
  return map_host_arenas(mesh, state.topology, bytes, state.lifecycle->origin().stand_in.host_space);
}

/// Returns its size. A pool that nobody asked for must not be what makes construction fail.
std::int64_t map_pool(Mesh& mesh, const Exchange::State& state, Pool& pool) {
  const std::int64_t bytes = pool_bytes_for(state.options, state.topology);
  try {
    if (bytes > 0) pool.adopt(map_arenas(mesh, state, bytes), state.rank, bytes);
  } catch (const SystemError&) {
    if (state.options.pool_bytes) throw;
    return 0;
  }
  return bytes;
}

/// The group's network for an exchange that has shrunk, and so numbers its ranks differently.
Network renumbered(const Network& network, const std::vector<int>& original_ranks) {
  if (!network || original_ranks.back() == std::ssize(original_ranks) - 1) return network;
  return [network, original_ranks](std::uint64_t channel, std::span<const Transfer> sends,
                                   std::span<const Transfer> receives) {
    const auto in_group = [&](std::span<const Transfer> transfers) {
      std::vector<Transfer> translated(transfers.begin(), transfers.end());
      for (Transfer& transfer : translated) transfer.peer = original_ranks[transfer.peer];
      return translated;
    };
    return network(channel, in_group(sends), in_group(receives));
  };
}

std::shared_ptr<Backend> backend_for(BackendSetup setup) {
#if MOEFERRY_WITH_CUDA
  if (setup.device.kind == DeviceKind::kCuda) return make_cuda_backend(std::move(setup));
#endif
  return make_cpu_backend(std::move(setup));
}

/// Where ranks can be masked, every wait is a kernel's and keeps its own deadline.
bool has_watchdog(const Exchange::State& state) { return state.spans_nodes() && !state.options.maskable; }

std::shared_ptr<Backend> map_backend(Mesh& mesh, const Exchange::State& state,
                                     const std::function<void()>& poll) {
  const Options& options = state.options;
  const Seconds margin = has_watchdog(state) ? kBackstopMargin : Seconds{0};
  Arenas arenas = map_arenas(mesh, state, state.layout.bytes);
  std::shared_ptr<Backend> backend;
  mesh.together([&] {
    backend = backend_for({.rank = state.rank,
                           .device = options.device,
                           .arenas = std::move(arenas),
                           .layout = state.layout,
                           .topology = state.topology,
                           .locations = state.links.locations,
                           .placement = state.placement,
                           .timeout = options.timeout + margin,
                           .replay_timeout = options.replay_timeout + margin,
                           .maskable = options.maskable,
                           .poll = poll});
  });
  return backend;
}

Topology with_networks(const Topology& topology, const Joined& joined) {
  std::vector<int> labels(topology.ranks());
  for (int rank = 0; rank < topology.ranks(); ++rank) labels[rank] = topology.node_of(rank);
  return Topology(labels, joined.network, joined.host_wait_network, joined.why_not_gin);
}

/// Collective. Maps the memory and joins the nodes that the state's topology has.
std::shared_ptr<Backend> assemble(Mesh& mesh, Exchange::State& state, const Origin& origin) {
  const Options& options = state.options;
  mesh.together([&] {
    state.algorithm = make_algorithm(state.topology);
    state.links = Links(state.topology, state.rank);
  });

  const std::function<void()> poll = [weak = std::weak_ptr(state.lifecycle)] {
    if (const std::shared_ptr<Lifecycle> lifecycle = weak.lock()) lifecycle->poll();
  };
  std::shared_ptr<Backend> backend;
  std::int64_t pool_bytes = 0;
  const BackendMaker make_backend = [&](Transport network) {
    mesh.together([&] {
      state.layout = layout_for(options, with_networks(state.topology, {.network = network}));
      state.chunks = chunks_for(options, state.topology, state.layout);
    });
    std::shared_ptr<Backend> made = map_backend(mesh, state, poll);
    pool_bytes = map_pool(mesh, state, *made->pool);
    return made;
  };
  if (state.topology.nodes() == 1) {
    backend = make_backend(Transport::kMemory);
  } else {
    Joined joined = join_nodes({.mesh = mesh,
                                .topology = state.topology,
                                .links = state.links,
                                .device = options.device,
                                .maskable = options.maskable,
                                .layout = state.layout,
                                .chunks = state.chunks,
                                .network = renumbered(origin.network, state.original_ranks),
                                .network_maker = origin.network_maker,
                                .poll = poll},
                               options.transport, make_backend);
    backend = std::move(joined.backend);
    state.topology = with_networks(state.topology, joined);
  }
  state.options.pool_bytes = pool_bytes;
  return backend;
}

}  // namespace

WaitLimits limits_for(const Origin& origin) {
  // A bad timeout is reported to all ranks together later, and that takes a mesh with some timeout.
  Seconds timeout = std::chrono::minutes(30);
  error_of([&] { timeout = resolve_timeout(origin.options); });
  return {timeout, [origin] {
            return origin.group_aborted() || (origin.options.interrupted && origin.options.interrupted());
          }};
}

std::shared_ptr<Exchange::State> construct(std::unique_ptr<Mesh> mesh, const Origin& origin,
                                           std::vector<int> original_ranks) {
  const auto state = std::make_shared<Exchange::State>();
  state->rank = mesh->rank();
  state->size = mesh->size();
  state->original_ranks = std::move(original_ranks);
  state->id = mesh->id();
  state->lifecycle = Lifecycle::create(state->rank, origin);
  const Options& options = state->options;

  mesh->together([&] {
    state->options = resolve(origin.options, state->size);
    state->options.transport = resolve_transport(options.transport, options.device.kind);
    if (options.node.empty()) state->options.node = environment("MOEFERRY_NODE_ID");
    state->favours_large_calls =
        options.device.kind == DeviceKind::kCpu || environment("MOEFERRY_LARGE_PATHS") == "1";
    state->placement = PlacementTable(options.placement, state->size);
  });
  compare_scalars(*mesh, options);
  compare_placements(*mesh, options.placement);
  Site site = survey(*mesh, options, origin);
  state->topology = find_topology(site, options, state->rank);
  std::shared_ptr<Backend> backend;
  try {
    backend = assemble(*mesh, *state, origin);
  } catch (const Error& error) {
    // The fabric has room for the probe's page, but perhaps not for the arenas.
    if (mesh->fault() || !joins_machines(site, state->topology)) throw;
    site.fabric.clear();
    site.domains.clear();
    if (error_of([&] { state->topology = find_topology(site, options, state->rank); })) throw;
    if (state->rank == 0) log_failure(kDomainSplits, error.what());
    backend = assemble(*mesh, *state, origin);
  }

  std::optional<Watchdog> watchdog;
  if (has_watchdog(*state))
    watchdog.emplace(state->topology, state->rank, options.timeout, options.replay_timeout);
  state->lifecycle->start(std::move(mesh), std::move(backend), std::move(watchdog));
  // Group::abort() may have come after the last wait, and before the exchange was on the roster.
  if (origin.group_aborted()) {
    Lifecycle::abort({state->lifecycle});
    state->lifecycle->raise_if_failed();
  }
  return state;
}

void refuse_construction(const Group& group, const Error& refusal) {
  connect_mesh(group, limits_for({{}, group.state().roster}))->together([&] { refusal.raise(); });
  refusal.raise();
}

Exchange::Exchange(const Group& group, const Options& options) {
  const Origin origin{options, group.state().roster, group.state().network, group.state().network_maker,
                      group.state().stand_in};
  std::vector<int> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  state_ = construct(connect_mesh(group, limits_for(origin), origin.machine()), origin, std::move(ranks));
}

Exchange::Exchange(std::shared_ptr<State> state) : state_(std::move(state)) {}

Exchange::Exchange(Exchange&&) noexcept = default;

}  // namespace moeferry
