#include "wire.hpp"

#include <cerrno>
#include <cstdio>
#include <system_error>

namespace loopback {
namespace {

using moeferry::UniqueFd;

/// How every link ends, and no fault of the plugin.
struct Disconnected : std::runtime_error {
  Disconnected() : std::runtime_error("the peer has gone") {}
};

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

UniqueFd open_socket() { return UniqueFd(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")); }

template <class Move>
void move_all(std::size_t bytes, const Move& move) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = move(done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw Disconnected();
    done += count;
  }
}

void write_all(const UniqueFd& socket, const void* data, std::size_t bytes) {
  move_all(bytes, [&](std::size_t done) {
    return send(socket.get(), static_cast<const std::byte*>(data) + done, bytes - done, MSG_NOSIGNAL);
  });
}

void read_all(const UniqueFd& socket, void* data, std::size_t bytes) {
  move_all(bytes, [&](std::size_t done) {
    return recv(socket.get(), static_cast<std::byte*>(data) + done, bytes - done, 0);
  });
}

template <class Work>
bool succeeds(const Work& work) {
  try {
    work();
    return true;
  } catch (const Disconnected&) {
    return false;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "loopback plugin: %s\n", error.what());
    return false;
  }
}

}  // namespace

Listener::Listener() : socket_(open_socket()) {
  static std::atomic<int> made = 0;
  address_.name.sun_family = AF_UNIX;
  // A name that starts with a zero is no file.
  const int length = std::snprintf(address_.name.sun_path + 1, sizeof(address_.name.sun_path) - 1,
                                   "moeferry-loopback-%d-%d", getpid(), made++);
  address_.length = offsetof(sockaddr_un, sun_path) + 1 + length;
  checked(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address_.name), address_.length), "bind");
  checked(listen(socket_.get(), SOMAXCONN), "listen");
  const timeval patience{.tv_sec = 30};
  checked(setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)), "setsockopt");
}

UniqueFd Listener::accept() const {
  UniqueFd accepted(checked(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"));
  const timeval for_good{};
  checked(setsockopt(accepted.get(), SOL_SOCKET, SO_RCVTIMEO, &for_good, sizeof(for_good)), "setsockopt");
  return accepted;
}

Sender::Sender(const Address& address, Regions& regions) : socket_(open_socket()), regions_(regions) {
  checked(connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address.name), address.length),
          "connect");
  thread_ = std::jthread([this](const std::stop_token& stop) {
    while (Request* request = next(stop)) {
      request->state = succeeds([&] { send(request->put); }) ? Request::kDone : Request::kFailed;
    }
  });
}

Sender::~Sender() { shutdown(socket_.get(), SHUT_RDWR); }

void Sender::post(Request& request) {
  const std::lock_guard lock(mutex_);
  queue_.push_back(&request);
  posted_.notify_one();
}

Request* Sender::next(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (!posted_.wait(lock, stop, [&] { return !queue_.empty(); })) return nullptr;
  Request* request = queue_.front();
  queue_.pop_front();
  return request;
}

void Sender::send(const Put& put) {
  if (put.damage == Damage::kLost) return;
  std::vector<std::byte> data(put.bytes);
  regions_.read(put.from, data);
  if (put.damage == Damage::kLastBitFlipped) data.back() ^= std::byte{1};
  write_all(socket_, &put, sizeof(put));
  write_all(socket_, data.data(), data.size());
  char receipt = 0;
  read_all(socket_, &receipt, 1);
}

Receiver::Receiver(UniqueFd socket, Regions& regions) : socket_(std::move(socket)), regions_(regions) {
  thread_ = std::jthread([this] {
    while (succeeds([&] { receive(); })) {
    }
    shutdown(socket_.get(), SHUT_RDWR);
  });
}

// Only for reading: a put whose signal this rank has seen must still get its receipt.
Receiver::~Receiver() { shutdown(socket_.get(), SHUT_RD); }

void Receiver::receive() {
  Put put{};
  read_all(socket_, &put, sizeof(put));
  std::vector<std::byte> data(put.bytes);
  read_all(socket_, data.data(), data.size());
  regions_.write(put.to, data);
  if (put.signal.region != 0) regions_.add_to(put.signal, put.amount);
  const char receipt = 1;
  write_all(socket_, &receipt, 1);
}

}  // namespace loopback
