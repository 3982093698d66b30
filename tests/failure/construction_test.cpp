#include <fcntl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <latch>
#include <thread>

#include "group/rendezvous.hpp"
#include "job.hpp"
#include "memory/host_arena.hpp"
#include "system/os.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

Options cpu_options(double timeout_seconds = 15) {
  return Traffic(DeviceKind::kCpu, 0).options(timeout_seconds);
}

::testing::AssertionResult cannot_construct(const Group& group, const Options& options, Status status,
                                            const Ranks& ranks,
                                            const std::vector<std::string_view>& words = {}) {
  return fails([&] { const Exchange exchange(group, options); }, status, ranks, words);
}

const WaitLimits kLimits{Seconds{15}, {}};

TEST(Construction, RefusesABadGroup) {
  const Group::AllGather nothing = [](auto, auto) {};
  EXPECT_TRUE(fails([&] { Group(2, 2, nothing); }, Status::kInvalidArgument, {}, {"rank is 2"}));
  EXPECT_TRUE(fails([&] { Group(0, 1, {}); }, Status::kInvalidArgument, {}, {"all_gather"}));
  EXPECT_TRUE(fails([&] { Group::threads(0); }, Status::kInvalidArgument, {}, {"size is 0"}));
  EXPECT_TRUE(fails([&] { Group::threads(kMaxRanks + 1); }, Status::kInvalidArgument, {}, {"1025", "1024"}));
  EXPECT_TRUE(
      cannot_construct(Group(0, 1, nothing), cpu_options(), Status::kInvalidArgument, {0}, {"all_gather"}));
  EXPECT_THROW(
      Exchange(Group(0, 1, [](auto, auto) { throw std::range_error("the caller's"); }), cpu_options()),
      std::range_error);
}

TEST(Construction, NamesTheOptionThatDiffersAndLeavesTheGroupUsable) {
  run_threads(3, [](const Group& group) {
    const auto expect_mismatch = [&](const std::vector<std::string_view>& words, auto change) {
      Options options = cpu_options();
      options.placement = {0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2};
      if (group.rank() == 2) change(options);
      EXPECT_TRUE(cannot_construct(group, options, Status::kMismatch, {2}, words));
    };
    expect_mismatch({"hidden", "64", "2880"}, [](Options& options) { options.hidden = 2880; });
    expect_mismatch({"top_k", "3", "4"}, [](Options& options) { options.top_k = 4; });
    expect_mismatch({"max_tokens", "16", "99"}, [](Options& options) { options.max_tokens = 99; });
    expect_mismatch({"dtype", name_of(DType::kFloat16)},
                    [](Options& options) { options.dtype = DType::kFloat16; });
    expect_mismatch({"maskable", "true", "false"}, [](Options& options) { options.maskable = true; });
    expect_mismatch({"placement[7]"}, [](Options& options) { options.placement[7] = 0; });

    // These may differ.
    Options options = cpu_options(10 + group.rank());
    options.num_sms = 1 + group.rank();
    Exchange exchange(group, options);
    Traffic(DeviceKind::kCpu, group.rank()).round_trip(exchange);
  });
}

TEST(Construction, OneRanksBadSettingFailsAll) {
  run_job(3, [](const Member& me) {
    Options options = cpu_options();
    if (me.rank == 1) options.hidden = -5;
    EXPECT_TRUE(
        cannot_construct(me.group(), options, Status::kInvalidArgument, {1}, {"rank 1", "hidden", "-5"}));

    if (me.rank == 2) setenv("MOEFERRY_TIMEOUT", "soon", 1);
    EXPECT_TRUE(
        cannot_construct(me.group(), cpu_options(0), Status::kInvalidArgument, {2}, {"MOEFERRY_TIMEOUT"}));

    setenv("MOEFERRY_NODE_ID", me.rank == 0 ? std::string(200, 'n').c_str() : "west", 1);
    EXPECT_TRUE(
        cannot_construct(me.group(), cpu_options(), Status::kInvalidArgument, {0}, {"NODE_ID", "200"}));

    setenv("MOEFERRY_NODE_ID", me.rank == 2 ? "east" : "west", 1);
    EXPECT_TRUE(cannot_construct(me.group(), cpu_options(), Status::kInvalidArgument, {0, 1, 2},
                                 {"2 nodes", "Network", "ranks 0 and 2"}));
  });
}

TEST(Construction, AThreadThatNeverArrivesIsNamed) {
  std::latch failed(3);
  run_threads(3, [&](const Group& group) {
    if (group.rank() != 1) {
      EXPECT_TRUE(cannot_construct(group, cpu_options(0.5), Status::kPeerTimeout, {1}, {"rank 1", "0.5"}));
    }
    failed.arrive_and_wait();
    EXPECT_EQ(Exchange(group, cpu_options()).size(), 3);
  });
}

