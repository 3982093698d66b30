#include "group/mesh.hpp"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "group/thread_hub.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

using Kind = Message::Kind;

/// How long a peer gets to answer a ping, and so to show that it is waiting too and is not frozen.
constexpr Seconds kPingPatience{0.3};
/// Enough for TCP to send a lost goodbye once more.
constexpr Seconds kDeliveryPatience{0.3};
/// A peer cannot begin a step before this rank has begun the previous one.
constexpr std::size_t kMaxStepsAhead = 2;

}  // namespace

PeerLost death_of(const std::vector<int>& ranks) {
  return PeerLost(text(name_ranks(ranks), " died, or exited without closing"), ranks);
}

PeerLost lost_in_construction(const std::vector<int>& ranks, const char* activity) {
  return PeerLost(text(name_ranks(ranks), " died or left while the exchange was ", activity), ranks);
}

PeerTimeout late_for_construction(const std::vector<int>& ranks, Seconds timeout, const char* activity) {
  return PeerTimeout(text(name_ranks(ranks), " did not answer within ", timeout.count(),
                          " s while the exchange was ", activity),
                     ranks);
}

Aborted interruption_of(int rank) { return Aborted(text("rank ", rank, " was interrupted"), {rank}); }

Mesh::Mesh(int rank, std::vector<int> machines, std::uint64_t id, WaitLimits limits,
           std::shared_ptr<ThreadHub> hub)
    : rank_(rank),
      machines_(std::move(machines)),
      id_(id),
      peers_(machines_.size()),
      limits_(std::move(limits)),
      hub_(std::move(hub)) {}

Mesh::~Mesh() {
  // If the goodbye cannot be sent, the peers still see the connection end.
  error_of([this] {
    send_status();
    broadcast(Kind::kGoodbye);
    const Deadline deadline(kDeliveryPatience);
    for (Peer& peer : peers_) {
      while (peer.link && !peer.link->delivered() && !deadline.passed()) {
        std::vector<pollfd> fds;
        peer.link->watch(fds);
        wait_readable(std::move(fds), std::chrono::milliseconds(1));
      }
    }
  });
}

void Mesh::add_link(int rank, Link link) {
  if (fault_) link.send(Kind::kFault, encode_error(*fault_));
  peers_[rank].link = std::move(link);
}

void Mesh::begin(const char* activity, std::function<bool()> interrupted) {
  activity_ = activity;
  limits_.interrupted = std::move(interrupted);
}

std::vector<std::string> Mesh::all_gather_bytes(const std::string& mine) {
  std::vector<std::string> all;
  for (Message& message : take_step(mine)) all.push_back(std::move(message.body));
  return all;
}

std::vector<Message> Mesh::share(const std::string& body, int fd, const std::vector<int>& circle) {
  std::vector<Message> all = take_step(body, fd, circle);
  together([&] {
    if (circle.empty()) return;
    all[rank_].fd = UniqueFd([fd] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); });
    if (!all[rank_].fd) throw_errno("duplicate a descriptor");
    for (const int rank : circle) {
      if (all[rank].fd) continue;
      throw SystemError(text("the descriptor of rank ", rank, " did not arrive (is ulimit -n too low?)"));
    }
  });
  return all;
}

std::vector<std::shared_ptr<void>> Mesh::share_object(const std::shared_ptr<void>& mine,
                                                      const std::vector<int>& circle) {
  together([&] { hub_->lend(id_, rank_, mine); });
  std::vector<std::shared_ptr<void>> all;
  together([&] { all = hub_->borrow(id_, circle); });
  all.resize(size());
  return all;
}

void Mesh::together(const std::function<void()>& step) {
  const std::optional<Error> mine = error_of(step);
  const std::vector<std::string> all =
      all_gather_bytes(mine ? encode_error(Error(mine->status(), mine->what())) : "");
  std::vector<int> failed;
  std::vector<int> failed_alike;
  for (int rank = 0; rank < size(); ++rank) {
    if (all[rank].empty()) continue;
    failed.push_back(rank);
    if (all[rank] == all[failed.front()]) failed_alike.push_back(rank);
  }
  if (failed.empty()) return;
  const std::optional<Error> first = decode_error(all[failed.front()], size());
  if (!first) fail_malformed(failed.front());
  Error(first->status(), text(name_ranks(failed_alike), ": ", first->what()), failed).raise();
}

std::vector<Message> Mesh::take_step(const std::string& body, int fd, const std::vector<int>& circle) {
  if (fault_) fault_->raise();
  const std::optional<Error> error = error_of([&] {
    for (int rank = 0; rank < size(); ++rank) {
      std::optional<Link>& link = peers_[rank].link;
      if (link) link->send(Kind::kStep, body, std::ranges::count(circle, rank) != 0 ? fd : -1);
    }
  });
  if (error) {
    announce(Error(error->status(), text("rank ", rank_, ": ", error->what()), {rank_})).raise();
  }
  peers_[rank_].steps.push_back({Kind::kStep, body, {}});
  await_step();
  std::vector<Message> all;
  for (Peer& peer : peers_) {
    all.push_back(std::move(peer.steps.front()));
    peer.steps.pop_front();
  }
  return all;
}

