// The kernels and transfers that a GPU's host queues for a call across nodes.

#include <algorithm>

#include "net/nccl_config.hpp"
#include "recorded_rank.hpp"

namespace moeferry::testing {
namespace {

/// A round takes 512 rows of 16 KiB, so 1100 tokens make rounds of 512, 512 and 76.
class AcrossTwoNodes : public ::testing::Test {
 protected:
  static constexpr int kTokens = 1100;
  static std::int64_t chunk(std::int64_t rows) { return 32 + rows * 16384; }
  static void after_host_wait(CombineParams& /*call*/, RoutingShape& shape) { shape.host_waited = 1; }

  std::string notify(const char* suffix = "") const {
    const int bytes = rank.state.chunks.notify_bytes;
    return text("start 0: ", bytes, " out, ", bytes, " in", suffix);
  }
  static std::string start(int parity, int rows_out, int rows_in, const char* suffix = ", overlaps") {
    return text("start ", parity, ": ", chunk(rows_out), " out, ", chunk(rows_in), " in", suffix);
  }
  Log queued_moves() {
    Log moves = rank.queued();
    std::erase_if(moves, [](const std::string& line) { return !line.starts_with("move"); });
    return moves;
  }

  RecordedRank rank{{.num_experts = 4, .hidden = 8192, .top_k = 2, .max_tokens = kTokens}, true};
};

TEST_F(AcrossTwoNodes, WithoutAHostWaitRoundsArePaddedAndOverlapTheirNeighbours) {
  rank.combine(kTokens);
  EXPECT_EQ(rank.queued(),
            (Log{"post notify", notify(), "finish 0", "await notify", text("move, pack 0 to ", chunk(512)),
                 start(0, 512, 512), text("move, pack 1 to ", chunk(512)), start(1, 512, 512), "finish 0",
                 text("move, unpack 0, pack 2 to ", chunk(76)), start(0, 76, 76), "finish 1",
                 "move, unpack 1", "finish 0", "move, unpack 2, last"}));
}

TEST_F(AcrossTwoNodes, AHostWaitGivesExactChunksAndDropsEmptyRounds) {
  rank.backend->monitor().most_tokens = 40;
  rank.backend->counted_rows[1] = {.as_source = {7}, .as_carrier = {31}};
  rank.combine(kTokens, after_host_wait);
  EXPECT_EQ(rank.queued(), (Log{"post notify", notify(), "finish 0", "await notify", "host waits",
                                "move, pack 0", start(0, 31, 7, ""), "finish 0", "move, unpack 0, last"}));
}

TEST_F(AcrossTwoNodes, ACaptureStartsWithAGateAndNeverWaits) {
  rank.backend->capture = 7;
  const Log call{"post notify",
                 notify(", captured"),
                 "finish 0",
                 "await notify",
                 text("move, pack 0 to ", chunk(3)),
                 start(0, 3, 3, ", captured"),
                 "finish 0",
                 "move, unpack 0, last"};
  Log gated = call;
  gated.insert(gated.begin(), "gate");
  rank.combine(3, after_host_wait);
  EXPECT_EQ(rank.queued(), gated);
  rank.combine(3, after_host_wait);
  EXPECT_EQ(rank.queued(), call);
}

TEST_F(AcrossTwoNodes, ATransportThatTheDeviceSteersNeedsNeitherWaitNorPadding) {
  rank.net->steered = true;
  rank.combine(3, after_host_wait);
  const Log queued = rank.queued();
  EXPECT_EQ(std::ranges::count(queued, "host waits"), 0);
  EXPECT_EQ(std::ranges::count(queued, "move, pack 0"), 1);
}

TEST_F(AcrossTwoNodes, ASplitCallLeavesItsLastRoundOnTheNetworkUntilTheNextCall) {
  rank.combine(3, as_split);
  EXPECT_EQ(rank.queued().back(), start(0, 3, 3));
  rank.barrier();
  EXPECT_EQ(rank.queued(),
            (Log{"finish 0", "move, unpack 0, last", "post notify", notify(), "finish 0", "await notify"}));
}

TEST_F(AcrossTwoNodes, TheLocalPartOfALargeStepLeavesTheLinksSms) {
  rank.backend->sms = 16;
  rank.net->steered = true;
  rank.combine(600);
  EXPECT_EQ(queued_moves(),
            (Log{"move on the link, pack 0", "move locally, pack 0", "move on the link, pack 1",
                 "move locally, pack 1", "move on the link, unpack 0", "move locally, unpack 0",
                 "move on the link, unpack 1", "move locally, unpack 1, last"}));
  rank.combine(3);
  EXPECT_EQ(rank.queued().back(), "move, unpack 0, last");
}

TEST_F(AcrossTwoNodes, ByExpertTheSpareSmsSumARanksRowsBeforeItsCarrierPullsThem) {
  rank.backend->sms = 16;
  rank.net->steered = true;
  rank.combine(kTokens, [](CombineParams& call, RoutingShape& /*shape*/) { call.layout = Layout::kExpert; });
  EXPECT_EQ(queued_moves(),
            (Log{"move locally, pack 0", "move on the link, pack 0", "move locally, pack 1",
                 "move on the link, pack 1", "move locally, unpack 0, pack 2",
                 "move on the link, unpack 0, pack 2", "move on the link, unpack 1", "move locally, unpack 1",
                 "move on the link, unpack 2", "move locally, unpack 2, last"}));
}

TEST(NcclConfig, OnlyAReleaseThatHasTheSettingIsToldOfFewPeers) {
  for (const int version : {22803, 22809, 22907}) EXPECT_FALSE(config_for_few_peers(version, 3));
  // NCCL refuses 0.
  EXPECT_FALSE(config_for_few_peers(23007, 0));
  for (const int version : {23003, 23203}) {
    const NcclConfig config = config_for_few_peers(version, 3).value_or(NcclConfig{});
    EXPECT_EQ(config.max_peers, 3);
    // A later release has a setting of its own in the padding that follows.
    EXPECT_EQ(config.size, 92);
  }
}

}  // namespace
}  // namespace moeferry::testing
