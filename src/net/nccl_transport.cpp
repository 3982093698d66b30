// The transport between GPU nodes, on NCCL's grouped send and receive.

#include <set>
#include <thread>

#include "core/links.hpp"
#include "core/text.hpp"
#include "net/nccl_backlog.hpp"
#include "net/nccl_communicator.hpp"
#include "net/transfer_stream.hpp"
#include "net/transports.hpp"
#include "system/detached_task.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

void queue_transfers(NcclCommunicator& communicator, std::byte* base, const ChunkBatch& batch,
                     cudaStream_t stream) {
  const NcclMessaging& nccl = communicator.nccl;
  communicator.use([&](void* handle) {
    nccl.check(nccl.group_start(), "ncclGroupStart");
    // ncclGroupEnd returns any error of these sends and receives.
    for (const Chunk& chunk : batch.sends) {
      nccl.send(base + chunk.offset, chunk.bytes, NcclMessaging::kBytes, chunk.peer, handle, stream);
    }
    for (const Chunk& chunk : batch.receives) {
      nccl.receive(base + chunk.offset, chunk.bytes, NcclMessaging::kBytes, chunk.peer, handle, stream);
    }
    communicator.complete(nccl.group_end(), "ncclSend or ncclRecv");
  });
}

std::set<int> peers_of(const Links& links) {
  std::set<int> peers;
  for (const NodeLink& link : links.carriers) peers.insert(link.peer);
  for (const NodeLink& link : links.sources) peers.insert(link.peer);
  return peers;
}

/// NCCL connects two ranks at their first message, and blocks the host for that without a deadline. So this
/// sends a small message on every link beforehand, from a thread that can be abandoned.
class FirstContact {
 public:
  FirstContact(const Links& links, int device) : device_(device) {
    const std::set<int> peers = peers_of(links);
    for (const int peer : peers) {
      sends_.push_back({peer, 0, 0, kBytes});
      receives_.push_back({peer, kBytes * std::ssize(sends_), 0, kBytes});
    }
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, kBytes * (peers.size() + 1)), "allocate room for NCCL's first messages");
    scratch_ = owned_on(device, static_cast<std::byte*>(memory), [](std::byte* data) { cudaFree(data); });
  }

  void operator()(NcclCommunicator& communicator) const {
    check_cuda(cudaSetDevice(device_), "select the exchange's device");
    const BesideCaptures beside_captures;
    const SideStream stream;
    queue_transfers(communicator, scratch_.get(), {sends_, receives_}, stream.get());
    stream.wait("send NCCL's first messages");
  }

 private:
  static constexpr std::int64_t kBytes = 16;

  int device_;
  std::vector<Chunk> sends_;
  std::vector<Chunk> receives_;
  std::shared_ptr<std::byte> scratch_;
};

/// Construct it while its device is selected.
class NcclTransport final : public NetTransport {
 public:
  NcclTransport(const TransportSetup& setup, std::shared_ptr<NcclCommunicator> communicator)
      : contact(setup.links, setup.device.index),
        rank_(setup.mesh.rank()),
        ranks_(setup.mesh.size()),
        device_(setup.device.index),
        arena_(setup.backend.arenas().mappings, setup.backend.arenas().base[rank_]),
        poll_(setup.poll),
        backlog_(setup.topology.nodes() + most_carried(setup.topology) - 2, setup.poll),
        current_(communicator),
        newest_(std::move(communicator)) {}

  void start(const ChunkBatch& batch, Stream on) override {
    try {
      transfer_stream_.start(batch, on, [&](cudaStream_t stream) {
        backlog_.admit(stream, current_->stop_flag(),
                       [&] { queue_transfers(*current_, arena_.get(), batch, stream); });
      });
    } catch (const SystemError& error) {
      if (batch.captured) throw;
      await_verdict(error);
    }
  }

  void finish(int parity, Stream stream) override { transfer_stream_.finish(parity, stream); }

  bool idle() override { return transfer_stream_.idle(); }

  void halt() noexcept override {
    const std::lock_guard lock(mutex_);
    halted_ = true;
    newest_->abort();
  }

  std::optional<Error> failure() override {
    const std::lock_guard lock(mutex_);
    std::optional<Error> error = reconnecting_ ? reconnecting_->take_error() : std::nullopt;
    if (!error) error = newest_->failure();
    if (error) note(*error);
    return failure_;
  }

  std::string invite() override {
    const std::lock_guard lock(mutex_);
    return NcclCommunicator::invite(newest_->nccl);
  }

  void restart(const std::string& invitation) override {
    const std::lock_guard lock(mutex_);
    if (halted_) return;
    // Forget the old communicator's errors, which come from unpaired chunks and peers that restarted first.
    failure_.reset();
    newest_->abort();
    newest_ = std::make_shared<NcclCommunicator>(newest_->nccl, device_, newest_->peers);
    reconnecting_.emplace(
        DetachedTask::Where::kOnThread, text("rank ", rank_, ", restarting NCCL"),
        [fresh = newest_, invitation, rank = rank_, ranks = ranks_, contact = contact, restarts = restarts_] {
          fresh->connect(invitation, rank, ranks);
          contact(*fresh);
          ++*restarts;
        });
  }

  int restarts() const noexcept override { return *restarts_; }

  void resume() override {
    const std::lock_guard lock(mutex_);
    current_ = newest_;
  }

  const FirstContact contact;

 private:
  /// NCCL has refused to queue a batch, and the next step would read chunks that never came. So this blocks
  /// until the watcher has found the cause, and has halted or restarted the transport.
  void await_verdict(const Error& error) {
    if (const std::lock_guard lock(mutex_); current_ == newest_) note(error);
    while (!current_->aborted()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      if (poll_) poll_();
    }
  }

  void note(const Error& error) {
    if (!failure_) failure_ = SystemError(text("rank ", rank_, ": ", error.what()), {rank_});
  }

  int rank_;
  int ranks_;
  int device_;
  std::shared_ptr<std::byte> arena_;
  std::function<void()> poll_;
  NcclBacklog backlog_;
  TransferStream transfer_stream_{device_};
  /// The communicator that calls use. It lags behind `newest_` until resume(), because the chunks of void
  /// calls would find no counterpart on the new one.
  std::shared_ptr<NcclCommunicator> current_;
  std::shared_ptr<std::atomic<int>> restarts_ = std::make_shared<std::atomic<int>>(0);

  std::mutex mutex_;
  std::shared_ptr<NcclCommunicator> newest_;
  std::optional<DetachedTask> reconnecting_;
  std::optional<Error> failure_;
  bool halted_ = false;
};

}  // namespace

std::shared_ptr<NcclCommunicator> connect_plain_nccl(const NetSetup& setup) {
  return connect_nccl(setup.mesh, setup.device.index, static_cast<int>(peers_of(setup.links).size()));
}

std::shared_ptr<NetTransport> make_nccl_transport(const TransportSetup& setup) {
  const std::shared_ptr<NcclCommunicator>& communicator = setup.plain;
  std::shared_ptr<NcclTransport> net;
  try {
    setup.mesh.together([&] {
      const OnDevice on_device(setup.device.index);
      net = std::make_shared<NcclTransport>(setup, communicator);
    });
    together_in_nccl(setup.mesh, [communicator, contact = net->contact] { contact(*communicator); });
  } catch (const Error&) {
    communicator->abort();
    throw;
  }
  return net;
}

}  // namespace moeferry
