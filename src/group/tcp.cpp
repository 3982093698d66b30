#include "group/tcp.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "system/os.hpp"

namespace moeferry {
namespace {

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

UniqueFd open_tcp(int family) {
  return UniqueFd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

}  // namespace

TcpListener listen_on_tcp(int backlog) {
  for (const int family : {AF_INET6, AF_INET}) {
    UniqueFd socket = open_tcp(family);
    if (!socket) continue;
    if (family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    SocketAddress address = {};
    address.any.sa_family = family;
    socklen_t size = family == AF_INET ? sizeof(address.v4) : sizeof(address.v6);
    if (bind(socket.get(), &address.any, size) == 0 && listen(socket.get(), backlog) == 0 &&
        getsockname(socket.get(), &address.any, &size) == 0) {
      return {std::move(socket), ntohs(family == AF_INET ? address.v4.sin_port : address.v6.sin6_port)};
    }
  }
  throw_errno("listen on a TCP port");
}

void tune_tcp(const UniqueFd& socket) {
  constexpr int kProbeSeconds = 60;
  constexpr int kMostProbes = 127;
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, kProbeSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kMostProbes);
}

TcpAttempt::TcpAttempt(const IpAddress& address, std::uint16_t port)
    : socket(open_tcp(address.is_v4() ? AF_INET : AF_INET6)) {
  if (!socket) {
    if (errno != EAFNOSUPPORT) throw_errno("open a socket");
    outcome_ = errno;
    return;
  }
  tune_tcp(socket);
  SocketAddress to = {};
  if (address.is_v4()) {
    to.v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&to.v4.sin_addr, &address.bytes[sizeof(address) - sizeof(in_addr)], sizeof(in_addr));
  } else {
    to.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    std::memcpy(&to.v6.sin6_addr, &address, sizeof(address));
  }
  const socklen_t size = address.is_v4() ? sizeof(to.v4) : sizeof(to.v6);
  if (connect(socket.get(), &to.any, size) != 0 && errno != EINPROGRESS && errno != EINTR) outcome_ = errno;
}

std::optional<int> TcpAttempt::outcome() {
  pollfd writable{socket.get(), POLLOUT, 0};
  if (!outcome_ && poll(&writable, 1, 0) > 0) {
    int error = 0;
    socklen_t size = sizeof(error);
    outcome_ = getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
  }
  return outcome_;
}

}  // namespace moeferry
