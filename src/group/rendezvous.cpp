#include "group/rendezvous.hpp"

#include <algorithm>
#include <cstring>
#include <list>
#include <string>
#include <utility>

#include "core/disagreement.hpp"
#include "core/text.hpp"
#include "group/group_state.hpp"
#include "group/system.hpp"
#include "group/thread_hub.hpp"

namespace moeferry {
namespace {

/// After a failure a rank still accepts latecomers for this long, so that they learn the cause from it.
constexpr Seconds kLinger{1.0};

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

  std::vector<int> elsewhere;
  for (int peer = 0; peer < std::ssize(cards); ++peer) {
    if (field_text(cards[peer].node) != field_text(cards[0].node)) elsewhere.push_back(peer);
  }
  if (elsewhere.empty()) return;
  throw InvalidArgument(
      text("the ranks of an exchange must share one node and network namespace, but rank 0 is on '",
           field_text(cards[0].node), "' and rank ", elsewhere[0], " on '",
           field_text(cards[elsewhere[0]].node), "' (MOEFERRY_NODE_ID overrides what is detected)"),
      elsewhere);
}

/// Makes one rank's links. Of each pair the higher rank dials, and each side shows the other's secret.
class Connector {
 public:
  Connector(Mesh& mesh, Endpoint& endpoint, const std::vector<Card>& cards)
      : mesh_(mesh), endpoint_(endpoint), cards_(cards), dialed_(cards.size()) {}

  void run() {
    const WaitLimits& limits = mesh_.limits();
    Deadline deadline(limits.timeout);
    const Deadline quiet_start(WaitLimits::kSlice);
    while (true) {
      // Read first: a rank that was itself frozen must look at its sockets once more before it blames anyone.
      const bool expired = deadline.passed();
      advance(quiet_start.passed());
      mesh_.pump();
      const std::vector<int> unlinked = peers_where([&](int peer) { return !mesh_.linked(peer); });
      if (unlinked.empty()) return;
      const std::vector<int> lost = peers_where([&](int peer) { return mesh_.gone(peer); });
      if (!lost.empty()) mesh_.announce(lost_in_construction(lost));
      if (!mesh_.fault() && limits.is_interrupted()) mesh_.announce(interruption_of(mesh_.rank()));
      if (mesh_.fault()) deadline.shorten_to(kLinger);
      if (expired) mesh_.announce(late_for_construction(unlinked, limits.timeout)).raise();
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

  /// A higher rank that is late is dialed too, but only to notice its death.
  void advance(bool watch_higher_ranks) {
    for (const int peer : peers_where([&](int rank) { return !mesh_.linked(rank); })) {
      const bool lower = peer < mesh_.rank();
      std::optional<Link>& link = dialed_[peer];
      if (!link && (lower || watch_higher_ranks)) {
        link = dial(cards_[peer]);
        if (link && lower) greet(*link, peer);
      }
      if (!link) continue;
      if (const std::optional<Message> reply = link->receive()) {
        if (lower && sender_of(*reply) == peer) {
          mesh_.add_link(peer, std::exchange(*link, Link()));
        } else {
          link->end();
        }
      }
    }
    // Before giving up on a rank, see whether it dialed and left word.
    admit_callers();
    for (int peer = 0; peer < mesh_.size(); ++peer) {
      if (dialed_[peer] && dialed_[peer]->ended() && !mesh_.linked(peer)) mesh_.add_link(peer, Link());
      if (mesh_.linked(peer)) dialed_[peer].reset();
    }
  }

  void admit_callers() {
    for (int accepted = 0; accepted < 2 * kMaxRanks; ++accepted) {
      std::optional<Link> link = endpoint_.accept();
      if (!link) break;
      callers_.push_back(std::move(*link));
    }
    callers_.remove_if([this](Link& link) {
      const std::optional<Message> hello = link.receive();
      if (!hello) return link.ended();
      const int peer = sender_of(*hello);
      if (peer > mesh_.rank() && !mesh_.linked(peer)) {
        greet(link, peer);
        mesh_.add_link(peer, std::move(link));
      }
      return true;
    });
  }

  void greet(Link& link, int peer) const {
    link.send(Message::Kind::kHello, bytes_of(Hello{cards_[peer].secret, mesh_.id(), mesh_.rank()}));
  }

  /// -1 unless the message is a hello from a rank of this mesh.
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
    fds.push_back({endpoint_.fd(), POLLIN, 0});
    for (const std::optional<Link>& link : dialed_) {
      if (link) link->watch(fds);
    }
    for (const Link& link : callers_) link.watch(fds);
    return fds;
  }

  Mesh& mesh_;
  Endpoint& endpoint_;
  const std::vector<Card>& cards_;
  std::vector<std::optional<Link>> dialed_;
  /// Accepted, but yet to say who they are.
  std::list<Link> callers_;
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

std::unique_ptr<Mesh> connect_mesh(const Group& group, const WaitLimits& limits) {
  Endpoint endpoint;
  const std::vector<Card> cards = gather_cards(group.state(), endpoint.card(), limits);
  return connect_mesh(group.rank(), endpoint, cards, limits, group.state().hub);
}

std::unique_ptr<Mesh> connect_mesh(int rank, Endpoint& endpoint, const std::vector<Card>& cards,
                                   const WaitLimits& limits, std::shared_ptr<ThreadHub> hub) {
  check_cards(rank, endpoint.card(), cards);
  auto mesh =
      std::make_unique<Mesh>(rank, static_cast<int>(cards.size()), mesh_id_of(cards), limits, std::move(hub));
  try {
    Connector(*mesh, endpoint, cards).run();
  } catch (const SystemError& error) {
    mesh->announce(SystemError(text("rank ", rank, ": ", error.what()), {rank})).raise();
  }
  return mesh;
}

}  // namespace moeferry
