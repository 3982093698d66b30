#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "job/connection.hpp"
#include "moeferry/error.hpp"
#include "verify/text.hpp"

namespace moeferry::job {
namespace {

using verify::text;
using Clock = std::chrono::steady_clock;
using Deadline = std::chrono::time_point<Clock, Seconds>;
using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

constexpr const char* kAdvice = " MOEFERRY_RENDEZVOUS=HOST:PORT names another address for rank 0.";
/// For one attempt to connect, and for the first words of a caller, who may be a stranger.
constexpr Seconds kAttempt{5};

struct Hello {
  char job[124];
  int rank;
};

Hello hello_of(const Launcher& launcher) {
  Hello hello{.rank = launcher.rank};
  text("moeferry ", launcher.size, ' ', launcher.job_id).copy(hello.job, sizeof hello.job);
  return hello;
}

// It never blocks past a deadline.
class Socket {
 public:
  explicit Socket(int fd = -1) : fd_(fd) {
    if (fd >= 0) enable(IPPROTO_TCP, TCP_NODELAY);
  }
  explicit Socket(const addrinfo& address)
      : Socket(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {}
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }
  void enable(int level, int option) const {
    const int on = 1;
    setsockopt(fd_, level, option, &on, sizeof on);
  }
  bool ready(short event, Deadline deadline) const {
    pollfd waiting{fd_, event, 0};
    while (poll(&waiting, 1, 20) <= 0) {
      if (Clock::now() > deadline) return false;
    }
    return true;
  }
  bool send(const void* data, std::size_t size, Deadline deadline) const {
    return transfer(POLLOUT, size, deadline, [&](std::size_t done) {
      return ::send(fd_, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    });
  }
  bool receive(void* data, std::size_t size, Deadline deadline) const {
    return transfer(POLLIN, size, deadline, [&](std::size_t done) {
      return recv(fd_, static_cast<char*>(data) + done, size - done, 0);
    });
  }

 private:
  template <typename Step>
  bool transfer(short event, std::size_t size, Deadline deadline, Step step) const {
    for (std::size_t done = 0; done < size;) {
      if (fd_ < 0 || !ready(event, deadline)) return false;
      const ssize_t moved = step(done);
      if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) return false;
      done += std::max<ssize_t>(moved, 0);
    }
    return true;
  }

  int fd_;
};

/// No `host`: every address of this machine in that `family`.
Addresses resolve(const char* host, int port, int family = AF_UNSPEC) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host, text(port).c_str(), &hints, &found); status != 0) {
    throw SystemError(text("cannot look up ", host != nullptr ? host : "this machine", ": ",
                           gai_strerror(status), '.', kAdvice));
  }
  return {found, freeaddrinfo};
}

// Rank 0's side. Each of its answers is a Verdict, and then the gathered bytes if that has no complaint.
struct Verdict {
  char complaint[256];
};

