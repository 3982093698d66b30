#include "exchange/construct.hpp"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/disagreement.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "exchange/sizing.hpp"
#include "group/rendezvous.hpp"
#include "group/system.hpp"
#include "memory/host_arena.hpp"

#if MOEFERRY_WITH_CUDA
#include "cuda/backend.hpp"
#include "memory/cuda_arena.hpp"
#endif

namespace moeferry {
namespace {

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
      {"zero_copy_slots", text(options.zero_copy_slots)},
      {"zero_copy_rows", text(options.zero_copy_rows)},
      {"maskable", options.maskable ? "true" : "false"},
      {"arena_bytes", text(options.arena_bytes)},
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

Arenas map_arenas(Mesh& mesh, Device device, std::int64_t bytes) {
  if (device.kind == DeviceKind::kCpu) return map_host_arenas(mesh, bytes);
#if MOEFERRY_WITH_CUDA
  return map_cuda_arenas(mesh, device.index, bytes);
#else
  throw InvalidArgument(text("device is ", device, ", but moeferry was built without CUDA"));
#endif
}

std::shared_ptr<Backend> make_backend(BackendSetup setup) {
#if MOEFERRY_WITH_CUDA
  if (setup.device.kind == DeviceKind::kCuda) return make_cuda_backend(std::move(setup));
#endif
  return make_cpu_backend(std::move(setup));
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
    state->topology = Topology(std::vector<int>(state->size));
    state->layout = layout_for(options, state->topology);
    state->placement = PlacementTable(options.placement, state->size);
  });
  compare_scalars(*mesh, options);
  compare_placements(*mesh, options.placement);

  Arenas arenas = map_arenas(*mesh, options.device, state->layout.bytes);
  std::shared_ptr<Backend> backend;
  mesh->together([&] {
    backend = make_backend({.rank = state->rank,
                            .device = options.device,
                            .arenas = std::move(arenas),
                            .layout = state->layout,
                            .topology = state->topology,
                            .placement = state->placement,
                            .timeout = options.timeout,
                            .maskable = options.maskable,
                            .poll = [weak = std::weak_ptr(state->lifecycle)] {
                              if (const std::shared_ptr<Lifecycle> lifecycle = weak.lock()) lifecycle->poll();
                            }});
  });
  state->lifecycle->start(std::move(mesh), std::move(backend));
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
  const Origin origin{options, group.state().roster};
  std::vector<int> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  state_ = construct(connect_mesh(group, limits_for(origin)), origin, std::move(ranks));
}

Exchange::Exchange(std::shared_ptr<State> state) : state_(std::move(state)) {}

Exchange::Exchange(Exchange&&) noexcept = default;

}  // namespace moeferry
