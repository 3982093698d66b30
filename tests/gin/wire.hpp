#pragma once

// Puts between processes, over Unix sockets. A put is complete once its receiver has written the data, then
// the signal, and has said so. Failures throw std::runtime_error.

#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "regions.hpp"
#include "system/unique_fd.hpp"

namespace loopback {

struct Address {
  sockaddr_un name;
  socklen_t length;
};

/// What the network does to every put that has data.
enum class Damage : std::uint64_t { kNone, kLastBitFlipped, kLost };

struct Put {
  Place from;
  Place to;
  std::uint64_t bytes;
  Place signal;
  std::uint64_t amount;
  Damage damage;
};

struct Request {
  enum State { kPending, kDone, kFailed };

  explicit Request(const Put& wanted) : put(wanted) {}

  Put put;
  std::atomic<State> state = kPending;
};

class Listener {
 public:
  Listener();
  const Address& address() const { return address_; }
  moeferry::UniqueFd accept() const;

 private:
  moeferry::UniqueFd socket_;
  Address address_{};
};

/// Sends puts to one rank, on a thread of its own.
class Sender {
 public:
  Sender(const Address& address, Regions& regions);
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  ~Sender();

  void post(Request& request);

 private:
  Request* next(const std::stop_token& stop);
  void send(const Put& put);

  moeferry::UniqueFd socket_;
  Regions& regions_;
  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Request*> queue_;
  std::jthread thread_;
};

/// Applies the puts of one rank, on a thread of its own.
class Receiver {
 public:
  Receiver(moeferry::UniqueFd socket, Regions& regions);
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver();

 private:
  void receive();

  moeferry::UniqueFd socket_;
  Regions& regions_;
  std::jthread thread_;
};

}  // namespace loopback