TEST(Construction, EndsOnAnInterruptionAndOnTheGroupsAbort) {
  const Group group = Group::threads(2)[0];
  Options options = cpu_options();
  options.interrupted = [] { return true; };
  EXPECT_TRUE(cannot_construct(group, options, Status::kAborted, {0}));
  options.interrupted = [&] {
    group.abort();
    return false;
  };
  EXPECT_TRUE(cannot_construct(group, options, Status::kAborted, {0}));
}

TEST(Construction, NamesAnyRankThatDiesAfterTheRendezvous) {
  for (int victim = 0; victim < 3; ++victim) {
    run_job(3, [&](const Member& me) {
      const Group group = me.group({}, [&] {
        if (me.rank == victim) me.die();
        // A latecomer must not blame the rank that has already noticed.
        if (me.rank == (victim + 1) % 3) sleep_seconds(0.2);
      });
      EXPECT_LT(seconds_taken([&] {
                  EXPECT_TRUE(cannot_construct(group, cpu_options(), Status::kPeerLost, {victim}));
                }),
                2.0);
    });
  }
}

TEST(Construction, AnotherUserIsNotLinked) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can start a rank as another user";
  run_job(2, [](const Member& me) {
    if (me.rank == 1) {
      ASSERT_EQ(seteuid(65534), 0);
    }
    EXPECT_TRUE(cannot_construct(me.group(), cpu_options(), Status::kPeerLost, {1 - me.rank}));
    ASSERT_EQ(seteuid(0), 0);
  });
}

TEST(Construction, ACallerWithoutTheSecretIsTurnedAway) {
  Endpoint endpoints[2];
  const std::vector<Card> cards = {endpoints[0].card(), endpoints[1].card()};
  const std::jthread listener(
      [&] { EXPECT_EQ(connect_mesh(0, endpoints[0], cards, kLimits, {})->all_gather(7)[1], 8); });

  Token guess = cards[0].secret;
  guess[1] ^= 1;
  Link stranger = *dial_locally(cards[0]);
  stranger.send(Message::Kind::kHello, bytes_of(Hello{guess, mesh_id_of(cards), 1}));
  for (const Deadline deadline(Seconds{10}); !stranger.ended() && !deadline.passed(); sleep_seconds(0.001)) {
    EXPECT_FALSE(stranger.receive());
  }
  EXPECT_TRUE(stranger.ended());
  EXPECT_EQ(connect_mesh(1, endpoints[1], cards, kLimits, {})->all_gather(8)[0], 7);
}

TEST(Construction, ChecksTheArenaThatAPeerHandsOver) {
  run_job(2, [](const Member& me) {
    const std::unique_ptr<Mesh> mesh = connect_mesh(me.group(), kLimits);
    EXPECT_TRUE(fails([&] { map_host_arenas(*mesh, Topology({0, 0}), 4096 << me.rank); }, Status::kMismatch,
                      {0, 1}, {"4096", "8192"}));

    const auto hand_over_unsealed = [&] {
      const UniqueFd unsealed(memfd_create("unsealed", 0));
      mesh->together([&] { ASSERT_EQ(ftruncate(unsealed.get(), 4096), 0); });
      mesh->share({}, unsealed.get(), {0, 1});
      mesh->together([] {});
    };
    EXPECT_TRUE(fails(
        [&] { me.rank == 0 ? void(map_host_arenas(*mesh, Topology({0, 0}), 4096)) : hand_over_unsealed(); },
        Status::kSystem, {0}, {"rank 1", "not sealed"}));
  });
}

TEST(Construction, ThreadsShareOneMappingOfEachArena) {
  run_threads(3, [](const Group& group) {
    const std::unique_ptr<Mesh> mesh = connect_mesh(group, kLimits);
    const Arenas arenas = map_host_arenas(*mesh, Topology({0, 0, 0}), 4096);
    EXPECT_EQ(mesh->all_gather(arenas.base[group.rank()]), arenas.base);
    EXPECT_EQ(mesh->all_gather(mesh->id()), std::vector(3, mesh->id()));
  });
}

TEST(Construction, ChecksWhatPeersSend) {
  run_threads(2, [](const Group& group) {
    const std::unique_ptr<Mesh> mesh = connect_mesh(group, kLimits);
    if (group.rank() == 0) {
      EXPECT_TRUE(fails([&] { mesh->all_gather(std::int64_t{1}); }, Status::kPeerLost, {1}, {"malformed"}));
    } else {
      mesh->all_gather_bytes("short");
    }
  });

  const std::string good = encode_error(PeerLost("gone", {1, 3}));
  EXPECT_TRUE(is_error(decode_error(good, 4), Status::kPeerLost, {1, 3}, {"gone"}));
  EXPECT_FALSE(decode_error(good, 3));
  EXPECT_FALSE(decode_error(good.substr(0, 14), 4));
  EXPECT_FALSE(decode_error(encode_error(PeerLost("", {-1})), 4));
  EXPECT_FALSE(decode_error(encode_error(Error(Status::kOk, "")), 4));
}

}  // namespace
}  // namespace moeferry::testing
