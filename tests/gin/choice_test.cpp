// How GPU nodes choose their transport, on CPU threads with stand-ins for GIN and NCCL.

#include "net/choice.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "exchange/sizing.hpp"
#include "group/rendezvous.hpp"
#include "memory/host_arena.hpp"
#include "net/paired_transport.hpp"
#include "protocol/common/monitor.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// What goes wrong on the culprit.
enum class Flaw {
  kNone,
  kNoRoom,
  kAbsent,
  kHalfMade,
  kCorrupts,
  kSendsNoData,
  kLosesAPut,
  kReports,
  kInterrupted
};

constexpr int kCulprit = 1;
constexpr int kLastBatch = 4;

/// The chunks that are on their way between the stand-ins.
struct Fabric {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<std::string>> queues;
  std::set<std::array<int, 3>> used;  ///< From, to and parity.
};

class StandInGin final : public NetTransport {
 public:
  StandInGin(Fabric& fabric, int rank, Backend& backend, Flaw flaw)
      : fabric_(fabric),
        rank_(rank),
        arena_(backend.arenas().base[rank]),
        monitor_(backend.monitor()),
        flaw_(flaw) {}
  /// The real one halts the back end too.
  ~StandInGin() override { store_release(&monitor_.halt, 1); }

  void start(const ChunkBatch& batch, Stream /*stream*/) override {
    const std::lock_guard lock(fabric_.mutex);
    receives_.assign(batch.receives.begin(), batch.receives.end());
    for (const Chunk& chunk : batch.sends) {
      std::string bytes(reinterpret_cast<const char*>(arena_ + chunk.offset), chunk.bytes);
      // Only the very last put fails, when most ranks have all that they need.
      if (batches_ == kLastBatch && &chunk == &batch.sends.back()) {
        if (flaw_ == Flaw::kLosesAPut) continue;
        if (flaw_ == Flaw::kCorrupts) bytes.back() ^= 1;
        if (flaw_ == Flaw::kSendsNoData) bytes.clear();
      }
      fabric_.queues[{rank_, chunk.peer}].push_back(bytes);
      fabric_.used.insert({rank_, chunk.peer, batch.parity});
    }
    ++batches_;
    fabric_.changed.notify_all();
  }

  void finish(int /*parity*/, Stream /*stream*/) override {
    std::unique_lock lock(fabric_.mutex);
    if (flaw_ == Flaw::kReports) fabric_.changed.wait(lock, [&] { return halted_; });
    for (const Chunk& chunk : receives_) {
      std::deque<std::string>& queue = fabric_.queues[{chunk.peer, rank_}];
      fabric_.changed.wait(lock, [&] { return halted_ || !queue.empty(); });
      if (halted_) return;
      std::memcpy(arena_ + chunk.offset, queue.front().data(), queue.front().size());
      queue.pop_front();
    }
  }

  void halt() noexcept override {
    const std::lock_guard lock(fabric_.mutex);
    halted_ = true;
    fabric_.changed.notify_all();
  }

  std::optional<Error> failure() override {
    if (flaw_ == Flaw::kReports) return SystemError("the cable is out");
    return std::nullopt;
  }

 private:
  Fabric& fabric_;
  int rank_;
  std::byte* arena_;
  Monitor& monitor_;
  Flaw flaw_;
  std::vector<Chunk> receives_;
  int batches_ = 0;
  bool halted_ = false;
};

/// Writes down what it is asked to do.
struct Recorder final : NetTransport {
  Recorder(std::string own_name, std::string& shared_log) : name(std::move(own_name)), log(shared_log) {}

  void start(const ChunkBatch& batch, Stream /*stream*/) override {
    log += text(name, "+", batch.parity, " ");
  }
  void finish(int parity, Stream /*stream*/) override { log += text(name, "-", parity, " "); }
  void halt() noexcept override { halted = true; }
  bool idle() override { return !busy; }
  std::optional<Error> failure() override { return error; }

  std::string name;
  std::string& log;
  bool halted = false;
  bool busy = false;
  std::optional<Error> error;
};

/// One rank's construction, and what became of it.
struct Chooser {
  /// As a GPU's back end does, since the transport uses the monitor until its end.
  ~Chooser() {
    if (joined.backend) joined.backend->net.reset();
  }

