#include "group/vote.hpp"

#include <algorithm>
#include <string>
#include <string_view>

#include "core/text.hpp"

namespace moeferry {
namespace {

/// A rank that has already missed one deadline does not get a second in full.
constexpr Seconds kGraceOfBlamed{1.0};

/// Every rank keeps a view of who is left, which only shrinks, and sends it to all whenever it changes. The
/// vote ends when everybody in the view has sent that same view. A ballot is a Card, then a byte for each
/// rank.
class Election {
 public:
  Election(Mesh& mesh, const Card& mine, const WaitLimits& limits)
      : mesh_(mesh), mine_(mine), limits_(limits), view_(mesh.size(), kIn) {}

  Survivors run() {
    const Deadline grace(kGraceOfBlamed);
    Deadline deadline(limits_.timeout);
    std::string sent;
    while (true) {
      // Read first: a rank that was itself frozen must see the ballots before it drops anyone.
      bool expired = deadline.passed();
      const bool grace_expired = grace.passed();
      mesh_.pump();
      merge_views();
      if (view_ != sent) {
        mesh_.send_vote(bytes_of(mine_) + view_);
        sent = view_;
        deadline = Deadline(limits_.timeout);
        expired = false;
      }
      const std::vector<int> pending = members_where([&](int rank) { return view_of(rank) != view_; });
      if (pending.empty()) return result();
      if (limits_.is_interrupted()) throw interruption_of(mesh_.rank());

      const std::vector<int> absent = members_where([&](int rank) { return view_of(rank).empty(); });
      if (expired) {
        drop_silent(absent.empty() ? pending : absent);
      } else if (grace_expired && !absent.empty() && std::ranges::includes(blamed(), absent)) {
        drop_silent(absent);
      } else {
        wait_readable(mesh_.watched(), std::min(deadline.left(), WaitLimits::kSlice));
      }
    }
  }

 private:
  static constexpr char kIn = 1;
  static constexpr char kOut = 0;

  template <class Condition>
  std::vector<int> members_where(const Condition& condition) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      if (view_[rank] == kIn && condition(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Empty if the rank has sent no ballot that can be read.
  std::string_view view_of(int rank) const {
    if (rank == mesh_.rank()) return view_;
    const std::string_view ballot = mesh_.vote_of(rank);
    return ballot.size() == sizeof(Card) + view_.size() ? ballot.substr(sizeof(Card)) : std::string_view();
  }

  std::vector<int> blamed() const { return mesh_.fault() ? mesh_.fault()->ranks() : std::vector<int>(); }

  void merge_views() {
    // The ballots of ranks that have gone count too: they may have gone on without this one.
    for (int voter = 0; voter < mesh_.size(); ++voter) {
      const std::string_view theirs = view_of(voter);
      for (std::size_t rank = 0; rank < theirs.size(); ++rank) {
        if (theirs[rank] != kIn) view_[rank] = kOut;
      }
      if (mesh_.gone(voter)) view_[voter] = kOut;
    }
    if (view_[mesh_.rank()] == kIn) return;
    throw PeerTimeout(text("rank ", mesh_.rank(), " came too late to shrink(), and was left out"),
                      {mesh_.rank()});
  }

  void drop_silent(const std::vector<int>& silent) {
    for (const int rank : silent) view_[rank] = kOut;
    const auto remaining = std::ranges::count(view_, kIn);
    int maybe_alive = 0;
    for (int rank = 0; rank < mesh_.size(); ++rank) maybe_alive += mesh_.gone(rank) ? 0 : 1;
    if (2 * remaining > maybe_alive) return;
    throw PeerTimeout(
        text("cannot shrink past silent ", name_ranks(silent), ": that needs a majority of the ", maybe_alive,
             " ranks that may be alive, and only ", remaining, " answered"),
        silent);
  }

  Survivors result() const {
    Survivors survivors{members_where([](int) { return true; }), {}};
    for (const int rank : survivors.ranks) {
      const std::string_view card = std::string_view(mesh_.vote_of(rank)).substr(0, sizeof(Card));
      survivors.cards.push_back(rank == mesh_.rank() ? mine_ : *from_bytes<Card>(card));
    }
    return survivors;
  }

  Mesh& mesh_;
  const Card& mine_;
  const WaitLimits& limits_;
  std::string view_;
};

}  // namespace

Survivors vote(Mesh& mesh, const Card& mine, const WaitLimits& limits) {
  return Election(mesh, mine, limits).run();
}

}  // namespace moeferry
