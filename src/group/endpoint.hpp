#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "group/link.hpp"
#include "group/unique_fd.hpp"

namespace moeferry {

using Token = std::array<std::uint64_t, 2>;

/// What a rank tells the others at the rendezvous. Its size never changes between releases.
struct Card {
  /// Text fields end with a zero byte, unless they are full.
  char release[32];
  /// Equal for ranks that can reach each other's local sockets.
  char node[128];
  /// Names the rank's abstract socket. Any process of the node can see it.
  Token address;
  /// Shown by whoever talks to this rank.
  Token secret;
  std::uint64_t nonce;
  /// A rank that could not prepare still comes to the rendezvous, to tell the others why.
  std::int32_t problem_status;
  char problem[308];
};
static_assert(sizeof(Card) == 512);

/// A socket without a file, on which only processes of this user are accepted.
class Endpoint {
 public:
  /// Failures go into the card.
  Endpoint();

  const Card& card() const noexcept { return card_; }
  /// The next waiting connection, if any.
  std::optional<Link> accept();
  int fd() const noexcept { return socket_.get(); }

 private:
  void open();

  Card card_ = {};
  UniqueFd socket_;
};

/// An ended link if nobody of this user listens there; none if the listener is too busy for now.
std::optional<Link> dial(const Card& card);

}  // namespace moeferry
