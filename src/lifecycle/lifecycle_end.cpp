// The three ways in which an exchange ends: close, abort and shrink.

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "lifecycle/lifecycle.hpp"
#include "lifecycle/report.hpp"
#include "protocol/common/monitor.hpp"
#include "system/detached_task.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// The longest that a caller waits for the device. What is left then goes on in the background.
constexpr Seconds kDevicePatience{0.4};

DetachedTask::Where on_thread_if(bool may_block) {
  return may_block ? DetachedTask::Where::kOnThread : DetachedTask::Where::kHere;
}

/// Keeps the first of a clean-up's failures for the caller, and logs the others.
class Failures {
 public:
  explicit Failures(std::string who) : who_(std::move(who)) {}

  void add(const std::optional<Error>& error) {
    if (error && first_) log_failure(who_, error->what());
    if (!first_) first_ = error;
  }
  void raise_first() const {
    if (first_) first_->raise();
  }

 private:
  std::string who_;
  std::optional<Error> first_;
};

}  // namespace

std::optional<Lifecycle::Remains> Lifecycle::claim() {
  const std::lock_guard lock(mutex_);
  if (ended_.exchange(true)) return std::nullopt;
  stop_trapping();
  // Only a call shares the back end, which it gets from enter() under this lock.
  const bool in_call = backend_.use_count() > 1;
  if (in_call) halt_call();
  return Remains{backend_, std::exchange(attachments_, {}), in_call};
}

/// Closing stops the watcher, and nothing else could end the waits of a call that is under way. So this halts
/// the call. Peers get PeerLost.
void Lifecycle::halt_call() {
  // The halted call throws the fault, so close() must not.
  fault_seen_ = true;
  if (fault_) return;
  const std::string news = text("rank ", rank_, " closed the exchange during a call");
  if (mesh_) error_of([&] { mesh_->announce(PeerLost(news, {rank_})); });
  fault_ = Aborted(news, {rank_});
  backend_->halt();
  if (backend_->net) backend_->net->halt();
}

/// Drops `backend_`. The caller holds another reference, so nothing is freed under the lock.
void Lifecycle::forget_backend() {
  const std::lock_guard lock(mutex_);
  backend_.reset();
}

void Lifecycle::close() {
  if (fork_guard_.in_child()) return;
  std::optional<Remains> remains = claim();
  if (!remains) {
    // The exchange has ended already. If a running shrink() ended it, this flag makes that give up.
    abort_requested_ = true;
    return;
  }
  const std::string who = describe("closing");
  const bool may_block = on_device() || !remains->backend->idle();
  Failures failures(who);

  Deadline deadline(kDevicePatience);
  DetachedTask settling(on_thread_if(may_block), who,
                        [self = shared_from_this(), backend = remains->backend, may_block,
                         in_call = remains->in_call] { self->settle(*backend, may_block, in_call); });
  settling.wait(deadline);
  const Seconds patience_left = deadline.left();
  failures.add(settling.take_error());

  for (const Attachment& attachment : std::views::reverse(remains->attachments)) {
    failures.add(error_of(attachment.finalize));
  }

  // Whichever task ends last frees the back end.
  deadline = Deadline(patience_left);
  DetachedTask(on_thread_if(may_block), who, [backend = std::move(remains->backend)] {}).wait(deadline);
  failures.raise_first();
}

/// Lets the queued calls end, still watching the peers for them, and then says goodbye.
void Lifecycle::settle(Backend& backend, bool drain, bool in_call) {
  Failures failures(describe("closing"));
  if (drain) failures.add(error_of([&] { backend.drain(); }));
  // A call ends once the peers' messages are here, and its own may still be on their way.
  if (backend.net && load_acquire(&backend.monitor().halt) == 0)
    failures.add(error_of([&] { backend.net->flush_puts(); }));
  failures.add(error_of([&] {
    const std::lock_guard lock(mutex_);
    catch_up();
    const bool fault_hit_a_call = load_acquire(&backend.monitor().breakdown) != kIntact;
    if (fault_hit_a_call && !fault_seen_) raise_fault();
  }));
  failures.add(error_of([&] {
    // The halted call's thread may be about to throw the same error, so leave it to that thread.
    if (in_call) return;
    if (const std::optional<Error> unseen = take_call_error(backend, true)) unseen->raise();
  }));
  take_mesh();
  forget_backend();
  failures.raise_first();
}

void Lifecycle::close_and_log() noexcept {
  if (const std::optional<Error> error = error_of([this] { close(); })) {
    log_failure(describe("closing"), error->what());
  }
}

void Lifecycle::cut(const char* verb) {
  abort_requested_ = true;
  if (const std::lock_guard lock(mutex_); backend_) record(Aborted(text("rank ", rank_, " ", verb), {rank_}));
  take_mesh();
}

void Lifecycle::abort(const std::vector<std::shared_ptr<Lifecycle>>& all, const char* verb) noexcept {
  const auto attempt = [](const Lifecycle& owner, const std::function<void()>& step) {
    if (const std::optional<Error> error = error_of(step))
      log_failure(owner.describe("aborting"), error->what());
  };

  std::vector<std::pair<Lifecycle*, Remains>> claimed;
  for (const std::shared_ptr<Lifecycle>& owner : all) {
    if (owner->fork_guard_.in_child()) continue;
    attempt(*owner, [&] { owner->cut(verb); });
    if (std::optional<Remains> remains = owner->claim()) {
      claimed.emplace_back(owner.get(), std::move(*remains));
      owner->forget_backend();
    }
  }

  std::set<const void*> finalized;
  for (const auto& [owner, remains] : claimed) {
    for (const Attachment& attachment : std::views::reverse(remains.attachments)) {
      if (finalized.insert(attachment.resource).second) attempt(*owner, attachment.finalize);
    }
  }

  std::vector<DetachedTask> releases;
  releases.reserve(claimed.size());
  for (auto& [owner, remains] : claimed) {
    // Only a GPU is drained. A CPU call keeps its own back end alive, and may be the one that is aborting.
    releases.emplace_back(on_thread_if(owner->on_device()), owner->describe("aborting"),
                          [backend = std::move(remains.backend), drain = owner->on_device()] {
                            if (drain) backend->drain();
                          });
  }
  const Deadline deadline(kDevicePatience);
  for (DetachedTask& release : releases) release.wait(deadline);
}

std::unique_ptr<Mesh> Lifecycle::close_for_shrink() {
  check_process();
  // Peers stop waiting for a rank that votes, which would fail calls that this rank still has queued. So let
  // those end first. Each has its own deadline.
  while (true) {
    std::unique_lock lock(mutex_);
    if (abort_requested_) raise_fault();
    check_not_ended();
    const bool idle = backend_->idle();
    catch_up();
    if (idle || fault_) {
      fault_seen_ = true;
      break;
    }
    lock.unlock();
    poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::unique_ptr<Mesh> mesh = take_mesh();
  close_and_log();
  if (!mesh) throw Aborted(text("rank ", rank_, " aborted or closed during shrink()"), {rank_});
  return mesh;
}

}  // namespace moeferry
