#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/backend.hpp"
#include "group/group_state.hpp"
#include "group/mesh.hpp"
#include "lifecycle/call_errors.hpp"
#include "lifecycle/restarter.hpp"
#include "lifecycle/watchdog.hpp"
#include "moeferry/exchange.hpp"
#include "system/fork_guard.hpp"

namespace moeferry {

/// What an exchange was made from, and its successor after shrink() will be.
struct Origin {
  /// The options as the caller gave them, since some defaults depend on the number of ranks.
  Options options;
  std::shared_ptr<Roster> roster;
  /// The group's network, which numbers peers as the original group does.
  Network network = {};
  NetworkMaker network_maker = {};
  StandIn stand_in = {};
  std::uint64_t earlier_aborts = roster->aborts;

  /// The name that an Endpoint gets.
  const std::string& machine() const noexcept {
    return stand_in.machine.empty() ? options.node : stand_in.machine;
  }
  bool group_aborted() const noexcept { return roster->aborts != earlier_aborts; }
};

/// Owns an exchange's back end and control channel, watches the peers, and ends it all. Any thread may call.
///
/// PeerTimeout, PeerLost and Aborted are fatal: the first one halts the back end, reaches every peer, and is
/// what all later calls throw. In a forked child, calls throw and nothing is closed or freed.
class Lifecycle : public std::enable_shared_from_this<Lifecycle> {
 public:
  static std::shared_ptr<Lifecycle> create(int rank, Origin origin);
  Lifecycle(const Lifecycle&) = delete;
  Lifecycle& operator=(const Lifecycle&) = delete;

  /// Takes the mesh and the back end once construction has succeeded, starts the watcher, and registers with
  /// the group's Roster. A back end with a transport needs a watchdog, unless ranks can be masked.
  void start(std::unique_ptr<Mesh> mesh, std::shared_ptr<Backend> backend,
             std::optional<Watchdog> watchdog = {});

  /// Starts every call. Throws the fatal fault, or InvalidArgument if closed. The result keeps the back end
  /// alive during a concurrent abort.
  std::shared_ptr<Backend> enter();
  /// As enter(), for a thread that only looks. It does not count as a call, and a fault that it throws still
  /// counts as unseen, so the traps and the log go on guarding the thread that makes the calls.
  std::shared_ptr<Backend> observe();
  /// Records `error` unless a fault came first, here or on a peer, and throws the recorded one.
  [[noreturn]] void fail(const Error& error);
  /// As fail(), but leaves the throwing to the next call.
  void fail_later(const Error& error);
  void raise_if_failed();
  /// Takes the error of the latest failed call, or with `first` of the earliest, and forgets the others.
  std::optional<Error> take_call_error(Backend& backend, bool first);
  /// Aborts if Options::interrupted says so.
  void poll();
  /// Across nodes: whether the caller has started a split call and not yet asked for its finish.
  void set_parked(bool parked) noexcept { parked_ = parked; }

  /// Runs collective steps of the control channel on this thread, which stands in for the watcher meanwhile.
  /// `activity` completes "while the exchange was". Throws the fatal fault, or else what `steps` throws.
  void confer(const char* activity, const std::function<void(Mesh&)>& steps);

  void attach(const void* resource, std::function<void()> finalize);
  /// Implements Exchange::close(). A call that is under way, on this thread or another, is halted.
  void close();
  void close_and_log() noexcept;
  /// Cuts the communication of all, then finalizes what is attached to any, then frees.
  static void abort(const std::vector<std::shared_ptr<Lifecycle>>& all,
                    const char* verb = "aborted") noexcept;
  /// Closes without a goodbye, and hands the control channel over for the vote.
  std::unique_ptr<Mesh> close_for_shrink();

  const Origin& origin() const noexcept { return origin_; }
  bool has_ended() const noexcept { return ended_; }
  /// Whether abort() was called, or close() on a closed exchange. Either makes a running shrink() give up.
  bool abort_requested() const noexcept { return abort_requested_; }

 private:
  struct Attachment {
    const void* resource;
    std::function<void()> finalize;
  };
  /// What the one thread that ends the exchange has to clean up.
  struct Remains {
    std::shared_ptr<Backend> backend;
    std::vector<Attachment> attachments;
    bool in_call;
  };

  Lifecycle(int rank, Origin origin);
  ~Lifecycle();

  // The functions from here to enforce_trap() need `mutex_` held.
  void check_not_ended() const;
  void record(const Error& error);
  void catch_up();
  RankProgress progress();
  void keep_restarting();
  void consult_watchdog();
  void raise_fault();
  void halt_call();
  void pass_fault_to(Mesh& mesh) const;
  void log_unseen_errors();
  void stop_trapping();
  void enforce_trap();

  void check_process() const;
  void start_watcher();
  void watch();
  std::unique_ptr<Mesh> take_mesh();
  /// Marks the exchange as ended. Only the first caller gets the remains, and must clean them up.
  std::optional<Remains> claim();
  void forget_backend();
  void settle(Backend& backend, bool drain, bool in_call);
  /// Announces an abort to the peers, halts the back end and closes the control channel.
  void cut(const char* verb);
  bool on_device() const noexcept { return origin_.options.device.kind != DeviceKind::kCpu; }
  std::string describe(const char* activity) const;

  const int rank_;
  const Origin origin_;
  const ForkGuard fork_guard_;
  std::atomic<bool> abort_requested_{false};
  std::atomic<bool> parked_{false};

  /// Never held while waiting, or while the caller's code runs.
  std::mutex mutex_;
  std::unique_ptr<Mesh> mesh_;
  std::shared_ptr<Backend> backend_;
  /// The same back end, through a count that `backend_` and the calls are no part of.
  std::weak_ptr<Backend> observed_;
  std::vector<Attachment> attachments_;
  std::optional<Error> fault_;
  bool fault_seen_ = false;
  bool fault_logged_ = false;
  CallErrors call_errors_;
  std::atomic<bool> ended_ = false;
  /// Starts when a peer is first found dead. When it passes, the death becomes the fault.
  std::optional<Deadline> grace_;
  /// Starts when a worker says that it will trap; see enforce_trap().
  std::optional<Deadline> trap_deadline_;
  std::optional<Watchdog> watchdog_;
  Restarter restarter_;

  /// Held while the watcher is stopped. Lock it before `mutex_`.
  std::mutex watcher_mutex_;
  std::thread watcher_;
  UniqueFd wake_watcher_;
  std::atomic<bool> watching_{false};
};

}  // namespace moeferry
