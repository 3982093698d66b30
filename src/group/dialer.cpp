#include "group/dialer.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/text.hpp"
#include "system/wire.hpp"

namespace moeferry {
namespace {

/// How long a silent address is tried alone, before the next one is tried as well.
constexpr Seconds kHeadStart{0.5};

/// Whether dialing `address` would reach this machine instead, as with a container bridge that both have.
bool leads_back(const Card& mine, const Card& theirs, const IpAddress& address) {
  return mine.machine != theirs.machine && std::ranges::count(mine.addresses, address) != 0;
}

std::vector<IpAddress> addresses_to_try(const Card& mine, const Card& theirs) {
  if (mine.machine == theirs.machine) return {IpAddress::parse("127.0.0.1")};
  std::vector<IpAddress> addresses;
  for (const bool last_resort : {false, true}) {
    for (const IpAddress& address : theirs.addresses) {
      if (address != IpAddress{} && leads_back(mine, theirs, address) == last_resort)
        addresses.push_back(address);
    }
  }
  return addresses;
}

}  // namespace

Dialer::Dialer(const Card& mine, const Card& theirs)
    : mine_(mine), theirs_(theirs), local_(same_machine(mine, theirs)) {
  if (!local_) addresses_ = addresses_to_try(mine, theirs);
}

std::optional<Link> Dialer::advance() {
  if (local_) return dial_locally(theirs_);
  while (true) {
    bool hopeful = false;
    for (Way& way : ways_) {
      if (way.failure.empty() && leads_to_peer(way)) {
        std::optional<Link> link = std::move(way.link);
        ways_.clear();
        return link;
      }
      hopeful |= way.failure.empty();
    }
    if (ways_.size() == addresses_.size()) return hopeful ? std::nullopt : std::optional(Link());
    if (hopeful && !next_way_.passed()) return std::nullopt;
    const IpAddress& address = addresses_[ways_.size()];
    ways_.push_back({address, TcpAttempt(address, theirs_.port)});
    next_way_ = Deadline(kHeadStart);
  }
}

bool Dialer::leads_to_peer(Way& way) const {
  if (!way.link) {
    const std::optional<int> error = way.attempt.outcome();
    if (!error) return false;
    if (*error != 0) {
      way.failure = std::generic_category().message(*error);
      way.refused = *error == ECONNREFUSED || *error == ECONNRESET;
      return false;
    }
    way.link.emplace(std::move(way.attempt.socket));
  }
  if (const std::optional<Message> name = way.link->receive()) {
    if (name->kind == Message::Kind::kHello && name->body == bytes_of(theirs_.name)) return true;
    way.failure = "another process answered";
  } else if (way.link->ended()) {
    way.failure = "the connection was closed";
    way.refused = true;
  }
  return false;
}

void Dialer::watch(std::vector<pollfd>& fds) const {
  for (const Way& way : ways_) {
    if (!way.failure.empty()) continue;
    if (way.link) {
      way.link->watch(fds);
    } else {
      fds.push_back({way.attempt.socket.get(), POLLOUT, 0});
    }
  }
}

bool Dialer::unreachable() const {
  return !ways_.empty() && ways_.size() == addresses_.size() &&
         std::ranges::all_of(ways_, [this](const Way& way) {
           return !way.failure.empty() && (!way.refused || leads_back(mine_, theirs_, way.address));
         });
}

std::string Dialer::history() const {
  std::string history;
  for (const Way& way : ways_) {
    history += text(history.empty() ? "" : ", ", way.address.with_port(theirs_.port), " (",
                    way.failure.empty() ? "no answer" : way.failure, ")");
  }
  return history;
}

}  // namespace moeferry
