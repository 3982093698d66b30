#include "group/endpoint.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "moeferry/exchange.hpp"
#include "system/os.hpp"
#include "system/tcp.hpp"
#include "system/wire.hpp"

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
  UniqueFd fd([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd) throw_errno("open a socket");
  return fd;
}

bool same_user(const UniqueFd& socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/// Hashes the boot id and the network namespace, to which abstract sockets are confined.
std::uint64_t detect_machine() {
  std::string machine;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), machine);
  if (machine.empty()) {
    char host[65] = {};
    if (gethostname(host, sizeof(host) - 1) == 0) machine = host;
  }
  struct stat network = {};
  if (stat("/proc/thread-self/ns/net", &network) == 0) machine += text("/net:", network.st_ino);
  // FNV-1a, since std::hash may differ between the ranks' builds.
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : machine) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string node_name(const std::string& given) {
  std::string node = given.empty() ? environment("MOEFERRY_NODE_ID") : given;
  if (node.size() > sizeof(Card::node)) {
    throw InvalidArgument(text(given.empty() ? "MOEFERRY_NODE_ID" : "node", " has ", node.size(),
                               " characters, but may have at most ", sizeof(Card::node)));
  }
  return node;
}

template <std::size_t kSize>
void set_field(char (&field)[kSize], std::string_view value) {
  value.copy(field, kSize);
}

}  // namespace

bool same_machine(const Card& a, const Card& b) {
  return a.machine == b.machine && std::memcmp(a.node, b.node, sizeof(a.node)) == 0;
}

Endpoint::Endpoint(const std::string& node) {
  set_field(card_.release, text("moeferry ", version()));
  std::optional<Error> error = error_of([&] { open_locally(node); });
  if (error) {
    card_.problem_status = static_cast<std::int16_t>(error->status());
  } else {
    // Whether the port is needed shows only after the rendezvous, so a failure here is just noted.
    error = error_of([this] { open_port(); });
  }
  if (error) set_field(card_.problem, error->what());
}

void Endpoint::open_locally(const std::string& node) {
  fill_random(&card_.name, sizeof(card_.name));
  fill_random(&card_.secret, sizeof(card_.secret));
  fill_random(&card_.nonce, sizeof(card_.nonce));
  local_ = open_socket();
  set_field(card_.node, node_name(node));
  card_.machine = detect_machine();
  const Address address(card_.name);
  if (bind(local_.get(), address.get(), address.size) != 0) throw_errno("bind a local socket");
  if (listen(local_.get(), kBacklog) != 0) throw_errno("listen on a local socket");
}

void Endpoint::open_port() {
  TcpListener listener = listen_on_tcp();
  tcp_ = std::move(listener.socket);
  card_.port = listener.port;
  std::vector<IpAddress> addresses = offered_addresses();
  addresses.resize(std::size(card_.addresses));
  std::ranges::copy(addresses, card_.addresses);
}

std::optional<Link> Endpoint::accept() {
  while (UniqueFd socket = accept_from(local_)) {
    if (same_user(socket)) return Link(std::move(socket));
  }
  std::optional<Link> link = accept_over_tcp(tcp_);
  if (link) link->send(Message::Kind::kHello, bytes_of(card_.name));
  return link;
}

void Endpoint::watch(std::vector<pollfd>& fds) const {
  fds.push_back({local_.get(), POLLIN, 0});
  if (tcp_) fds.push_back({tcp_.get(), POLLIN, 0});
}

std::optional<Link> dial_locally(const Card& card) {
  UniqueFd socket = open_socket();
  const Address address(card.name);
  if (connect(socket.get(), address.get(), address.size) == 0) {
    return same_user(socket) ? Link(std::move(socket)) : Link();
  }
  if (errno == EAGAIN || errno == EINTR) return std::nullopt;
  if (errno == ECONNREFUSED || errno == ECONNRESET || errno == ENOENT) return Link();
  throw_errno("connect to a peer");
}

}  // namespace moeferry
