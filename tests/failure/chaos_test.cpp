// Each round is a job of its own in which one rank, at a random moment, is killed, stopped, aborted, closed
// or delayed. MOEFERRY_CHAOS_ROUNDS and MOEFERRY_CHAOS_SEED (the first round's) choose the rounds.

#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <thread>

#include "core/text.hpp"
#include "gloo_group.hpp"
#include "job.hpp"
#include "system/os.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

enum Fault { kKill, kStop, kAbort, kClose, kDelay, kFaults };
enum Phase { kConstruction, kDispatch, kCombine, kClosing, kPhases };

constexpr const char* kFaultNames[] = {"kill", "stop", "abort", "close", "delay"};
constexpr const char* kPhaseNames[] = {"construction", "dispatch", "combine", "close"};
constexpr Status kStatusAfter[] = {Status::kPeerLost, Status::kPeerTimeout, Status::kAborted,
                                   Status::kPeerLost};
constexpr int kTrips = 3;

struct Plan {
  /// Any 20 seeds in a row cover each fault in each phase.
  Plan(unsigned seed, bool across_nodes)
      : fault(Fault(seed % kFaults)), phase(Phase(seed / kFaults % kPhases)) {
    std::mt19937 random(seed);
    ranks = 3 + static_cast<int>(random() % 3);
    victim = static_cast<int>(random() % ranks);
    trip = static_cast<int>(random() % kTrips);
    for (Mode& mode : modes) mode = kModes[random() % std::size(kModes)];
    // Spread over orders of magnitude, since the phases last from microseconds to milliseconds.
    const unsigned longest_microseconds = 16U << random() % (phase == kConstruction ? 10 : 7);
    fuse_seconds = 1e-6 * static_cast<double>(random() % longest_microseconds);
    // At least the first and the last rank are apart.
    for (int rank = 0; rank < ranks; ++rank) {
      nodes.push_back(!across_nodes || rank == 0 ? 0
                      : rank == ranks - 1        ? 1
                                                 : static_cast<int>(random() % 3));
    }
  }

  std::string name() const { return text(kFaultNames[fault], " in ", kPhaseNames[phase]); }

  Fault fault;
  Phase phase;
  int ranks;
  int victim;
  int trip;
  Mode modes[kTrips];
  double fuse_seconds;
  std::vector<int> nodes;
};

/// One rank's part in a round.
class Player {
 public:
  Player(const Plan& plan, const Member& me)
      : plan_(plan),
        me_(me),
        traffic_(DeviceKind::kCpu, me.rank),
        group_(make_group({}, [this] { reach(kConstruction); })) {}

  void play() {
    const std::optional<Error> error = error_of([this] { work(); });
    if (saboteur_.joinable()) saboteur_.join();
    if (plan_.fault == kDelay) {
      EXPECT_FALSE(error) << error->what();
    } else if (me_.rank == plan_.victim) {
      judge_victim(error);
    } else {
      // In the last phase the survivors need nothing more from the victim, but an abort can still reach them.
      if (plan_.phase != kClosing || (plan_.fault == kAbort && error)) {
        EXPECT_TRUE(is_error(error, kStatusAfter[plan_.fault], {plan_.victim}));
      } else {
        EXPECT_FALSE(error) << error->what();
      }
      recover(error.has_value());
    }
  }

 private:
  Group make_group(const Ranks& ranks, const std::function<void()>& after_posting = {}) const {
    return plan_.nodes.back() == 0 ? me_.group(ranks, after_posting)
                                   : group_with_gloo(me_, ranks, after_posting);
  }

  Options options(double timeout_seconds) const {
    Options options = traffic_.options(timeout_seconds);
    options.node = text(plan_.nodes[me_.rank]);
    return options;
  }

  void work() {
    exchange_.emplace(group_, options(plan_.fault == kStop ? 1.5 : 15));
    if (plan_.fault == kClose) reach(kConstruction);
    for (int trip = 0; trip < kTrips; ++trip) {
      traffic_.load();
      if (trip == plan_.trip) reach(kDispatch);
      traffic_.dispatch(*exchange_, plan_.modes[trip]);
      if (trip == plan_.trip) reach(kCombine);
      traffic_.combine(*exchange_, plan_.modes[trip]);
      traffic_.verify(*exchange_);
    }
    // So the fault strikes before the last call that needs the victim, however long its fuse.
    if (saboteur_.joinable()) saboteur_.join();
    exchange_->barrier();
    exchange_->check();
    reach(kClosing);
    exchange_->close();
  }

  void reach(Phase phase) {
    if (me_.rank != plan_.victim || phase != plan_.phase) return;
    if (plan_.fault == kDelay) {
      sleep_seconds(0.02 + 20 * plan_.fuse_seconds);
    } else if (plan_.fault == kClose) {
      if (exchange_) exchange_->close();
    } else {
      saboteur_ = std::jthread([this] {
        sleep_seconds(plan_.fuse_seconds);
        if (plan_.fault == kKill) me_.die();
        plan_.fault == kStop ? Member::freeze() : group_.abort();
      });
    }
  }

  void judge_victim(const std::optional<Error>& error) const {
    if (plan_.phase == kClosing) {
      EXPECT_FALSE(error) << error->what();
    } else if (plan_.fault == kStop) {
      // It wakes when the others have gone, and hears why unless it had no link to them yet.
      if (!exchange_ && error && error->status() == Status::kPeerLost) return;
      EXPECT_TRUE(is_error(error, Status::kPeerTimeout, {me_.rank}));
    } else {
      EXPECT_TRUE(
          is_error(error, plan_.fault == kAbort ? Status::kAborted : Status::kInvalidArgument, {me_.rank}));
    }
  }

  /// Shrinks if every survivor has an open exchange, and otherwise starts anew.
  void recover(bool failed) {
    const Ranks survivors = me_.all_but(plan_.victim);
    if (me_.all(failed && exchange_, survivors)) {
      exchange_ = exchange_->shrink();
      EXPECT_EQ(exchange_->original_ranks(), survivors);
    } else {
      exchange_ = Exchange(make_group(survivors), options(15));
    }
    traffic_.round_trip(*exchange_, plan_.modes[0]);
    exchange_->close();
  }

  const Plan& plan_;
  const Member& me_;
  Traffic traffic_;
  Group group_;
  std::optional<Exchange> exchange_;
  std::jthread saboteur_;
};

unsigned setting(const char* name, unsigned fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<unsigned>(std::stoul(value)) : fallback;
}

void play_rounds(bool across_nodes, unsigned usual_rounds) {
  const unsigned first = setting("MOEFERRY_CHAOS_SEED", 0);
  const unsigned rounds = setting("MOEFERRY_CHAOS_ROUNDS", usual_rounds);
  std::map<std::string, int> passed;
  for (unsigned seed = first; seed < first + rounds; ++seed) {
    const Plan plan(seed, across_nodes);
    SCOPED_TRACE(text("seed ", seed, ": ", plan.name(), " on rank ", plan.victim, " of ", plan.ranks));
    run_job(plan.ranks, [&](const Member& me) { Player(plan, me).play(); });
    if (::testing::Test::HasFailure()) return;
    ++passed[plan.name()];
  }
  for (const auto& [name, count] : passed) std::cout << name << ": " << count << " passed\n";
}

TEST(Chaos, EveryRoundEndsWithTheRightErrorAndRecovers) { play_rounds(false, 20); }

TEST(Chaos, SoDoesEveryRoundAcrossNodes) { play_rounds(true, 10); }

}  // namespace
}  // namespace moeferry::testing
