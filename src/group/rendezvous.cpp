#include "group/rendezvous.hpp"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "core/disagreement.hpp"
#include "core/text.hpp"
#include "group/dialer.hpp"
#include "group/group_state.hpp"
#include "group/thread_hub.hpp"
#include "system/lobby.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// After a failure a rank still accepts latecomers for this long, so that they learn the cause from it.
constexpr Seconds kLinger{1.0};
/// How long a higher rank has to dial before this rank dials it, inside a node and across nodes.
constexpr Seconds kLocalTurn{0.05};
constexpr Seconds kRemoteTurn{0.5};

template <std::size_t kSize>
std::string field_text(const char (&field)[kSize]) {
  return {field, strnlen(field, kSize)};
}

void check_cards(int rank, const Card& mine, const std::vector<Card>& cards) {
  if (bytes_of(cards[rank]) != bytes_of(mine)) {
    throw InvalidArgument(
        text("the group's all_gather did not put the bytes of rank ", rank, " in place ", rank), {rank});
  }
  std::vector<std::string> releases;
  releases.reserve(cards.size());
  for (const Card& card : cards) releases.push_back(field_text(card.release));
  if (std::ranges::count(releases, releases[0]) != std::ssize(cards)) throw disagreement("release", releases);

  for (int peer = 0; peer < std::ssize(cards); ++peer) {
    const Card& card = cards[peer];
    if (card.problem_status == 0) continue;
    const bool invalid = card.problem_status == static_cast<int>(Status::kInvalidArgument);
    Error(invalid ? Status::kInvalidArgument : Status::kSystem,
          text("rank ", peer, ": ", field_text(card.problem)), {peer})
        .raise();
  }
}

std::vector<int> machines_of(const std::vector<Card>& cards) {
  std::vector<int> machines;
  for (const Card& card : cards) {
    const auto first =
        std::ranges::find_if(cards, [&](const Card& other) { return same_machine(card, other); });
    machines.push_back(static_cast<int>(first - cards.begin()));
  }
  return machines;
}

void check_ports(const std::vector<Card>& cards) {
  const bool one_machine = std::ranges::count(cards, cards[0].machine, &Card::machine) == std::ssize(cards);
  std::vector<int> hidden;
  for (int peer = 0; peer < std::ssize(cards); ++peer) {
    if (cards[peer].port == 0 || (!one_machine && cards[peer].addresses[0] == IpAddress{}))
      hidden.push_back(peer);
  }
  if (hidden.empty()) return;
  const Card& first = cards[hidden[0]];
  Error(first.port == 0 ? Status::kSystem : Status::kInvalidArgument,
        text("other nodes cannot reach rank ", hidden[0], ": ", field_text(first.problem)), hidden)
      .raise();
}

/// Makes one rank's links. Of each pair the higher rank dials, and each side sends back the other's secret.
class Connector {
 public:
  Connector(Mesh& mesh, Endpoint& endpoint, const std::vector<Card>& cards)
      : mesh_(mesh), endpoint_(endpoint), cards_(cards), dialers_(cards.size()), dialed_(cards.size()) {}

  void run() {
    const WaitLimits& limits = mesh_.limits();
    Deadline deadline(limits.timeout);
    while (true) {
      // A rank that was itself suspended past the deadline would blame peers whose messages are waiting. So
      // read the clock first, and the sockets after it.
      const bool expired = deadline.passed();
      advance();
      mesh_.pump();
      const std::vector<int> unlinked = peers_where([&](int peer) { return !mesh_.linked(peer); });
      if (unlinked.empty()) return;
      const std::vector<int> lost = peers_where([&](int peer) { return mesh_.gone(peer); });
      if (!lost.empty()) mesh_.announce(with_history(lost_in_construction(lost)));
      if (!mesh_.fault() && limits.is_interrupted()) mesh_.announce(interruption_of(mesh_.rank()));
      if (mesh_.fault()) deadline.shorten_to(kLinger);
      if (expired) mesh_.announce(with_history(late_for_construction(unlinked, limits.timeout))).raise();
      wait_readable(watched(), std::min(deadline.left(), WaitLimits::kSlice));
    }
  }

 private:
  template <class Condition>
  std::vector<int> peers_where(const Condition& condition) const {
    std::vector<int> peers;
    for (int peer = 0; peer < mesh_.size(); ++peer) {
      if (peer != mesh_.rank() && condition(peer)) peers.push_back(peer);
    }
    return peers;
  }

  /// Dials the lower ranks and admits the higher. A late higher rank is dialed too, only to notice its death.
  void advance() {
    for (const int peer : peers_where([&](int rank) { return !mesh_.linked(rank); })) {
      const bool lower = peer < mesh_.rank();
      std::optional<Link>& link = dialed_[peer];
      const Card& mine = cards_[mesh_.rank()];
      if (!link && (lower || (same_machine(mine, cards_[peer]) ? local_turn_ : remote_turn_).passed())) {
        if (!dialers_[peer]) dialers_[peer].emplace(mine, cards_[peer]);
        link = dialers_[peer]->advance();
        if (link && lower) send_hello(*link, peer);
      }
      if (!link) continue;
      if (const std::optional<Message> reply = link->receive()) {
        if (lower && sender_of(*reply) == peer) {
          mesh_.add_link(peer, std::exchange(*link, Link()));
        } else if (Lobby::asks_to_dial_again(*reply)) {
          link.reset();
          dialers_[peer].reset();
        } else {
          link->end();
        }
      }
    }
    // A peer may have dialed, sent a fault and exited. So admit callers before giving up on anyone.
    admit_callers();
    for (int peer = 0; peer < mesh_.size(); ++peer) {
      if (dialed_[peer] && dialed_[peer]->ended() && !mesh_.linked(peer)) give_up_on(peer);
      if (mesh_.linked(peer)) dialed_[peer].reset();
    }
  }

