#include "networks/gloo_network.hpp"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <csignal>
#include <future>
#include <mutex>
#include <vector>

namespace moeferry::verify {
namespace {

// A wait that times out closes every connection, so none may.
constexpr std::chrono::hours kNever{24 * 365};

struct Posted {
  std::shared_ptr<std::byte> data;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
  bool sending;
};

class Connections {
 public:
  Connections(int rank, int size, const Group::AllGather& all_gather, const std::string& address)
      : device_(gloo::transport::tcp::CreateDevice(address.c_str())),
        context_(device_->createContext(rank, size)) {
    context_->setTimeout(std::chrono::seconds(30));
    std::vector<char> mine;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::vector<char> bytes = context_->createPair(peer)->address().bytes();
      mine.insert(mine.end(), bytes.begin(), bytes.end());
    }
    std::vector<char> all(mine.size() * size);
    all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::ptrdiff_t length = std::ssize(mine) / (size - 1);
      const auto theirs = all.begin() + peer * std::ssize(mine) + (rank < peer ? rank : rank - 1) * length;
      context_->getPair(peer)->connect({theirs, theirs + length});
    }
  }
  ~Connections() {
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer != context_->rank) context_->getPair(peer)->close();
    }
  }

  Posted prepare(const Transfer& transfer, bool sending) {
    return {transfer.data, context_->createUnboundBuffer(transfer.data.get(), transfer.bytes), sending};
  }

  // Gloo cannot take a transfer back, and a connection stalls on one whose buffer has gone.
  void keep(std::vector<Posted> dropped) {
    const std::lock_guard lock(mutex_);
    dropped_.push_back(std::move(dropped));
  }

 private:
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::mutex mutex_;
  std::vector<std::vector<Posted>> dropped_;
};

// Gloo cannot be polled, so a thread does the waiting.
class GlooBatch {
 public:
  explicit GlooBatch(std::shared_ptr<Connections> connections) : connections_(std::move(connections)) {}
  ~GlooBatch() {
    for (const Posted& posted : posted_) {
      posted.sending ? posted.buffer->abortWaitSend() : posted.buffer->abortWaitRecv();
    }
    if (waiter_.valid()) waiter_.wait();
    if (!ended_) connections_->keep(std::move(posted_));
  }

  void start(std::uint64_t channel, std::span<const Transfer> sends, std::span<const Transfer> receives) {
    for (const Transfer& receive : receives) {
      posted_.emplace_back(connections_->prepare(receive, false)).buffer->recv(receive.peer, channel);
    }
    for (const Transfer& send : sends) {
      posted_.emplace_back(connections_->prepare(send, true)).buffer->send(send.peer, channel);
    }
    waiter_ = std::async(std::launch::async, [this] {
      for (const Posted& posted : posted_) {
        if (!(posted.sending ? posted.buffer->waitSend(kNever) : posted.buffer->waitRecv(kNever))) return;
      }
      ended_ = true;
    });
  }

  bool wait(std::chrono::duration<double> limit) const {
    if (waiter_.wait_for(limit) != std::future_status::ready) return false;
    waiter_.get();
    return true;
  }

 private:
  std::shared_ptr<Connections> connections_;
  std::vector<Posted> posted_;
  std::shared_future<void> waiter_;
  bool ended_ = false;
};

}  // namespace

Network gloo_network(int rank, int size, const Group::AllGather& all_gather, const std::string& address) {
  // Gloo writes without MSG_NOSIGNAL, so the death of a peer could end this process.
  std::signal(SIGPIPE, SIG_IGN);
  return [connections = std::make_shared<Connections>(rank, size, all_gather, address)](
             std::uint64_t channel, std::span<const Transfer> sends,
             std::span<const Transfer> receives) -> PendingTransfers {
    const auto batch = std::make_shared<GlooBatch>(connections);
    batch->start(channel, sends, receives);
    return std::bind_front(&GlooBatch::wait, batch);
  };
}

}  // namespace moeferry::verify