  void run(const Group& group, const Topology& topology, Fabric& fabric, Flaw flaw, bool demanded) {
    const std::unique_ptr<Mesh> mesh = connect_mesh(group, {Seconds{60}, {}});
    const int rank = mesh->rank();
    const Options options =
        resolve({.num_experts = 12, .hidden = 64, .top_k = 2, .max_tokens = 8}, mesh->size());
    const ArenaLayout layout = layout_for(options, topology);
    const Links links(topology, rank);
    const Flaw mine = rank == kCulprit ? flaw : Flaw::kNone;
    const auto new_backend = [&](Transport network) {
      mesh->together([&] {
        if (mine == Flaw::kNoRoom && network == Transport::kGin) throw SystemError("out of memory");
      });
      Arenas mapped = map_host_arenas(*mesh, topology, layout.bytes);
      arenas.emplace_back(std::shared_ptr<std::byte>(mapped.mappings, mapped.base[rank]), layout.bytes);
      return make_cpu_backend({.rank = rank,
                               .arenas = std::move(mapped),
                               .layout = layout,
                               .topology = topology,
                               .locations = links.locations,
                               .timeout = Seconds{60},
                               .replay_timeout = Seconds{60}});
    };
    Candidates make{.backend = new_backend,
                    .await_teardown = [&] { log += gin.expired() ? "gone " : "alive "; }};
    make.gin = [&](Backend& backend) {
      mesh->together([&] {
        if (mine == Flaw::kAbsent) throw SystemError("no back end");
      });
      std::shared_ptr<NetTransport> made;
      mesh->together([&] {
        if (mine == Flaw::kHalfMade) throw SystemError("no stream");
        gin = made = std::make_shared<StandInGin>(fabric, rank, backend, mine);
      });
      if (mine == Flaw::kInterrupted) mesh->announce(interruption_of(rank)).raise();
      return made;
    };
    if (!demanded) make.nccl = [&](Backend& /*backend*/) { return std::make_shared<Recorder>("nccl", log); };
    const auto copy = [](void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
      std::memcpy(to, from, bytes);
    };
    // Only a trial that is meant to hang gets a deadline that a busy machine could miss.
    const Seconds patience{flaw == Flaw::kLosesAPut ? 0.25 : 60};
    const ChunkLayout chunks = chunks_for(options, topology, layout);
    joined = choose_transport({*mesh, links, chunks, copy, patience}, make);
    mesh->together([] {});
  }

  /// The exchange could start: nothing is halted, and its arena holds only zeros.
  void expect_clean() const {
    ASSERT_TRUE(joined.backend && joined.backend->net) << (error ? error->what() : "");
    EXPECT_EQ(joined.backend->monitor().halt, 0U);
    EXPECT_EQ(joined.backend->monitor().breakdown, Word{kIntact});
    const auto& [arena, bytes] = arenas.back();
    EXPECT_EQ(std::ranges::count(joined.backend->arenas().base, arena.get()), 1);
    EXPECT_EQ(std::memcmp(arena.get(), std::string(bytes, '\0').data(), bytes), 0);
  }

  std::string log;
  std::vector<std::pair<std::shared_ptr<std::byte>, std::int64_t>> arenas;
  std::weak_ptr<NetTransport> gin;
  Joined joined;
  std::optional<Error> error;
};

class GinChoice : public testing::Test {
 protected:
  void choose(Flaw flaw, bool demanded = false) {
    ranks = std::vector<Chooser>(topology.ranks());
    fabric.queues.clear();
    const std::vector<Group> groups = Group::threads(topology.ranks());
    testing::internal::CaptureStderr();
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      threads.emplace_back([&, rank] {
        ranks[rank].error =
            error_of([&] { ranks[rank].run(groups[rank], topology, fabric, flaw, demanded); });
      });
    }
    threads.clear();
    printed = testing::internal::GetCapturedStderr();
  }

  void expect_fall_back(const std::string& reason, std::size_t arenas = 2) const {
    for (const Chooser& rank : ranks) {
      rank.expect_clean();
      EXPECT_EQ(rank.joined.network, Transport::kNccl);
      EXPECT_EQ(rank.joined.host_wait_network, Transport::kNccl);
      EXPECT_NE(rank.joined.why_not_gin.find(reason), std::string::npos) << rank.joined.why_not_gin;
      EXPECT_EQ(rank.joined.why_not_gin, ranks[0].joined.why_not_gin);
      EXPECT_EQ(rank.arenas.size(), arenas);
      EXPECT_EQ(rank.log, "gone ");
    }
    EXPECT_EQ(std::ranges::count(printed, '\n'), 1) << printed;
  }

  /// Unequal nodes, so that some links carry tokens in one direction only.
  const Topology topology{{0, 1, 0, 0}};
  Fabric fabric;
  std::vector<Chooser> ranks;
  std::string printed;
};