void Mesh::await_step() {
  Deadline deadline(limits_.timeout);
  bool pinged = false;
  while (true) {
    const bool expired = deadline.passed();
    pump();
    const std::vector<int> missing = missing_from_step();
    if (missing.empty()) return;
    if (fault_) fault_->raise();
    std::vector<int> lost;
    for (int rank = 0; rank < size(); ++rank) {
      // A peer may say goodbye or vote once it has sent its share of this step. One that vanishes is always
      // lost.
      const bool left_early = presence(rank) != Presence::kHere && peers_[rank].steps.empty();
      if (left_early || presence(rank) == Presence::kLost) lost.push_back(rank);
    }
    if (!lost.empty()) announce(lost_in_construction(lost, activity_)).raise();
    if (limits_.is_interrupted()) announce(interruption_of(rank_)).raise();
    if (expired) {
      if (pinged) fail_silent(missing);
      ping();
      pinged = true;
      deadline = Deadline(kPingPatience);
    }
    wait_readable(watched(), std::min(deadline.left(), WaitLimits::kSlice));
  }
}

std::vector<int> Mesh::missing_from_step() {
  std::vector<int> missing;
  for (int rank = 0; rank < size(); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.steps.empty() || (peer.link && !peer.link->flush())) missing.push_back(rank);
  }
  return missing;
}

void Mesh::fail_silent(const std::vector<int>& missing) {
  // A rank that froze halfway through sending its share leaves healthy ranks a step behind. Those answer the
  // ping, so blame only the ranks that do not.
  std::vector<int> silent;
  for (const int rank : missing) {
    if (!peers_[rank].answered_ping) silent.push_back(rank);
  }
  announce(late_for_construction(silent.empty() ? missing : silent, limits_.timeout, activity_)).raise();
}

void Mesh::fail_malformed(int rank) {
  announce(PeerLost(text("rank ", rank, " sent a malformed control message"), {rank})).raise();
}

void Mesh::pump() {
  for (Peer& peer : peers_) {
    if (!peer.link) continue;
    peer.link->flush();
    while (std::optional<Message> message = peer.link->receive()) {
      if (!take_in(peer, std::move(*message))) peer.link->end();
    }
    if (peer.link->ended() && peer.presence != Presence::kLeft) peer.presence = Presence::kLost;
  }
}

bool Mesh::take_in(Peer& peer, Message message) {
  switch (message.kind) {
    case Kind::kStep:
      peer.steps.push_back(std::move(message));
      return peer.steps.size() <= kMaxStepsAhead;
    case Kind::kPing:
      peer.link->send(Kind::kStatus, status_of(rank_));
      peer.link->send(Kind::kPong);
      return true;
    case Kind::kPong:
      peer.answered_ping = true;
      return true;
    case Kind::kStatus:
      peer.status = std::move(message.body);
      return true;
    case Kind::kFault: {
      const std::optional<Error> error = decode_error(message.body, size());
      if (error) adopt(*error);
      return error.has_value();
    }
    case Kind::kVote:
      peer.votes.push_back(std::move(message.body));
      peer.presence = Presence::kVoting;
      return true;
    case Kind::kGoodbye:
      peer.presence = Presence::kLeft;
      return false;
    case Kind::kHello:
      break;
  }
  return false;
}

std::vector<pollfd> Mesh::watched() const {
  std::vector<pollfd> fds;
  for (const Peer& peer : peers_) {
    if (peer.link) peer.link->watch(fds);
  }
  return fds;
}

const Error& Mesh::announce(const Error& error) {
  pump();
  adopt(error);
  return *fault_;
}

void Mesh::adopt(const Error& error) {
  if (fault_) return;
  fault_ = error;
  // A goodbye that overtook the fault would get its sender blamed for leaving. So every rank passes the fault
  // on, which puts it ahead of the goodbye on each link.
  broadcast(Kind::kFault, encode_error(error));
}

std::vector<int> Mesh::ranks_that_are(Presence presence) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (peers_[rank].presence == presence) ranks.push_back(rank);
  }
  return ranks;
}

void Mesh::ping() {
  for (Peer& peer : peers_) peer.answered_ping = false;
  broadcast(Kind::kPing);
}

void Mesh::send_status() {
  if (!status_of(rank_).empty()) broadcast(Kind::kStatus, status_of(rank_));
}

void Mesh::send_vote(const std::string& vote) {
  send_status();
  broadcast(Kind::kVote, vote);
}

void Mesh::broadcast(Kind kind, const std::string& body) {
  for (Peer& peer : peers_) {
    if (peer.link) peer.link->send(kind, body);
  }
}

}  // namespace moeferry
