#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "moeferry/error.hpp"
#include "system/deadline.hpp"
#include "system/link.hpp"
#include "system/unique_fd.hpp"
#include "system/wire.hpp"

namespace moeferry {

class ThreadHub;

inline constexpr const char* kConstructing = "being constructed";

/// The control channel of one exchange: a link from this rank to every other. One thread uses it at a time.
///
/// All ranks take the collective steps in the same order. A step throws PeerLost, PeerTimeout or Aborted if
/// it cannot complete, and so do all later ones.
class Mesh {
 public:
  enum class Presence {
    kHere,
    kVoting,  ///< Makes no more calls, and wants to shrink.
    kLeft,    ///< Said goodbye.
    kLost,    ///< Vanished without a word.
  };

  /// The mesh starts without links; connect_mesh() adds them. `hub` is null unless the ranks are threads
  /// of one group.
  Mesh(int rank, std::vector<int> machines, std::uint64_t id, WaitLimits limits,
       std::shared_ptr<ThreadHub> hub);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  /// Says goodbye, and gives the network a moment to deliver that.
  ~Mesh();

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return static_cast<int>(peers_.size()); }
  /// Random, never 0, and equal on all ranks.
  std::uint64_t id() const noexcept { return id_; }
  /// For each rank, the lowest one that has its machine, network namespace and node name.
  const std::vector<int>& machines() const noexcept { return machines_; }
  const std::shared_ptr<ThreadHub>& hub() const noexcept { return hub_; }
  const WaitLimits& limits() const noexcept { return limits_; }

  void add_link(int rank, Link link);
  bool linked(int rank) const { return peers_[rank].link.has_value(); }

  // Collective steps.

  /// Lets later steps say that the exchange was doing this, and ask `interrupted` while they wait.
  void begin(const char* activity, std::function<bool()> interrupted);

  template <class T>
  std::vector<T> all_gather(const T& mine) {
    std::vector<T> all;
    for (const std::string& bytes : all_gather_bytes(bytes_of(mine))) {
      const std::optional<T> value = from_bytes<T>(bytes);
      if (!value) fail_malformed(static_cast<int>(all.size()));
      all.push_back(*value);
    }
    return all;
  }
  /// Every rank's `mine`, in rank order. Sizes may differ, up to Link::kMaxBodyBytes.
  std::vector<std::string> all_gather_bytes(const std::string& mine);
  /// Returns every rank's `body`, and the descriptors of `circle`. That is empty, or holds ranks of one
  /// machine, this one among them, each of which passes the same list.
  std::vector<Message> share(const std::string& body, int fd, const std::vector<int>& circle);
  /// As share(), but for objects. Only for ranks that have a hub().
  std::vector<std::shared_ptr<void>> share_object(const std::shared_ptr<void>& mine,
                                                  const std::vector<int>& circle);
  /// Runs a local step. If it throws on any rank, every rank throws that error, naming that rank.
  void together(const std::function<void()>& step);

  // Liveness.

  /// Takes in what the peers have sent. Never blocks.
  void pump();
  /// The descriptors that become readable when pump() has news. They stay open as long as the mesh.
  std::vector<pollfd> watched() const;
  Presence presence(int rank) const { return peers_[rank].presence; }
  bool gone(int rank) const { return presence(rank) == Presence::kLeft || presence(rank) == Presence::kLost; }
  std::vector<int> ranks_that_are(Presence presence) const;
  /// The first fault that this rank has announced or heard of.
  const std::optional<Error>& fault() const noexcept { return fault_; }
  /// Makes `error` the fault and tells the peers, unless there is one already or a peer has sent one.
  const Error& announce(const Error& error);

  /// Asks every peer for a sign of life, which its pump() gives.
  void ping();
  bool answered(int rank) const { return peers_[rank].answered_ping; }

  /// Sets this rank's status, which is sent ahead of each answer to a ping, each vote and the goodbye.
  void set_status(std::string status) { peers_[rank_].status = std::move(status); }
  void send_status();
  /// The latest status from `rank`; empty if it has sent none.
  const std::string& status_of(int rank) const { return peers_[rank].status; }

  void send_vote(const std::string& vote);
  /// The votes that `rank` has sent since the last call, oldest first.
  std::vector<std::string> take_votes(int rank) { return std::exchange(peers_[rank].votes, {}); }
  [[noreturn]] void fail_malformed(int rank);

 private:
  struct Peer {
    std::optional<Link> link;
    Presence presence = Presence::kHere;
    std::deque<Message> steps;
    std::vector<std::string> votes;
    std::string status;
    bool answered_ping = false;
  };

  std::vector<Message> take_step(const std::string& body, int fd = -1, const std::vector<int>& circle = {});
  void await_step();
  std::vector<int> missing_from_step();
  [[noreturn]] void fail_silent(const std::vector<int>& missing);
  bool take_in(Peer& peer, Message message);
  void adopt(const Error& error);
  void broadcast(Message::Kind kind, const std::string& body = {});

  int rank_;
  std::vector<int> machines_;
  std::uint64_t id_;
  std::vector<Peer> peers_;
  WaitLimits limits_;
  const char* activity_ = kConstructing;
  std::shared_ptr<ThreadHub> hub_;
  std::optional<Error> fault_;
};

PeerLost death_of(const std::vector<int>& ranks);

/// The errors of a collective step that could not complete.
PeerLost lost_in_construction(const std::vector<int>& ranks, const char* activity = kConstructing);
PeerTimeout late_for_construction(const std::vector<int>& ranks, Seconds timeout,
                                  const char* activity = kConstructing);
Aborted interruption_of(int rank);

}  // namespace moeferry