TEST_F(GinChoice, TakesGinAfterATrialOfEveryLinkAndLeavesNoTrace) {
  choose(Flaw::kNone);
  for (Chooser& rank : ranks) {
    rank.expect_clean();
    EXPECT_EQ(rank.joined.network, Transport::kGin);
    EXPECT_EQ(rank.joined.host_wait_network, Transport::kNccl);
    EXPECT_EQ(rank.joined.why_not_gin, "");
    EXPECT_EQ(rank.arenas.size(), 1U);
    rank.joined.backend->net->start({.counted = true}, nullptr);
    EXPECT_EQ(rank.log, "nccl+0 ");
  }
  std::set<std::array<int, 3>> links;
  for (const int other : {0, 2, 3}) {
    for (const int parity : {0, 1}) links.insert({{1, other, parity}, {other, 1, parity}});
  }
  EXPECT_EQ(fabric.used, links);
  EXPECT_EQ(printed, "");
}

TEST_F(GinChoice, FallsBackIfOneRankLacksGin) {
  choose(Flaw::kAbsent);
  expect_fall_back("rank 1: no back end");
}

TEST_F(GinChoice, FallsBackIfOneRankHasNoRoomForTheLargerArena) {
  choose(Flaw::kNoRoom);
  expect_fall_back("rank 1: out of memory", 1);
}

TEST_F(GinChoice, FallsBackIfOnlySomeRanksCanMakeGin) {
  choose(Flaw::kHalfMade);
  expect_fall_back("rank 1: no stream");
}

TEST_F(GinChoice, FallsBackIfOneBitIsWrong) {
  choose(Flaw::kCorrupts);
  expect_fall_back("rank 3: the trial of GIN failed: byte 131071 of the 131072 that rank 1 sent is wrong");
}

TEST_F(GinChoice, FallsBackIfASignalComesWithoutItsData) {
  choose(Flaw::kSendsNoData);
  expect_fall_back("that rank 1 sent is wrong");
}

TEST_F(GinChoice, FallsBackOnAnErrorOfTheNetworkWithoutWaitingForTheDeadline) {
  choose(Flaw::kReports);
  expect_fall_back("rank 1: the trial of GIN failed: the cable is out");
}

TEST_F(GinChoice, FallsBackAtTheDeadlineWhereNoLatePutCanReach) {
  choose(Flaw::kLosesAPut);
  for (const Chooser& rank : ranks) std::memset(rank.arenas[0].first.get(), 0xff, rank.arenas[0].second);
  expect_fall_back("the trial of GIN did not end within 0.25 s");
}

TEST_F(GinChoice, AnInterruptionIsNoReasonToFallBack) {
  choose(Flaw::kInterrupted);
  for (const Chooser& rank : ranks) {
    ASSERT_TRUE(rank.error);
    EXPECT_STREQ(rank.error->what(), "rank 1 was interrupted");
    EXPECT_TRUE(rank.gin.expired());
  }
  EXPECT_EQ(printed, "");
}

TEST_F(GinChoice, ADemandTakesTheSameTrialAndFailsWithItsReason) {
  choose(Flaw::kNone, true);
  for (const Chooser& rank : ranks) {
    rank.expect_clean();
    EXPECT_EQ(rank.joined.backend->net, rank.gin.lock());
  }
  choose(Flaw::kCorrupts, true);
  for (const Chooser& rank : ranks) {
    ASSERT_TRUE(rank.error);
    EXPECT_NE(std::string(rank.error->what()).find("that rank 1 sent is wrong"), std::string::npos);
  }
}

TEST(PairedTransport, FinishesEachBatchWhereItStartedAndWatchesBoth) {
  std::string log;
  const auto gin = std::make_shared<Recorder>("gin", log);
  const auto nccl = std::make_shared<Recorder>("nccl", log);
  const std::shared_ptr<NetTransport> pair = pair_transports(gin, nccl);
  pair->start({.parity = 1, .counted = true}, nullptr);
  pair->start({.parity = 0}, nullptr);
  pair->finish(1, nullptr);
  pair->start({.parity = 1}, nullptr);
  pair->finish(0, nullptr);
  pair->finish(1, nullptr);
  EXPECT_EQ(log, "nccl+1 gin+0 nccl-1 gin+1 gin-0 gin-1 ");

  for (const std::shared_ptr<Recorder>& one : {gin, nccl}) {
    EXPECT_TRUE(pair->idle() && !pair->failure());
    one->busy = true;
    one->error = SystemError(one->name);
    EXPECT_FALSE(pair->idle());
    EXPECT_EQ(pair->failure().value_or(SystemError("none")).what(), one->name);
    one->busy = false;
    one->error.reset();
  }
  pair->halt();
  EXPECT_TRUE(gin->halted && nccl->halted);
}

}  // namespace
}  // namespace moeferry