  void give_up_on(int peer) {
    if (dialers_[peer]->unreachable()) {
      mesh_.announce(with_history(SystemError(text("there is no route to rank ", peer), {peer})));
    }
    mesh_.add_link(peer, Link());
  }

  /// Adds the addresses that were tried for the first of the blamed ranks that has any.
  Error with_history(const Error& error) const {
    for (const int peer : error.ranks()) {
      const std::string history = dialers_[peer] ? dialers_[peer]->history() : "";
      if (history.empty()) continue;
      return {error.status(),
              text(error.what(), "; rank ", mesh_.rank(), " dialed rank ", peer, " at ", history,
                   "; MOEFERRY_SOCKET_IFNAME chooses the interfaces"),
              error.ranks()};
    }
    return error;
  }

  void admit_callers() {
    lobby_.serve([this] { return endpoint_.accept(); },
                 [this](Link link, const Message& hello) {
                   const int peer = sender_of(hello);
                   if (peer <= mesh_.rank() || mesh_.linked(peer)) return;
                   send_hello(link, peer);
                   mesh_.add_link(peer, std::move(link));
                 });
  }

  void send_hello(Link& link, int peer) const {
    link.send(Message::Kind::kHello, bytes_of(Hello{cards_[peer].secret, mesh_.id(), mesh_.rank()}));
  }

  /// The sender's rank, or -1 unless the message is a Hello from a rank of this mesh.
  int sender_of(const Message& message) const {
    const std::optional<Hello> hello = from_bytes<Hello>(message.body);
    if (message.kind != Message::Kind::kHello || !hello) return -1;
    const Token& secret = cards_[mesh_.rank()].secret;
    const std::uint64_t difference = (hello->receivers_secret[0] ^ secret[0]) |
                                     (hello->receivers_secret[1] ^ secret[1]) | (hello->mesh_id ^ mesh_.id());
    const bool genuine = difference == 0 && hello->sender >= 0 && hello->sender < mesh_.size();
    return genuine ? static_cast<int>(hello->sender) : -1;
  }

  std::vector<pollfd> watched() const {
    std::vector<pollfd> fds = mesh_.watched();
    endpoint_.watch(fds);
    for (const int peer : peers_where([&](int rank) { return !mesh_.linked(rank); })) {
      if (dialers_[peer]) dialers_[peer]->watch(fds);
      if (dialed_[peer]) dialed_[peer]->watch(fds);
    }
    lobby_.watch(fds);
    return fds;
  }

  Mesh& mesh_;
  Endpoint& endpoint_;
  const std::vector<Card>& cards_;
  const Deadline local_turn_{kLocalTurn};
  const Deadline remote_turn_{kRemoteTurn};
  std::vector<std::optional<Dialer>> dialers_;
  std::vector<std::optional<Link>> dialed_;
  Lobby lobby_{mesh_.size()};
};

std::vector<Card> gather_cards(const Group::State& group, const Card& mine, const WaitLimits& limits) {
  std::vector<Card> cards(group.size);
  if (group.hub) {
    std::ranges::transform(group.hub->all_gather(group.rank, bytes_of(mine), limits), cards.begin(),
                           [](const std::string& bytes) { return *from_bytes<Card>(bytes); });
  } else {
    group.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(cards)));
  }
  return cards;
}

}  // namespace

std::uint64_t mesh_id_of(const std::vector<Card>& cards) {
  std::uint64_t sum = 0;
  for (const Card& card : cards) sum += card.nonce;
  // Kept within 63 bits for languages that have only signed integers.
  return (sum >> 1) | 1;
}

std::unique_ptr<Mesh> connect_mesh(const Group& group, const WaitLimits& limits, const std::string& node) {
  Endpoint endpoint(node);
  const std::vector<Card> cards = gather_cards(group.state(), endpoint.card(), limits);
  return connect_mesh(group.rank(), endpoint, cards, limits, group.state().hub);
}

std::unique_ptr<Mesh> connect_mesh(int rank, Endpoint& endpoint, const std::vector<Card>& cards,
                                   const WaitLimits& limits, std::shared_ptr<ThreadHub> hub) {
  check_cards(rank, endpoint.card(), cards);
  const std::vector<int> machines = machines_of(cards);
  if (std::ranges::max(machines) == 0) {
    endpoint.close_port();
  } else {
    check_ports(cards);
  }
  auto mesh = std::make_unique<Mesh>(rank, machines, mesh_id_of(cards), limits, std::move(hub));
  try {
    Connector(*mesh, endpoint, cards).run();
  } catch (const SystemError& error) {
    mesh->announce(SystemError(text("rank ", rank, ": ", error.what()), {rank})).raise();
  }
  return mesh;
}

}  // namespace moeferry
