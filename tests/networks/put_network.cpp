#include "networks/put_network.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "cpu/doorbell.hpp"
#include "net/transports.hpp"
#include "protocol/common/atomics.hpp"
#include "system/os.hpp"
#include "system/unique_fd.hpp"
#include "verify/failure.hpp"

namespace moeferry::verify {
namespace {

struct Put {
  int source;
  int signal;  ///< Or -1 for a word.
  std::int64_t from;
  std::int64_t to;
  std::int64_t bytes;
  Word first_word;
};

bool send_all(const UniqueFd& socket, const void* data, std::int64_t bytes) {
  return send(socket.get(), data, bytes, MSG_NOSIGNAL) == bytes;
}

bool receive_all(const UniqueFd& socket, void* data, std::int64_t bytes) {
  // A process that is stopped and continued gets a short count.
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket.get(), static_cast<char*>(data) + done, bytes - done, 0);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

/// Sends the puts for one peer. Those to a dead peer are lost, and harm no other link.
class PutSender {
 public:
  PutSender(UniqueFd socket, std::byte* arena, Word& departures)
      : socket_(std::move(socket)),
        arena_(arena),
        departures_(departures),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}
  ~PutSender() { shutdown(socket_.get(), SHUT_RDWR); }

  void post(const Put& put) {
    const std::lock_guard lock(mutex_);
    put.signal < 0 ? queue_.push_back(put) : queue_.push_front(put);
    ++unfinished_;
    changed_.notify_all();
  }

  void flush(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return unfinished_ == 0; });
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      Put put = queue_.front();
      queue_.pop_front();
      lock.unlock();
      if (put.signal >= 0) std::memcpy(&put.first_word, arena_ + put.from, sizeof(Word));
      const std::vector<std::byte> rest(arena_ + put.from + 8, arena_ + put.from + put.bytes);
      add_acquire_release(&departures_, 1);
      char receipt = 0;
      if (send_all(socket_, &put, sizeof(put)) && send_all(socket_, rest.data(), std::ssize(rest)))
        receive_all(socket_, &receipt, 1);
      lock.lock();
      --unfinished_;
      changed_.notify_all();
    }
  }

  UniqueFd socket_;
  std::byte* arena_;
  Word& departures_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Put> queue_;
  int unfinished_ = 0;
  std::jthread thread_;
};

class PutTransport final : public NetTransport, public PutPort {
 public:
  explicit PutTransport(const TransportSetup& setup)
      : rank_(setup.mesh.rank()),
        rounds_(make_host_transport(setup)),
        arena_(setup.backend.arenas().mappings, setup.backend.arenas().base[rank_]),
        signals_(setup.mesh.size() * TripLayout::kSets) {
    const UniqueFd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_un own = address_of(setup.mesh, rank_);
    setup.mesh.together([&] {
      require(bind(listener.get(), reinterpret_cast<const sockaddr*>(&own), sizeof(own)) == 0 &&
                  listen(listener.get(), SOMAXCONN) == 0,
              "cannot listen");
    });
    setup.mesh.together([&] {
      for (int peer = 0; peer < setup.mesh.size(); ++peer) {
        UniqueFd link(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
        const sockaddr_un address = address_of(setup.mesh, peer);
        require(connect(link.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
                "cannot connect");
        senders_.push_back(std::make_unique<PutSender>(std::move(link), arena_.get(), departures_));
      }
    });
    for (int peer = 0; peer < setup.mesh.size(); ++peer) {
      const UniqueFd& link = inbound_.emplace_back(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
      receivers_.emplace_back([this, &link] { receive(link); });
    }
  }

  ~PutTransport() override {
    for (const UniqueFd& link : inbound_) shutdown(link.get(), SHUT_RD);
  }

  void put(int peer, int signal, std::int64_t from, std::int64_t to, std::int64_t bytes) const override {
    senders_[peer]->post({rank_, signal, from, to, bytes});
  }
  void put_word(int peer, std::int64_t to, Word word) const override {
    senders_[peer]->post({rank_, -1, 0, to, sizeof(word), word});
  }
  Word arrivals(int peer, int signal) const override {
    return load_acquire(&signals_[peer * TripLayout::kSets + signal]) & 0xFFFF;
  }

  Puts puts() const noexcept override { return {static_cast<const PutPort*>(this)}; }
  void flush_puts() override {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (const auto& sender : senders_) sender->flush(deadline);
  }

  void start(const ChunkBatch& batch, Stream stream) override { rounds_->start(batch, stream); }
  void finish(int parity, Stream stream) override { rounds_->finish(parity, stream); }
  bool steered_by_device() const noexcept override { return true; }
  void halt() noexcept override { rounds_->halt(); }
  std::optional<Error> failure() override { return rounds_->failure(); }

 private:
  /// A name that starts with a zero is no file.
  static sockaddr_un address_of(const Mesh& mesh, int rank) {
    sockaddr_un address{.sun_family = AF_UNIX};
    text("moeferry-puts-", mesh.id(), '-', rank).copy(address.sun_path + 1, sizeof(address.sun_path) - 2);
    return address;
  }

  /// The stamp lands before the rest, which is the order that would mislead a receiver.
  void receive(const UniqueFd& link) {
    auto& doorbell = *reinterpret_cast<cpu::Doorbell*>(arena_.get() + ArenaLayout::doorbell());
    for (Put put{}; receive_all(link, &put, sizeof(put));) {
      load_acquire(&departures_);
      store_release(reinterpret_cast<Word*>(arena_.get() + put.to), put.first_word);
      doorbell.ring();
      if (!receive_all(link, arena_.get() + put.to + 8, put.bytes - 8)) break;
      if (put.signal >= 0) add_acquire_release(&signals_[put.source * TripLayout::kSets + put.signal], 1);
      doorbell.ring();
      send_all(link, "", 1);
    }
    shutdown(link.get(), SHUT_RDWR);
  }

  int rank_;
  std::shared_ptr<NetTransport> rounds_;
  std::shared_ptr<std::byte> arena_;
  std::vector<Word> signals_;
  /// A reply follows the put that it answers, but ThreadSanitizer cannot see that through another process.
  Word departures_ = 0;
  std::vector<std::unique_ptr<PutSender>> senders_;
  std::list<UniqueFd> inbound_;
  std::vector<std::jthread> receivers_;
};

}  // namespace

StandInForGin::StandInForGin() {
  gin_stand_in = [](const TransportSetup& setup) { return std::make_shared<PutTransport>(setup); };
}

StandInForGin::~StandInForGin() { gin_stand_in = nullptr; }

}  // namespace moeferry::verify
