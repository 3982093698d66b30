#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "exchange/state.hpp"

namespace moeferry {

/// Lasts for one call into an exchange. It keeps the back end alive and other threads out, launches the
/// call's kernels, and throws the errors that they report.
class CallScope {
 public:
  enum When { kOnlyAwake, kAlsoAsleep };

  /// Throws if the exchange is closed, broken or asleep, or if another call is under way.
  CallScope(Exchange::State& state, Stream stream, When when = kOnlyAwake);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

  Exchange::State& state() const { return state_; }
  Backend& backend() const { return *backend_; }
  Algorithm& algorithm() const { return *state_.algorithm; }
  std::byte* arena() const { return backend_->arenas().base[state_.rank]; }
  Stream stream() const { return stream_; }
  bool on_cpu() const { return state_.options.device.kind == DeviceKind::kCpu; }
  bool capturing() const { return capture() != 0; }
  /// The SMs, or threads, that a call gets with these options, if this rank's slots add up to `bytes` of
  /// rows.
  Workers workers(const CallOptions& options, std::int64_t bytes) const;

  /// Runs `checks`. If they throw, this rank rejects the call, so that it fails on the peers too and none
  /// waits.
  template <class Checks>
  void validate(Checks&& checks) {
    try {
      checks();
    } catch (const Error& error) {
      reject();
      Error(error.status(), error.what(), {state_.rank}).raise();
    } catch (...) {
      reject();
      throw;
    }
  }
  void reject();

  /// Makes this call's barrier tell the peers that it is `call`, so that it matches only its own kind.
  void rename_barrier(std::uint32_t call) { barrier_name_ = call; }
  /// Queues one kernel. Before the first collective one of a capture, it queues a gate.
  void launch(Work work, int num_sms, int local_sms = 0);

  /// Remembers a split call that has started, and returns its ticket.
  Ticket defer(const Work& last_kernel, int num_sms, KeptMemory keep_alive);
  /// Queues the finish of every split call up to `ticket`.
  void finish_through(Ticket ticket);
  void finish_all() { finish_through(state_.history.last_ticket); }

  /// Launches a kernel that publishes its call's counts in the Monitor.
  Ticket launch_counting(Work work, int num_sms);
  /// Waits for those counts. Throws if the call has failed.
  void await_counts(Ticket ticket);

  /// Throws what the workers have reported, if anything. Calls have been void since a failure, so the ranks
  /// are in step again once each has thrown it.
  void raise_errors();
  /// The CPU has run a kernel by the time launch() returns, so its error is thrown here. A GPU's is thrown by
  /// a later call.
  void raise_errors_if_known() {
    if (on_cpu()) raise_errors();
  }
  /// Waits for the queued eager calls, and throws their errors.
  void await_verdict();
  /// Waits for the queued eager calls, and throws any error, also one after which graphs have healed.
  void check();

 private:
  CaptureId capture() const;
  void await_idle() const;
  void abandon_split_calls();

  Exchange::State& state_;
  std::shared_ptr<Backend> backend_;
  Stream stream_;
  mutable std::optional<CaptureId> capture_;
  std::optional<std::uint32_t> barrier_name_;
};

/// Blocks until `done()`. Throws if the exchange fails or is interrupted meanwhile.
void wait_on_host(Exchange::State& state, Backend& backend, const std::function<bool()>& done);

}  // namespace moeferry
