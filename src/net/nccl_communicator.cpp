#include "net/nccl_communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

#include "core/text.hpp"
#include "memory/cuda_scopes.hpp"
#include "net/await_together.hpp"
#include "net/nccl_finalize.hpp"
#include "system/detached_task.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

using namespace std::chrono_literals;

std::atomic<int> tasks_running = 0;
/// A forked child inherits the count, but none of the threads.
std::atomic<pid_t> their_process = 0;

/// Makes exit wait for `work`, from now until it has run.
std::function<void()> awaited_at_exit(std::function<void()> work) {
  their_process = getpid();
  ++tasks_running;
  const std::shared_ptr<void> counted(nullptr, [](void* /*nothing*/) { --tasks_running; });
  return [counted, work = std::move(work)] { work(); };
}

}  // namespace

// An exit in mid-teardown would drop rows that are still on their way, and unload CUDA while NCCL uses it.
// So this is also an exit handler.
void await_nccl_tasks() {
  const Deadline deadline(3s);
  while (their_process == getpid() && tasks_running > 0 && !deadline.passed())
    std::this_thread::sleep_for(1ms);
}

DetachedTask tear_down(std::function<void()> work) {
  // NCCL's own exit handlers are registered by now, even if it never finished connecting. So this one runs
  // first.
  [[maybe_unused]] static const int registered = std::atexit(await_nccl_tasks);
  return {DetachedTask::Where::kOnThread, "ending a communicator",
          awaited_at_exit([work = std::move(work)] { error_of(work); })};
}

NcclCommunicator::~NcclCommunicator() {
  *aborted_ = true;
  void* handle = handle_;
  if (handle == nullptr) return;
  // A peer that closes later, or a live graph, can hold up the finalize. So it runs in the background, and
  // turns into an abort at its timeout.
  tear_down([handle, device = device_] {
    // NCCL restores a thread's device, which on a new thread would make a context on GPU 0. So select ours.
    finalize_in_group({&handle, 1}, {.timeout = 10s},
                      [device] { error_of([&] { prepare_own_thread(device); }); });
  });
}

std::string NcclCommunicator::invite(const NcclMessaging& nccl) {
  NcclMessaging::UniqueId id{};
  nccl.check(nccl.unique_id(&id), "ncclGetUniqueId");
  return {id.begin(), id.end()};
}

void NcclCommunicator::connect(const std::string& invitation, int rank, int ranks) {
  NcclMessaging::UniqueId id{};
  invitation.copy(id.data(), id.size());
  prepare_own_thread(device_);
  const BesideCaptures beside_captures;
  void* handle = nullptr;
  std::optional<NcclConfig> config = config_for_few_peers(nccl.version, peers);
  nccl.check(config ? nccl.init_rank_config(&handle, ranks, id, rank, &*config)
                    : nccl.init_rank(&handle, ranks, id, rank),
             "ncclCommInitRank");
  handle_ = handle;
  // Registered after CUDA's and NCCL's own handlers, so that it runs before them.
  [[maybe_unused]] static const int registered = std::atexit(await_nccl_tasks);
  if (aborted()) return abort_now();
  use([this](void* /*communicator*/) { complete(NcclLibrary::kInProgress, "ncclCommInitRank"); });
}

void NcclCommunicator::use(const std::function<void(void*)>& work) {
  const std::lock_guard lock(mutex_);
  if (aborted()) return;
  const OnDevice on_device(device_);
  try {
    work(handle_);
  } catch (const SystemError&) {
    if (!aborted()) throw;
  }
}

void NcclCommunicator::complete(int result, const char* call) const {
  while (result == NcclLibrary::kInProgress && !aborted())
    nccl.check(nccl.async_error(handle_, &result), call);
  nccl.check(result, call);
}

void NcclCommunicator::abort(std::shared_ptr<void> in_use) noexcept {
  if (aborted_->exchange(true)) return;
  tear_down([self = weak_from_this().lock(), in_use = std::move(in_use)] { self->abort_now(); });
}

void NcclCommunicator::abort_now() {
  void* handle = handle_.exchange(nullptr);
  if (handle == nullptr) return;
  prepare_own_thread(device_);
  const BesideCaptures beside_captures;
  // Another thread may be blocked inside NCCL, using the handle that an abort frees. In a group,
  // ncclCommAbort only raises the flag that releases that thread, and ncclGroupEnd frees. So wait for the
  // mutex in between.
  nccl.group_start();
  nccl.abort(handle);
  {
    const std::lock_guard callers_have_left(mutex_);
  }
  nccl.group_end();
}

std::optional<Error> NcclCommunicator::failure() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || aborted() || handle_ == nullptr) return std::nullopt;
  return error_of([this] {
    int state = NcclLibrary::kSuccess;
    nccl.check(nccl.async_error(handle_, &state), "ncclCommGetAsyncError");
    nccl.check(state, "a transfer between nodes");
  });
}

std::shared_ptr<NcclCommunicator> connect_nccl(Mesh& mesh, int device, int peers,
                                               std::optional<Seconds> patience) {
  std::shared_ptr<NcclCommunicator> made;
  std::string invitation;
  mesh.together([&] {
    made = std::make_shared<NcclCommunicator>(NcclMessaging(), device, peers);
    if (mesh.rank() == 0) invitation = NcclCommunicator::invite(made->nccl);
  });
  invitation = mesh.all_gather_bytes(invitation).front();
  try {
    together_in_nccl(
        mesh,
        [made, invitation, rank = mesh.rank(), ranks = mesh.size()] {
          made->connect(invitation, rank, ranks);
        },
        patience);
  } catch (const Error&) {
    made->abort();
    throw;
  }
  return made;
}

void together_in_nccl(Mesh& mesh, std::function<void()> step, std::optional<Seconds> patience) {
  DetachedTask task(DetachedTask::Where::kOnThread, text("rank ", mesh.rank(), ", setting up NCCL"),
                    awaited_at_exit(std::move(step)));
  const Seconds timeout = patience.value_or(mesh.limits().timeout);
  const Deadline deadline(timeout);
  await_together(mesh, task, [&] {
    if (!deadline.passed()) return;
    throw PeerTimeout(text("NCCL did not connect within the timeout of ", timeout.count(),
                           " s; `moeferry doctor log` reads what NCCL_DEBUG=INFO prints"));
  });
}

}  // namespace moeferry
