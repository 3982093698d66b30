// An open exchange: its calls' entry, its faults, and the thread that watches its peers.

#include "lifecycle/lifecycle.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/text.hpp"
#include "lifecycle/report.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// How soon peers learn of a fault that a kernel met while its caller was not looking.
constexpr Seconds kWatchPeriod{0.1};
/// Lets a call that needs nothing more from a dead peer finish.
constexpr Seconds kGraceAfterLoss{1.0};
/// A kernel's trap normally ends its CUDA context well within this time.
constexpr Seconds kTrapTakes{5.0};

}  // namespace

std::shared_ptr<Lifecycle> Lifecycle::create(int rank, Origin origin) {
  // A forked child leaks the object: it has no watcher thread and no usable CUDA context, and peers would
  // take its goodbye for the parent's.
  return {new Lifecycle(rank, std::move(origin)), [](Lifecycle* lifecycle) {
            if (!lifecycle->fork_guard_.in_child()) delete lifecycle;
          }};
}

Lifecycle::Lifecycle(int rank, Origin origin) : rank_(rank), origin_(std::move(origin)) {}

Lifecycle::~Lifecycle() { take_mesh(); }

void Lifecycle::start(std::unique_ptr<Mesh> mesh, std::shared_ptr<Backend> backend,
                      std::optional<Watchdog> watchdog) {
  watchdog_ = std::move(watchdog);
  mesh_ = std::move(mesh);
  observed_ = backend;
  // `backend_` gets a reference count of its own, from which claim() can tell that a call is under way.
  Backend* const address = backend.get();
  backend_ = {address, [owner = std::move(backend)](Backend* /*same*/) mutable { owner.reset(); }};
  store_release(&backend_->monitor().traps_at_once, origin_.options.trap_on_error ? 1 : 0);
  start_watcher();
  Roster& roster = *origin_.roster;
  const std::lock_guard lock(roster.mutex);
  std::erase_if(roster.exchanges, [](const std::weak_ptr<Lifecycle>& entry) { return entry.expired(); });
  roster.exchanges.push_back(weak_from_this());
}

std::shared_ptr<Backend> Lifecycle::enter() {
  check_process();
  const std::lock_guard lock(mutex_);
  raise_fault();
  check_not_ended();
  return backend_;
}

std::shared_ptr<Backend> Lifecycle::observe() {
  check_process();
  const std::lock_guard lock(mutex_);
  if (fault_) fault_->raise();
  check_not_ended();
  return observed_.lock();
}

void Lifecycle::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  record(error);
  fault_seen_ = true;
  stop_trapping();
  fault_->raise();
}

void Lifecycle::fail_later(const Error& error) {
  const std::lock_guard lock(mutex_);
  record(error);
}

std::optional<Error> Lifecycle::take_call_error(Backend& backend, bool first) {
  const std::lock_guard lock(mutex_);
  return first ? call_errors_.take_first(backend) : call_errors_.take_latest(backend);
}

void Lifecycle::raise_if_failed() {
  const std::lock_guard lock(mutex_);
  raise_fault();
}

void Lifecycle::poll() {
  if (!origin_.options.interrupted || ended_) return;
  if (WaitLimits{{}, origin_.options.interrupted}.is_interrupted())
    abort({shared_from_this()}, "was interrupted");
}

void Lifecycle::confer(const char* activity, const std::function<void(Mesh&)>& steps) {
  {
    // Peers that ask how far this rank has come get its last status.
    const std::lock_guard lock(mutex_);
    catch_up();
    raise_fault();
  }
  std::unique_ptr<Mesh> mesh = take_mesh();
  if (!mesh) fail(Aborted("the exchange was closed during a call", {rank_}));
  mesh->begin(activity, [this, &mesh] {
    poll();
    const std::lock_guard lock(mutex_);
    pass_fault_to(*mesh);
    return false;
  });
  const std::optional<Error> error = error_of([&] { steps(*mesh); });
  mesh->begin(activity, {});

  const std::lock_guard starting(watcher_mutex_);
  const std::lock_guard lock(mutex_);
  pass_fault_to(*mesh);
  if (mesh->fault()) record(*mesh->fault());
  if (!ended_ && !abort_requested_) {
    mesh_ = std::move(mesh);
    if (const std::optional<Error> unwatched = error_of([this] { start_watcher(); })) {
      record(SystemError(text("rank ", rank_, ": ", unwatched->what()), {rank_}));
      raise_fault();
    }
  }
  if (error || ended_) raise_fault();
  if (error) error->raise();
}

/// Tells the peers of a close or an abort that came while confer() had the control channel.
void Lifecycle::pass_fault_to(Mesh& mesh) const {
  if (!fault_) return;
  error_of([&] { mesh.announce(abort_requested_ ? *fault_ : PeerLost(fault_->what(), {rank_})); });
}

void Lifecycle::attach(const void* resource, std::function<void()> finalize) {
  if (resource == nullptr) throw InvalidArgument("attach: resource is null", {rank_});
  if (!finalize) throw InvalidArgument("attach: finalize is empty", {rank_});
  check_process();
  const std::lock_guard lock(mutex_);
  check_not_ended();
  if (std::ranges::count(attachments_, resource, &Attachment::resource) == 0) {
    attachments_.push_back({resource, std::move(finalize)});
  }
}

void Lifecycle::check_process() const {
  if (fork_guard_.in_child()) throw InvalidArgument("an exchange cannot be used in a forked child", {rank_});
}

void Lifecycle::check_not_ended() const {
  if (ended_) throw InvalidArgument("the exchange is closed", {rank_});
}

