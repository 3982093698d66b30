// The hop between GPU nodes, on NCCL's grouped send and receive.

#include <set>
#include <thread>

#include "core/links.hpp"
#include "core/text.hpp"
#include "net/hops.hpp"
#include "net/lanes.hpp"
#include "net/nccl_backlog.hpp"
#include "net/nccl_communicator.hpp"
#include "system/errand.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

void queue_transfers(NcclCommunicator& communicator, std::byte* base, const Shipment& shipment,
                     cudaStream_t stream) {
  const NcclMessaging& nccl = communicator.nccl;
  communicator.use([&](void* handle) {
    nccl.check(nccl.group_start(), "ncclGroupStart");
    // The group's end returns any error of theirs.
    for (const Parcel& parcel : shipment.sends) {
      nccl.send(base + parcel.offset, parcel.bytes, NcclMessaging::kBytes, parcel.peer, handle, stream);
    }
    for (const Parcel& parcel : shipment.receives) {
      nccl.receive(base + parcel.offset, parcel.bytes, NcclMessaging::kBytes, parcel.peer, handle, stream);
    }
    communicator.complete(nccl.group_end(), "ncclSend or ncclRecv");
  });
}

/// NCCL connects two ranks at their first message, and blocks the host for that without a deadline.
class FirstContact {
 public:
  FirstContact(const Links& links, int device) : device_(device) {
    std::set<int> peers;
    for (const NodeLink& link : links.carriers) peers.insert(link.peer);
    for (const NodeLink& link : links.sources) peers.insert(link.peer);
    for (const int peer : peers) {
      sends_.push_back({peer, 0, 0, kBytes});
      receives_.push_back({peer, kBytes * std::ssize(sends_), 0, kBytes});
    }
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, kBytes * (peers.size() + 1)), "allocate room for NCCL's first messages");
    scratch_ = owned_on(device, static_cast<std::byte*>(memory), [](std::byte* data) {
      const BesideCaptures beside_captures;
      cudaFree(data);
    });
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
  std::vector<Parcel> sends_;
  std::vector<Parcel> receives_;
  std::shared_ptr<std::byte> scratch_;
};

/// Made while its device is selected.
class NcclHop final : public Hop {
 public:
  NcclHop(const HopSetup& setup, std::shared_ptr<NcclCommunicator> communicator)
      : contact(Links(setup.topology, setup.mesh.rank()), setup.device.index),
        rank_(setup.mesh.rank()),
        ranks_(setup.mesh.size()),
        device_(setup.device.index),
        arena_(setup.backend.arenas().mappings, setup.backend.arenas().base[rank_]),
        backend_(setup.backend),
        poll_(setup.poll),
        backlog_(setup.topology.nodes() + most_carried(setup.topology) - 2, setup.poll),
        current_(communicator),
        newest_(std::move(communicator)) {}

  void start(const Shipment& shipment, Stream on) override {
    const OnDevice on_device(device_);
    try {
      lanes_.start(shipment, on, [&](cudaStream_t stream) {
        backlog_.admit(stream, current_->stop_flag(),
                       [&] { queue_transfers(*current_, arena_.get(), shipment, stream); });
      });
    } catch (const SystemError& error) {
      if (backend_.capturing(on)) throw;
      await_verdict(error);
    }
  }

  void finish(int lane, Stream stream) override {
    const OnDevice on_device(device_);
    lanes_.finish(lane, stream);
  }

  bool idle() override { return lanes_.idle(); }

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
    // Parcels that do not pair up, and peers that restart first, are errors to NCCL.
    failure_.reset();
    newest_->abort();
    newest_ = std::make_shared<NcclCommunicator>(newest_->nccl, device_);
    reconnecting_.emplace(
        Errand::Where::kOnThread, text("rank ", rank_, ", restarting NCCL"),
        [fresh = newest_, invitation, rank = rank_, ranks = ranks_, greet = contact, restarts = restarts_] {
          fresh->connect(invitation, rank, ranks);
          greet(*fresh);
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
  /// No leg may run on parcels that were never queued. The watcher finds the cause, and halts or restarts.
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
  Backend& backend_;
  std::function<void()> poll_;
  NcclBacklog backlog_;
  Lanes lanes_;
  /// The calling thread's. Void calls must not reach the next communicator, where they would not pair up.
  std::shared_ptr<NcclCommunicator> current_;
  std::shared_ptr<std::atomic<int>> restarts_ = std::make_shared<std::atomic<int>>(0);

  std::mutex mutex_;
  std::shared_ptr<NcclCommunicator> newest_;
  std::optional<Errand> reconnecting_;
  std::optional<Error> failure_;
  bool halted_ = false;
};

}  // namespace

std::shared_ptr<Hop> make_nccl_hop(const HopSetup& setup) {
  const std::shared_ptr<NcclCommunicator> communicator = connect_nccl(setup.mesh, setup.device.index);
  std::shared_ptr<NcclHop> hop;
  try {
    setup.mesh.together([&] {
      const OnDevice on_device(setup.device.index);
      hop = std::make_shared<NcclHop>(setup, communicator);
    });
    together_in_nccl(setup.mesh, [communicator, contact = hop->contact] { contact(*communicator); });
  } catch (const Error&) {
    communicator->abort();
    throw;
  }
  return hop;
}

}  // namespace moeferry
