// An exchange gives its memory back, and takes it again at the same addresses.
//
// Asleep, a rank maps no peer. Of its own arena and pool it keeps the control words and what arrays still
// hold, in private memory. The rest is scratch, and its workers are stopped as after a breakdown. So a graph
// that is replayed by mistake only poisons its outputs.

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "core/trace.hpp"
#include "exchange/call_scope.hpp"
#include "exchange/checks.hpp"
#include "exchange/zero_copy.hpp"
#include "lifecycle/report.hpp"
#include "memory/region.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

void set_broken(Backend& backend, Word value) {
  backend.copy(&backend.local_state()->broken, &value, sizeof(value));
}

/// Ranks could not agree on who takes part, and one that is left out would go on mapping the others' memory.
void refuse_masks(CallScope& scope) {
  scope.await_verdict();
  Backend& backend = scope.backend();
  std::vector<std::int32_t> mask(scope.state().size);
  backend.copy(mask.data(), backend.local_state()->masked, mask.size() * sizeof(std::int32_t));
  std::vector<int> masked;
  for (int rank = 0; rank < std::ssize(mask); ++rank) {
    if (mask[rank] != 0) masked.push_back(rank);
  }
  if (masked.empty()) return;
  scope.validate([&] {
    throw InvalidArgument(text("sleep needs every rank, but this one has masked ", name_ranks(masked),
                               "; lift the masks, or shrink"));
  });
}

/// Why the network card may go on using the physical memory that the arena has now. Empty if it cannot.
std::string what_pins_arena(const Exchange::State& state, const Backend& backend) {
  if (!state.spans_nodes()) return {};
  if (state.topology.network() == Transport::kGin)
    return "transport gin has registered it with the network card";
  if (state.topology.network() == Transport::kNccl && backend.has_graphs() &&
      environment("NCCL_GRAPH_REGISTER") != "0") {
    return "NCCL registers the memory of captured transfers with the network card; start the job with "
           "NCCL_GRAPH_REGISTER=0 to prevent that";
  }
  return {};
}

/// Collective. Returns the regions that can sleep. Once it has returned, no rank has a call under way.
std::vector<Region*> choose_regions(Mesh& mesh, Exchange::State& state, const Backend& backend) {
  const std::vector<std::string> pins = mesh.all_gather_bytes(what_pins_arena(state, backend));
  const auto pin = std::ranges::find_if_not(pins, &std::string::empty);
  std::vector<Region*> regions;
  if (pin == pins.end()) {
    regions.push_back(backend.arenas().region);
  } else if (state.rank == 0 && !std::exchange(state.told_of_pin, true)) {
    log_failure("the arena stays in GPU memory while the exchange sleeps", *pin);
  }
  if (backend.pool->is_open()) regions.push_back(backend.pool->region());
  return regions;
}

void set_aside(const CallScope& scope, Region& region, std::span<const std::span<const std::byte>> unused) {
  Backend& backend = scope.backend();
  if (&region != backend.arenas().region) return region.set_aside(backend.pool->suspend(unused));
  std::vector<ByteRange> kept = ranges_in_views(scope.state());
  kept.push_back({0, scope.state().layout.records(0, 0)});
  region.set_aside(std::move(kept));
}

/// Collective. After an error here, nobody can tell what is mapped. So it fails the exchange.
void together_or_fail(Mesh& mesh, const std::function<void()>& step) {
  if (const std::optional<Error> error = error_of([&] { mesh.together(step); }))
    mesh.announce(*error).raise();
}

[[noreturn]] void raise_with(const Mesh& mesh, const Error& error, const char* outlook) {
  if (mesh.fault()) error.raise();
  Error(error.status(), text(error.what(), "; ", outlook), error.ranks()).raise();
}

}  // namespace

std::int64_t Exchange::sleep(Stream stream, std::span<const std::span<const std::byte>> unused) {
  const TraceRange range("moeferry::sleep");
  CallScope scope(*state_, stream, CallScope::kAlsoAsleep);
  scope.raise_errors();
  Backend& backend = scope.backend();
  if (state_->asleep) return 0;
  scope.validate([&] { require(!scope.capturing(), "sleep cannot be captured in a CUDA graph"); });
  // Nothing orders a replay on another stream before the barrier, and the two would share an epoch.
  scope.finish_all();
  if (backend.has_graphs() && !backend.arenas().shares_context) backend.drain();
  if (state_->options.maskable) refuse_masks(scope);
  // This fails at once if a rank makes another call.
  scope.rename_barrier(kSleepInHeaders);
  scope.algorithm().barrier(scope, Op::kBarrier);
  scope.await_verdict();

  std::int64_t freed = 0;
  state_->lifecycle->confer("going to sleep", [&](Mesh& mesh) {
    const std::vector<Region*> regions = choose_regions(mesh, *state_, backend);
    const std::optional<Error> error = error_of([&] {
      mesh.together([&] {
        backend.arenas().region->space().await_users();
        backend.trim();
        for (Region* region : regions) set_aside(scope, *region, unused);
      });
    });
    if (error) {
      for (Region* region : regions) region->drop_set_aside();
      backend.pool->resume();
      raise_with(mesh, *error, "the exchange is still awake");
    }
    together_or_fail(mesh, [&] {
      set_broken(backend, LocalState::kStopped);
      backend.stopped_by_sleep = state_->asleep = true;
      state_->withdrawn = regions;
      for (Region* region : regions) freed += region->withdraw();
    });
  });
  return freed;
}

void Exchange::wake(Stream stream) {
  const TraceRange range("moeferry::wake");
  CallScope scope(*state_, stream, CallScope::kAlsoAsleep);
  if (!state_->asleep) return;
  require(!scope.capturing(), "wake cannot be captured in a CUDA graph");
  Backend& backend = scope.backend();
  // A replay may be stuck in the network, and only the watcher can end that. So wait while it still runs.
  backend.arenas().region->space().await_users();
  Word broken = 0;
  backend.copy(&broken, &backend.local_state()->broken, sizeof(broken));
  if (broken != LocalState::kStopped) state_->lifecycle->fail(replayed_asleep(state_->rank));

  state_->lifecycle->confer("waking", [&](Mesh& mesh) {
    const std::vector<Region*>& regions = state_->withdrawn;
    // Memory is taken only once every rank has come, since a rank that is late may still need its own.
    mesh.together([] {});
    const std::optional<Error> error = error_of([&] {
      for (Region* region : regions) region->share(mesh);
    });
    if (error) {
      together_or_fail(mesh, [&] {
        for (Region* region : regions) region->withdraw();
      });
      raise_with(mesh, *error, "the exchange is still asleep, and all ranks can call wake again");
    }
    together_or_fail(mesh, [&] {
      for (Region* region : regions) region->drop_set_aside();
      set_broken(backend, 0);
      backend.stopped_by_sleep = state_->asleep = false;
      backend.pool->resume();
    });
  });
}

bool Exchange::is_asleep() const noexcept { return state_->asleep; }

}  // namespace moeferry