void Lifecycle::raise_fault() {
  if (!fault_) return;
  fault_seen_ = true;
  stop_trapping();
  fault_->raise();
}

/// Turns Options::trap_on_error off: the caller knows that the exchange is over, and may still need the GPU.
void Lifecycle::stop_trapping() {
  if (backend_) store_release(&backend_->monitor().traps_at_once, 0);
}

/// Logs errors for a program that replays graphs or traps, since it may never make the call that would throw.
void Lifecycle::log_unseen_errors() {
  if (!backend_) return;
  call_errors_.collect(*backend_);
  if (!backend_->has_graphs() && !(origin_.options.trap_on_error && on_device())) return;
  call_errors_.log(describe("a call failed"));
  const bool fault_hit_a_call = load_acquire(&backend_->monitor().breakdown) != kIntact;
  if (fault_ && fault_hit_a_call && !fault_seen_ && !std::exchange(fault_logged_, true))
    log_failure(describe("the exchange failed"), fault_->what());
}

/// When processes that share a GPU trap at the same moment, the driver can miss one. That kernel then never
/// ends, and its process would hang. So if the context outlives a trap, this ends the process.
void Lifecycle::enforce_trap() {
  if (!backend_ || load_acquire(&backend_->monitor().trapped) == 0) return;
  if (!trap_deadline_) trap_deadline_.emplace(kTrapTakes);
  if (!trap_deadline_->passed() || error_of([this] { backend_->idle(); })) return;
  log_failure(describe("ending the process"), "a failed call trapped, but its CUDA context has not ended");
  std::abort();
}

void Lifecycle::record(const Error& error) {
  if (fault_) return;
  fault_ = mesh_ ? mesh_->announce(error) : error;
  if (!backend_) return;
  backend_->halt();
  if (backend_->net) backend_->net->halt();
}

void Lifecycle::catch_up() {
  if (!mesh_ || !backend_) return;
  // pump() answers pings with this rank's status, so refresh the status first.
  if (watchdog_ && !fault_) keep_restarting();
  mesh_->pump();
  // A wait could blame a rank that left only because of a fault. So record faults before mark_gone().
  if (mesh_->fault()) record(*mesh_->fault());
  if (const std::optional<Error> error = fault_ ? std::nullopt : fatal_error(*backend_, rank_))
    record(*error);
  if (watchdog_ && !fault_) consult_watchdog();
  // Without a network, the ranks would go on to mask one another.
  if (const auto error = !watchdog_ && !fault_ && backend_->net ? backend_->net->failure() : std::nullopt)
    record(*error);
  if (watchdog_ && !fault_) keep_restarting();

  for (int rank = 0; rank < mesh_->size(); ++rank) {
    // A rank of another node may leave while its rows are still on their way, so only the watchdog judges it.
    const bool near = !watchdog_ || watchdog_->on_this_node(rank);
    if (near && mesh_->presence(rank) != Mesh::Presence::kHere) backend_->mark_gone(rank);
  }
  const std::vector<int> lost = mesh_->ranks_that_are(Mesh::Presence::kLost);
  if (lost.empty() || origin_.options.maskable || fault_) return;
  if (!grace_) grace_.emplace(kGraceAfterLoss);
  if (grace_->passed()) record(death_of(lost));
}

RankProgress Lifecycle::progress() {
  // The rank is parked only once the split call's kernels and transfers have ended. A device error is ignored
  // here, since the caller's next call reports it.
  bool parked = false;
  if (parked_) error_of([&] { parked = backend_->idle() && backend_->net->idle(); });
  return RankProgress::of(*backend_, parked);
}

void Lifecycle::consult_watchdog() {
  const RankProgress mine = progress();
  const std::optional<Error> trouble =
      restarter_.awaits_peers(mine) ? std::nullopt : backend_->net->failure();
  if (const std::optional<Error> verdict = watchdog_->judge(*mesh_, mine, trouble)) record(*verdict);
}

void Lifecycle::keep_restarting() {
  const auto error = error_of([this] { restarter_.advance(*mesh_, *backend_->net, progress()); });
  if (error) record(SystemError(text("rank ", rank_, ": ", error->what()), {rank_}));
}

void Lifecycle::start_watcher() {
  // A lone rank on a GPU has no peers, but its graphs can fail.
  if (mesh_->size() == 1 && !on_device()) return;
  wake_watcher_ = UniqueFd([] { return eventfd(0, EFD_CLOEXEC); });
  if (!wake_watcher_) throw_errno("create an event descriptor");
  watching_ = true;
  watcher_ = start_thread("moeferry-watch", [this] { watch(); });
}

void Lifecycle::watch() {
  while (watching_) {
    std::vector<pollfd> fds;
    const std::optional<Error> error = error_of([&] {
      const std::lock_guard lock(mutex_);
      catch_up();
      log_unseen_errors();
      enforce_trap();
      fds = mesh_->watched();
    });
    if (error) log_failure(describe("watching its peers"), error->what());
    fds.push_back({wake_watcher_.get(), POLLIN, 0});
    wait_readable(std::move(fds), kWatchPeriod);
  }
}

std::unique_ptr<Mesh> Lifecycle::take_mesh() {
  const std::lock_guard stopping(watcher_mutex_);
  if (watcher_.joinable()) {
    watching_ = false;
    eventfd_write(wake_watcher_.get(), 1);
    watcher_.join();
    wake_watcher_ = {};
  }
  const std::lock_guard lock(mutex_);
  return std::move(mesh_);
}

std::string Lifecycle::describe(const char* activity) const { return text("rank ", rank_, ", ", activity); }

}  // namespace moeferry
