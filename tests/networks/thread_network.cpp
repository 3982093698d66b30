#include "networks/thread_network.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "verify/failure.hpp"

namespace moeferry::verify {
namespace {

struct Batch {
  std::size_t unfinished = 0;
  std::string fault;
  std::condition_variable changed;
};

// One side of a transfer. It lapses when its PendingTransfers is dropped.
struct Side {
  Transfer transfer;
  std::weak_ptr<Batch> batch;
};

struct Link {
  std::deque<Side> sends;
  std::deque<Side> receives;
};

class Switch : public std::enable_shared_from_this<Switch> {
 public:
  explicit Switch(int ranks) : ranks_(ranks) {}

  PendingTransfers start(int rank, std::uint64_t channel, std::span<const Transfer> sends,
                         std::span<const Transfer> receives) {
    const auto batch = std::make_shared<Batch>();
    batch->unfinished = sends.size() + receives.size();
    const std::lock_guard lock(mutex_);
    for (const Transfer& send : sends) post(&Link::sends, {send, batch}, channel, rank, send.peer);
    for (const Transfer& receive : receives)
      post(&Link::receives, {receive, batch}, channel, receive.peer, rank);
    return [self = shared_from_this(), batch](std::chrono::duration<double> limit) {
      std::unique_lock waiting(self->mutex_);
      batch->changed.wait_for(waiting, limit,
                              [&] { return batch->unfinished == 0 || !batch->fault.empty(); });
      require(batch->fault.empty(), batch->fault);
      return batch->unfinished == 0;
    };
  }

 private:
  void post(std::deque<Side> Link::* queue, const Side& side, std::uint64_t channel, int from, int to) {
    const Transfer& transfer = side.transfer;
    require(from != to && transfer.peer >= 0 && transfer.peer < ranks_ && transfer.bytes > 0 && transfer.data,
            "the network was asked to move ", transfer.bytes, " bytes from rank ", from, " to rank ", to);
    Link& link = links_[{channel, from, to}];
    (link.*queue).push_back(side);
    if (link.sends.empty() || link.receives.empty()) return;
    deliver(link.sends.front(), link.receives.front());
    link.sends.pop_front();
    link.receives.pop_front();
  }

  static void deliver(const Side& send, const Side& receive) {
    const auto sender = send.batch.lock();
    const auto receiver = receive.batch.lock();
    if (!sender || !receiver) return;
    const std::size_t bytes = send.transfer.bytes;
    if (bytes == receive.transfer.bytes) {
      std::memcpy(receive.transfer.data.get(), send.transfer.data.get(), bytes);
    } else {
      sender->fault = receiver->fault =
          text("rank ", receive.transfer.peer, " sends ", bytes, " bytes, but rank ", send.transfer.peer,
               " expects ", receive.transfer.bytes);
    }
    for (Batch* const batch : {sender.get(), receiver.get()}) {
      if (--batch->unfinished == 0 || !batch->fault.empty()) batch->changed.notify_all();
    }
  }

  int ranks_;
  std::mutex mutex_;
  std::map<std::tuple<std::uint64_t, int, int>, Link> links_;
};

}  // namespace

std::vector<Network> thread_networks(int ranks) {
  const auto hub = std::make_shared<Switch>(ranks);
  std::vector<Network> networks(ranks);
  for (int rank = 0; rank < ranks; ++rank) networks[rank] = std::bind_front(&Switch::start, hub, rank);
  return networks;
}

}  // namespace moeferry::verify
