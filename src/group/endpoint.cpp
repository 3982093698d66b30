#include "group/endpoint.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cinttypes>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "group/system.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry {
namespace {

struct Address {
  explicit Address(const Token& token) {
    // The leading zero byte makes the name abstract: it is no file, and goes with the socket.
    const int length = std::snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1,
                                     "moeferry-%016" PRIx64 "%016" PRIx64, token[0], token[1]);
    size = offsetof(sockaddr_un, sun_path) + 1 + length;
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name = {AF_UNIX, {}};
  socklen_t size;
};

UniqueFd open_socket() {
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) throw_errno("open a socket");
  return fd;
}

bool same_user(const UniqueFd& socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/// The running kernel and the network namespace, to which abstract sockets are confined.
std::string detect_node() {
  std::string node;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), node);
  if (node.empty()) {
    char host[65] = {};
    if (gethostname(host, sizeof(host) - 1) == 0) node = host;
  }
  struct stat network = {};
  if (stat("/proc/self/ns/net", &network) == 0) node += text("/net:", network.st_ino);
  return node;
}

std::string node_id() {
  const char* given = std::getenv("MOEFERRY_NODE_ID");
  std::string node = given != nullptr && *given != '\0' ? given : detect_node();
  if (node.size() > sizeof(Card::node)) {
    throw InvalidArgument(
        text("MOEFERRY_NODE_ID has ", node.size(), " characters, but may have at most ", sizeof(Card::node)));
  }
  return node;
}

template <std::size_t kSize>
void set_field(char (&field)[kSize], std::string_view value) {
  value.copy(field, kSize);
}

}  // namespace

Endpoint::Endpoint() {
  set_field(card_.release, text("moeferry ", version()));
  if (const std::optional<Error> error = error_of([this] { open(); })) {
    card_.problem_status = static_cast<std::int32_t>(error->status());
    set_field(card_.problem, error->what());
  }
}

void Endpoint::open() {
  fill_random(&card_.address, sizeof(card_.address));
  fill_random(&card_.secret, sizeof(card_.secret));
  fill_random(&card_.nonce, sizeof(card_.nonce));
  socket_ = open_socket();
  set_field(card_.node, node_id());
  const Address address(card_.address);
  if (bind(socket_.get(), address.get(), address.size) != 0) throw_errno("bind a local socket");
  if (listen(socket_.get(), 2 * kMaxRanks) != 0) throw_errno("listen on a local socket");
}

std::optional<Link> Endpoint::accept() {
  while (true) {
    UniqueFd socket(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket && same_user(socket)) return Link(std::move(socket));
    if (socket || errno == EINTR || errno == ECONNABORTED) continue;
    if (errno == EAGAIN) return std::nullopt;
    throw_errno("accept a peer's connection");
  }
}

std::optional<Link> dial(const Card& card) {
  UniqueFd socket = open_socket();
  const Address address(card.address);
  if (connect(socket.get(), address.get(), address.size) == 0) {
    return same_user(socket) ? Link(std::move(socket)) : Link();
  }
  if (errno == EAGAIN || errno == EINTR) return std::nullopt;
  if (errno == ECONNREFUSED || errno == ECONNRESET || errno == ENOENT) return Link();
  throw_errno("connect to a peer");
}

}  // namespace moeferry
