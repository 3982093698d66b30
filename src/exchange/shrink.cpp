// The survivors vote on who is left, build an exchange, and vote again on whether all of them have it.

#include <algorithm>
#include <atomic>
#include <string_view>
#include <utility>

#include "exchange/construct.hpp"
#include "group/rendezvous.hpp"
#include "group/renumber.hpp"
#include "group/vote.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

using Place = std::function<std::vector<int>(const std::vector<int>& survivors)>;

/// One rank's attempts at the exchange that follows `old`.
class Succession {
 public:
  Succession(const Exchange::State& old, const Place& place)
      : old_(old), place_(place), origin_(old.lifecycle->origin()), limits_(limits_for(origin_)) {
    if (origin_.options.num_experts == 0) origin_.options.num_experts = old.options.num_experts;
    limits_.timeout = old.options.timeout;
    // The caller's callback may not say so twice.
    limits_.interrupted = [seen = interrupted_, weak = std::weak_ptr(old.lifecycle), callers = limits_] {
      const std::shared_ptr<Lifecycle> lifecycle = weak.lock();
      if (!*seen && ((lifecycle && lifecycle->abort_requested()) || callers.is_interrupted())) *seen = true;
      return seen->load();
    };
  }
  Succession(const Succession&) = delete;
  Succession& operator=(const Succession&) = delete;
  ~Succession() { discard(); }

  std::shared_ptr<Exchange::State> run() {
    const std::unique_ptr<Mesh> old_mesh = old_.lifecycle->close_for_shrink();
    Election election(*old_mesh, limits_);
    std::vector<int> survivors;
    std::optional<Error> failure;
    bool retried = false;
    while (true) {
      Endpoint endpoint(origin_.machine());
      const Verdict verdict = election.vote(endpoint.card(), failure);
      const bool all_stayed = verdict.ranks == survivors;
      if (all_stayed && !verdict.failure) return std::exchange(built_, nullptr);
      // A rank that was silent and has come back gets one more chance.
      if (all_stayed && (retried || !is_absence(*verdict.failure))) verdict.failure->raise();
      retried = all_stayed;
      survivors = verdict.ranks;
      discard();
      failure = error_of([&] { build(survivors, endpoint, election.cards_of(survivors), old_mesh->hub()); });
      if (*interrupted_) throw interruption_of(old_.rank);
    }
  }

 private:
  /// Its errors number the ranks as the old exchange did, since the caller knows no other way yet.
  void build(const std::vector<int>& survivors, Endpoint& endpoint, const std::vector<Card>& cards,
             const std::shared_ptr<ThreadHub>& hub) {
    const int rank = static_cast<int>(std::ranges::find(survivors, old_.rank) - survivors.begin());
    std::vector<int> original_ranks;
    original_ranks.reserve(survivors.size());
    for (const int survivor : survivors) original_ranks.push_back(old_.original_ranks[survivor]);
    bool placing = false;
    const std::optional<Error> error = error_of([&] {
      std::unique_ptr<Mesh> mesh = connect_mesh(rank, endpoint, cards, limits_, hub);
      placing = true;
      mesh->together([&] { origin_.options.placement = place_ ? place_(survivors) : std::vector<int>(); });
      placing = false;
      built_ = construct(std::move(mesh), origin_, std::move(original_ranks));
    });
    if (!error) return;
    // After the colon come the caller's own words.
    const std::string_view message = error->what();
    renumber(*error, survivors, placing ? message.find(':') : message.size()).raise();
  }

  void discard() noexcept {
    if (built_) Lifecycle::abort({std::exchange(built_, nullptr)->lifecycle});
  }

  const Exchange::State& old_;
  const Place& place_;
  Origin origin_;
  WaitLimits limits_;
  const std::shared_ptr<std::atomic<bool>> interrupted_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<Exchange::State> built_;
};

}  // namespace

Exchange Exchange::shrink(const Place& place) {
  if (!state_) throw InvalidArgument("the exchange was moved from");
  return Exchange(Succession(*state_, place).run());
}

}  // namespace moeferry
