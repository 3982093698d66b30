#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "group/mesh.hpp"
#include "net/nccl_library.hpp"
#include "system/detached_task.hpp"

namespace moeferry {

/// A communicator of all ranks that no caller has to wait for: it is aborted and destroyed in the background.
class NcclCommunicator : public std::enable_shared_from_this<NcclCommunicator> {
 public:
  NcclCommunicator(const NcclMessaging& library, int device, int peer_count)
      : nccl(library), peers(peer_count), device_(device) {}
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  /// Finalizes in the background, so that what was sent still arrives, unless abort() came first.
  ~NcclCommunicator();

  /// Makes the ncclUniqueId that all ranks pass to connect().
  static std::string invite(const NcclMessaging& nccl);
  /// Blocks until every rank has called it, so run it in a DetachedTask.
  void connect(const std::string& invitation, int rank, int ranks);

  /// Runs `work(ncclComm_t)` with the device selected, unless the communicator has been aborted.
  void use(const std::function<void(void*)>& work);
  /// Inside use(): checks a result, and waits for it if NCCL_COMM_BLOCKING=0 has left it pending.
  void complete(int result, const char* call) const;

  /// Ends the communicator's kernels, queued and captured ones too. Never blocks. Keeps `in_use` alive until
  /// NCCL is done.
  void abort(std::shared_ptr<void> in_use = nullptr) noexcept;
  bool aborted() const noexcept { return *aborted_; }
  /// A flag that is set by abort() and by the destructor, and outlives the communicator.
  std::shared_ptr<const std::atomic<bool>> stop_flag() const { return aborted_; }
  /// NCCL's asynchronous error, if any. Never blocks, so it reports none while a thread is in use().
  std::optional<Error> failure();

  const NcclMessaging nccl;
  /// The ranks that this one sends to or receives from. 0 leaves NCCL's tuning alone.
  const int peers;

 private:
  void abort_now();

  int device_;
  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);
  /// Held while NCCL uses `handle_`, which an abort frees.
  std::mutex mutex_;
  std::atomic<void*> handle_ = nullptr;
};

/// Runs `work` in the background; the process waits briefly for it at exit. Nobody hears of its errors.
DetachedTask tear_down(std::function<void()> work);

/// Waits briefly until no communicator of this process is being set up or torn down in the background.
void await_nccl_tasks();

// An empty `patience` is the mesh's timeout.

/// Collective. Loads NCCL, and connects a communicator.
std::shared_ptr<NcclCommunicator> connect_nccl(Mesh& mesh, int device, int peers = 0,
                                               std::optional<Seconds> patience = {});

/// Collective. Runs a step that waits for other ranks inside NCCL. The step runs in a DetachedTask,
/// and so must own all that it uses. Throws on every rank if it fails on one, if a rank is lost, or
/// when the patience runs out. Only the loss of a rank, or an interruption, spoils the mesh.
void together_in_nccl(Mesh& mesh, std::function<void()> step, std::optional<Seconds> patience = {});

}  // namespace moeferry
