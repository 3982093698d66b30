// The members of Exchange that move no rows, and neither make nor end it.

#include "moeferry/exchange.hpp"

#include <algorithm>
#include <memory>
#include <thread>

#include "core/trace.hpp"
#include "exchange/call_scope.hpp"
#include "exchange/checks.hpp"

namespace moeferry {
namespace {

void run_mask_call(Exchange::State& state, const ControlParams& call, Stream stream) {
  CallScope scope(state, stream);
  require(state.options.maskable, "ranks can be masked only in an exchange that was made maskable");
  if (call.op == Op::kSetMask && call.mask_value == 0) {
    // The epoch that this rank offers its peers must count the unfinished calls; see offer_to_rejoin().
    scope.finish_all();
    state.history.rejoining = true;
  }
  scope.launch({call}, 1);
  scope.raise_errors_if_known();
}

}  // namespace

void Exchange::finish(Ticket ticket, Stream stream) {
  const TraceRange range("moeferry::finish");
  CallScope scope(*state_, stream, CallScope::kAlsoAsleep);
  require(ticket <= state_->history.last_ticket, "ticket ", ticket, " was not issued by this exchange");
  for (const auto& [first, last] : state_->history.abandoned) {
    require(
        ticket < first || ticket > last,
        "this split call has no result: it failed, or was unfinished when another call's error was thrown");
  }
  scope.finish_through(ticket);
  // Another call may have finished it, on another stream.
  scope.backend().follow(stream);
  scope.raise_errors();
}

void Exchange::barrier(Stream stream) {
  const TraceRange range("moeferry::barrier");
  CallScope scope(*state_, stream);
  scope.raise_errors();
  scope.algorithm().barrier(scope, Op::kBarrier);
}

void Exchange::reject(Stream stream) { CallScope(*state_, stream).reject(); }

void Exchange::check() {
  CallScope(*state_, state_->lifecycle->enter()->own_stream(), CallScope::kAlsoAsleep).check();
}

Stats Exchange::stats() {
  // This opens no CallScope, so that a monitoring thread does not get in the way of the calls.
  const std::shared_ptr<Backend> backend = state_->lifecycle->observe();
  while (!backend->idle()) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    state_->lifecycle->poll();
    state_->lifecycle->observe();
  }
  const auto counters = std::make_unique<Counters>();
  backend->read_counters(*counters);

  Stats stats{.calls = counters->epochs[0] - counters->skipped,
              .network_bytes = counters->network_bytes,
              .pooled_calls = backend->pool->pooled_calls,
              .pool_misses = backend->pool->misses};
  int experts = state_->options.num_experts;
  for (int position = experts; position < kMaxExperts; ++position) {
    if (counters->rows[position] != 0) experts = position + 1;
  }
  const Placement placement = state_->placement.view(experts);
  for (int expert = 0; expert < experts; ++expert) {
    stats.tokens_per_expert.push_back(counters->rows[placement.position_of(expert)]);
  }
  for (int rank = 0; rank < state_->size; ++rank) {
    stats.wait_seconds.push_back(static_cast<double>(counters->waited_ns[rank]) * 1e-9);
  }
  return stats;
}

Array Exchange::wait_counters() {
  const std::shared_ptr<LocalState> local = state_->lifecycle->observe()->local_state();
  Word* counters = local->counters.waited_ns;
  return {Matrix::dense(counters, DType::kInt64, state_->options.device, 1, state_->size),
          Memory(local, counters)};
}

void Exchange::set_masked(int rank, bool masked, Stream stream) {
  require_within("rank", rank, -1, state_->size - 1);
  ControlParams call(Op::kSetMask);
  call.mask_rank = rank;
  call.mask_value = masked ? 1 : 0;
  run_mask_call(*state_, call, stream);
}

void Exchange::copy_mask(std::int32_t* out, Stream stream) {
  require(out != nullptr, "the array for the mask is null");
  ControlParams call(Op::kCopyMask);
  call.mask_copy = out;
  run_mask_call(*state_, call, stream);
}

std::vector<int> Exchange::experts_of(int rank, int num_experts) const {
  const Options& options = state_->options;
  const int experts = num_experts != 0 ? num_experts : options.num_experts;
  require_within("rank", rank, 0, state_->size - 1);
  require_within("num_experts", experts, 0, kMaxExperts);
  require(options.placement.empty() || experts == options.num_experts, "num_experts is ", experts,
          ", but the exchange's placement has ", options.num_experts);
  const Placement placement = state_->placement.view(experts);
  std::vector<int> ids;
  for (int expert = 0; expert < experts; ++expert) {
    if (placement.rank_of(expert) == rank) ids.push_back(expert);
  }
  return ids;
}

int Exchange::rank() const noexcept { return state_->rank; }
int Exchange::size() const noexcept { return state_->size; }
const std::vector<int>& Exchange::original_ranks() const noexcept { return state_->original_ranks; }
const Options& Exchange::options() const noexcept { return state_->options; }
const Topology& Exchange::topology() const noexcept { return state_->topology; }
std::uint64_t Exchange::id() const noexcept { return state_->id; }
std::int64_t Exchange::arena_bytes() const noexcept {
  return state_->layout.bytes + state_->options.pool_bytes.value_or(0);
}

const char* version() noexcept { return MOEFERRY_VERSION; }
bool built_with_cuda() noexcept { return MOEFERRY_WITH_CUDA != 0; }

#if !MOEFERRY_WITH_CUDA
int cuda_device_count() noexcept { return 0; }
void check_cuda_driver() {}
#endif

}  // namespace moeferry
