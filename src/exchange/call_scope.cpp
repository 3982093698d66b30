#include "exchange/call_scope.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "exchange/checks.hpp"
#include "lifecycle/report.hpp"
#include "protocol/common/encode_header.hpp"

namespace moeferry {

namespace {

/// While this lives, the caller is sure to get the error of a failed call, so no worker traps for it.
class Attending {
 public:
  explicit Attending(Backend& backend) : word_(backend.monitor().attending), before_(load_acquire(&word_)) {
    store_release(&word_, 1);
  }
  Attending(const Attending&) = delete;
  Attending& operator=(const Attending&) = delete;
  ~Attending() { store_release(&word_, before_); }

 private:
  Word& word_;
  Word before_;
};

void raise_fatal_errors(Exchange::State& state, Backend& backend) {
  if (load_acquire(&backend.monitor().breakdown) == kIntact) return;
  if (const auto error = fatal_error(backend, state.rank)) state.lifecycle->fail(*error);
  state.lifecycle->raise_if_failed();
  throw Aborted("the exchange was closed during a call", {state.rank});
}

}  // namespace

CallScope::CallScope(Exchange::State& state, Stream stream, When when)
    : state_(state), backend_(state.lifecycle->enter()), stream_(stream) {
  if (state_.in_call.exchange(true, std::memory_order_acquire)) {
    throw InvalidArgument(
        "another call on this exchange is under way, so this one was not made; "
        "make calls from one thread at a time",
        {state_.rank});
  }
  if (when == kAlsoAsleep || !state_.asleep) return;
  state_.in_call.store(false, std::memory_order_release);
  throw InvalidArgument("the exchange is asleep, so this call was not made; call wake first", {state_.rank});
}

CallScope::~CallScope() { state_.in_call.store(false, std::memory_order_release); }

CaptureId CallScope::capture() const {
  if (!capture_) capture_ = backend_->capture_on(stream_);
  return *capture_;
}

Workers CallScope::workers(const CallOptions& options, std::int64_t bytes) const {
  require_within("num_sms", options.num_sms, 0, INT32_MAX);
  int wanted = options.num_sms != 0 ? options.num_sms : state_.options.num_sms;
  // Every further SM has a flag to post and to await, which costs as much as moving this many bytes.
  constexpr std::int64_t kBytesForAnSm = 64 << 10;
  if (wanted == 0) {
    wanted = static_cast<int>(
        min<std::int64_t>(max<std::int64_t>(bytes / kBytesForAnSm, 16), backend_->default_sms()));
  }
  const std::optional<int> local = options.local_sms ? options.local_sms : state_.options.local_sms;
  if (local) require_within("local_sms", *local, 0, INT32_MAX);
  return {std::min(wanted, backend_->max_sms()), local};
}

void CallScope::reject() {
  // Nothing runs during a capture, so the peers wait for nothing.
  if (capturing()) return;
  // If an earlier call has failed, this one is void, and that error is the one that all ranks throw.
  const Attending attending(*backend_);
  finish_all();
  await_idle();
  raise_errors();
  algorithm().reject(*this);
}

void CallScope::launch(Work work, int num_sms, int local_sms) {
  const CallBase& call = work.base();
  if (capturing() && call.is_collective() &&
      std::exchange(state_.history.gated_capture, capture()) != capture()) {
    Work gate{gate_before(call)};
    backend_->run(gate, {1, stream_, capture()});
  }
  std::visit([](auto& params) { encode_header(params); }, work.params);
  if (barrier_name_ && call.op == Op::kBarrier) work.base().header[kFieldOp] = *barrier_name_;
  backend_->run(work, {num_sms, stream_, capture(), local_sms});
}

Ticket CallScope::defer(const Work& last_kernel, int num_sms, KeptMemory keep_alive) {
  CallHistory& history = state_.history;
  history.unfinished.push_back({++history.last_ticket, last_kernel, num_sms, std::move(keep_alive)});
  history.unfinished.back().last_kernel.base().ticket = history.last_ticket;
  return history.last_ticket;
}

void CallScope::finish_through(Ticket ticket) {
  std::deque<Unfinished>& unfinished = state_.history.unfinished;
  while (!unfinished.empty() && unfinished.front().ticket <= ticket) {
    Unfinished oldest = std::move(unfinished.front());
    unfinished.pop_front();
    algorithm().finish(*this, oldest);
  }
}

Ticket CallScope::launch_counting(Work work, int num_sms) {
  const Ticket ticket = work.base().host_ticket = ++state_.history.last_ticket;
  launch(work, num_sms);
  raise_errors_if_known();
  return ticket;
}

void CallScope::await_counts(Ticket ticket) {
  const Monitor& monitor = backend_->monitor();
  const Attending attending(*backend_);
  wait_on_host(state_, *backend_, [&] { return load_acquire(&monitor.counted) == ticket; });
  if (monitor.succeeded) return;
  raise_errors();
  throw Aborted("the exchange was closed during a call", {state_.rank});
}

void CallScope::raise_errors() {
  raise_fatal_errors(state_, *backend_);
  const Monitor& monitor = backend_->monitor();
  const Word failed = load_acquire(&monitor.latched);
  if (failed <= load_acquire(&monitor.cleared) || capturing()) return;
  const Attending attending(*backend_);
  if (algorithm().recover(*this)) {
    finish_all();
    // On the caller's stream, so that any replay that is queued there stays void.
    launch({ControlParams(Op::kResume)}, 1);
    // The caller may replay a graph next, on any stream, and that must find the exchange resumed.
    await_idle();
    // A queued replay may have healed the failure first. Peers that only replay throw nothing, so neither
    // does this.
    if (load_acquire(&monitor.healed) == load_acquire(&monitor.latched)) return;
    abandon_split_calls();
  }
  if (const std::optional<Error> error = state_.lifecycle->take_call_error(*backend_, false)) error->raise();
  state_.lifecycle->raise_if_failed();
}

void CallScope::abandon_split_calls() {
  CallHistory& history = state_.history;
  Ticket settled = load_acquire(&backend_->monitor().finished_ticket);
  if (!history.abandoned.empty()) settled = std::max(settled, history.abandoned.back().second);
  if (settled < history.last_ticket) history.abandoned.emplace_back(settled + 1, history.last_ticket);
}

void CallScope::await_verdict() {
  const Attending attending(*backend_);
  await_idle();
  raise_errors();
  state_.lifecycle->raise_if_failed();
}

void CallScope::check() {
  if (backend_->has_graphs()) {
    store_release(&backend_->monitor().checked, 1);
    store_release(&backend_->monitor().traps_at_once, 0);
  }
  const Attending attending(*backend_);
  await_verdict();
  const Monitor& monitor = backend_->monitor();
  // A replay that is still running may have failed since, and that error is for the next call.
  if (load_acquire(&monitor.latched) > load_acquire(&monitor.cleared)) return;
  if (const std::optional<Error> healed = state_.lifecycle->take_call_error(*backend_, true)) healed->raise();
}

void CallScope::await_idle() const {
  wait_on_host(state_, *backend_, [&] { return backend_->idle(); });
}

void wait_on_host(Exchange::State& state, Backend& backend, const std::function<bool()>& done) {
  using namespace std::chrono_literals;
  const auto began = std::chrono::steady_clock::now();
  while (!done()) {
    raise_fatal_errors(state, backend);
    // Queued work is usually a few milliseconds ahead, and the GPU is idle until this thread wakes.
    if (std::chrono::steady_clock::now() - began < 20ms) {
      std::this_thread::yield();
      continue;
    }
    std::this_thread::sleep_for(100us);
    state.lifecycle->poll();
    state.lifecycle->raise_if_failed();
    backend.idle();  // Throws if the device has failed.
  }
}

}  // namespace moeferry