class Hub {
 public:
  Hub(const Launcher& launcher, Seconds patience) : patience_(patience), ranks_(launcher.size) {
    const Socket listener = listen_at(launcher);
    const Hello expected = hello_of(launcher);
    const Deadline deadline = Clock::now() + patience;
    for (int missing = launcher.size - 1; missing > 0;) {
      if (!listener.ready(POLLIN, deadline) || Clock::now() > deadline) {
        const auto absent = std::ranges::find(ranks_.begin() + 1, ranks_.end(), -1, &Socket::fd);
        fail(text("rank ", absent - ranks_.begin(), missing > 1 ? text(" and ", missing - 1, " more") : "",
                  " did not reach rank 0 at ", launcher.host, ':', launcher.port, " within ",
                  patience.count(), " s"));
      }
      Socket caller(accept4(listener.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (caller.fd() < 0 && (errno == EMFILE || errno == ENFILE)) fail("rank 0 has too many open files");
      Hello hello{};
      if (!caller.receive(&hello, sizeof hello, Clock::now() + kAttempt)) continue;
      if (std::memcmp(hello.job, expected.job, sizeof hello.job) != 0) continue;
      if (hello.rank < 1 || hello.rank >= launcher.size || ranks_[hello.rank].fd() >= 0) continue;
      ranks_[hello.rank] = std::move(caller);
      --missing;
    }
  }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    const Deadline deadline = Clock::now() + patience_;
    std::ranges::copy(mine, all.begin());
    for (std::size_t rank = 1; rank < ranks_.size(); ++rank) {
      if (ranks_[rank].receive(all.data() + rank * mine.size(), mine.size(), deadline)) continue;
      fail(text("rank ", rank,
                Clock::now() > deadline ? text(" was silent for ", patience_.count(), " s") : " has gone"));
    }
    answer({}, all);
  }

 private:
  static Socket listen_at(const Launcher& launcher) {
    Addresses address = resolve(launcher.host.c_str(), launcher.port);
    // A machine's own name often stands for its loopback address, which the other machines cannot reach.
    if (launcher.host != "127.0.0.1") address = resolve(nullptr, launcher.port, address->ai_family);
    Socket listener(*address);
    listener.enable(SOL_SOCKET, SO_REUSEADDR);
    if (bind(listener.fd(), address->ai_addr, address->ai_addrlen) != 0 ||
        listen(listener.fd(), launcher.size) != 0) {
      throw SystemError(
          text("rank 0 cannot listen on port ", launcher.port, ": ", std::strerror(errno), '.', kAdvice));
    }
    return listener;
  }

  // A rank that has gone shows in the next all-gather.
  void answer(const Verdict& verdict, std::span<const std::byte> all) const {
    const Deadline deadline = Clock::now() + patience_;
    for (const Socket& rank : ranks_) {
      if (rank.send(&verdict, sizeof verdict, deadline)) rank.send(all.data(), all.size(), deadline);
    }
  }

  [[noreturn]] void fail(const std::string& complaint) const {
    Verdict verdict{};
    complaint.copy(verdict.complaint, sizeof verdict.complaint - 1);
    answer(verdict, {});
    throw PeerLost(complaint);
  }

  Seconds patience_;
  std::vector<Socket> ranks_;
};

class Spoke {
 public:
  Spoke(const Launcher& launcher, Seconds patience) : patience_(patience) {
    const Addresses addresses = resolve(launcher.host.c_str(), launcher.port);
    const Hello hello = hello_of(launcher);
    for (const Deadline deadline = Clock::now() + patience; Clock::now() < deadline; usleep(20'000)) {
      for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
        hub_ = Socket(*address);
        if (connect(hub_.fd(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) continue;
        if (hub_.send(&hello, sizeof hello, std::min<Deadline>(deadline, Clock::now() + kAttempt))) return;
      }
    }
    throw PeerTimeout(text("rank 0 did not answer at ", launcher.host, ':', launcher.port, " within ",
                           patience.count(), " s.", kAdvice));
  }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) const {
    // Rank 0 may itself come late, and must then have the time to say who is missing.
    const Deadline deadline = Clock::now() + 2 * patience_;
    hub_.send(mine.data(), mine.size(), deadline);
    if (Verdict verdict{}; hub_.receive(&verdict, sizeof verdict, deadline)) {
      const std::string complaint(verdict.complaint, strnlen(verdict.complaint, sizeof verdict.complaint));
      if (!complaint.empty()) throw PeerLost(complaint);
      if (hub_.receive(all.data(), all.size(), deadline)) return;
    }
    throw PeerLost(Clock::now() > deadline ? text("rank 0 was silent for ", 2 * patience_.count(), " s")
                                           : "rank 0 has gone, or belongs to another job");
  }

 private:
  Seconds patience_;
  Socket hub_;
};

template <typename Side>
Connection connect_as(const Launcher& launcher, Seconds patience) {
  return {std::bind_front(&Side::all_gather, std::make_shared<Side>(launcher, patience))};
}

}  // namespace

Connection connect_to_rank_0(const Launcher& launcher, Seconds patience) {
  if (launcher.host.empty()) {
    throw InvalidArgument(text(launcher.name, " does not say where rank 0 is.", kAdvice));
  }
  return launcher.rank == 0 ? connect_as<Hub>(launcher, patience) : connect_as<Spoke>(launcher, patience);
}

}  // namespace moeferry::job
