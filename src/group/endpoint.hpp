#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "system/addresses.hpp"
#include "system/link.hpp"
#include "system/unique_fd.hpp"

namespace moeferry {

using Token = std::array<std::uint64_t, 2>;

/// What a rank tells the others at the rendezvous. Its size never changes between releases.
struct Card {
  /// Text fields end with a zero byte, unless they are full.
  char release[32];
  /// Options::node or MOEFERRY_NODE_ID; empty if neither is set.
  char node[128];
  /// Equal for ranks that can reach each other's local sockets.
  std::uint64_t machine;
  /// The public name of the rank's endpoint.
  Token name;
  /// A peer sends this back in its Hello, to prove that it took part in the rendezvous.
  Token secret;
  std::uint64_t nonce;
  /// Where other nodes can dial this rank, best first. If these or the port are missing, `problem` says why.
  IpAddress addresses[8];
  std::uint16_t port;
  /// A rank that could not prepare still comes to the rendezvous, to tell the others why.
  std::int16_t problem_status;
  char problem[172];
};
static_assert(sizeof(Card) == 512);

/// Whether two ranks can talk over Unix sockets, and so hand each other descriptors. All others use TCP.
bool same_machine(const Card& a, const Card& b);

/// Where a rank is dialed during construction: a socket without a file, on which only processes of this user
/// are accepted, and a TCP port, which answers with the endpoint's name.
class Endpoint {
 public:
  /// `node` is Options::node. Failures go into the card.
  explicit Endpoint(const std::string& node = {});

  const Card& card() const noexcept { return card_; }
  void close_port() { tcp_ = {}; }
  /// The next waiting connection, if any.
  std::optional<Link> accept();
  void watch(std::vector<pollfd>& fds) const;

 private:
  void open_locally(const std::string& node);
  void open_port();

  Card card_ = {};
  UniqueFd local_;
  UniqueFd tcp_;
};

/// Connects to the Unix socket of `card`. Returns an ended link if no process of this user listens there, and
/// nothing if the listener is too busy for now.
std::optional<Link> dial_locally(const Card& card);

}  // namespace moeferry
