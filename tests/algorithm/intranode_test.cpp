// The kernels that a GPU's host queues on one node, around captures, masks and split calls.

#include "recorded_rank.hpp"

namespace moeferry::testing {
namespace {

Options small_options(bool maskable = false) {
  return {.num_experts = 4,
          .hidden = 64,
          .top_k = 2,
          .max_tokens = 8,
          .split_tokens = 8,
          .zero_copy_slots = 1,
          .maskable = maskable};
}

void as_zero_copy(CombineParams& call, RoutingShape& /*shape*/) { call.zero_copy = true; }

Options standard_options() { return {.num_experts = 256, .hidden = 7168, .top_k = 8, .max_tokens = 4096}; }

void by_expert(CombineParams& call, RoutingShape& shape) { call.layout = shape.layout = Layout::kExpert; }

TEST(OnOneNode, LocalWorkLeavesTheLinksSmsWhereThatPays) {
  RecordedRank rank(standard_options(), false);
  rank.backend->sms = 16;
  rank.combine(1, by_expert);
  EXPECT_EQ(rank.queued(), Log{"combine"});
  rank.combine(2048, by_expert);
  EXPECT_EQ(rank.queued(), (Log{"pass", "pass, local 0 on 0 + 16 SMs", "pass, link 0, local 1 on 2 + 14 SMs",
                                "pass, link 1"}));
  rank.backend->sms = 2;
  rank.combine(2048, by_expert);
  EXPECT_EQ(rank.queued(), Log{"combine"});
}

TEST(OnOneNode, ASmallCombineAmongFewRanksIsSummedAheadOnTheSpareSms) {
  RecordedRank rank(standard_options(), false);
  rank.backend->sms = 16;
  rank.combine(16, by_expert);
  EXPECT_EQ(rank.queued(), (Log{"sum ahead", "combine"}));
  rank.combine(16);
  rank.backend->sms = 2;
  rank.combine(16, by_expert);
  EXPECT_EQ(rank.queued(), (Log{"combine", "combine"}));
}

TEST(OnOneNode, ASmallDispatchAmongFewRanksIsCopiedBehindOnTheSpareSms) {
  RecordedRank rank(standard_options(), false);
  const auto dispatch = [&](int tokens, Layout layout) {
    DispatchParams call;
    call.tokens = call.max_tokens = tokens;
    call.top_k = 8;
    call.layout = layout;
    call.format.bytes = 7168;
    rank.dispatch(call);
    return rank.queued();
  };
  rank.backend->sms = 16;
  EXPECT_EQ(dispatch(16, Layout::kExpert), (Log{"dispatch", "copy behind"}));
  EXPECT_EQ(dispatch(1, Layout::kExpert), Log{"dispatch"});
  EXPECT_EQ(dispatch(16, Layout::kRank), Log{"dispatch"});
  rank.backend->sms = 2;
  EXPECT_EQ(dispatch(16, Layout::kExpert), Log{"dispatch"});
}

TEST(OnOneNode, EachCaptureStartsWithOneGate) {
  RecordedRank rank(small_options(), false);
  for (const CaptureId capture : {0, 5, 5, 0, 6}) {
    rank.backend->capture = capture;
    rank.combine(8);
  }
  EXPECT_EQ(rank.queued(), (Log{"combine", "gate", "combine", "combine", "combine", "gate", "combine"}));
}

TEST(OnOneNode, RowsThatPeersReadInPlaceAreAwaitedOnceOrUntilTheNextCall) {
  RecordedRank rank(small_options(), false);
  rank.combine(8, as_zero_copy);
  rank.call(&Algorithm::await_readers);
  rank.call(&Algorithm::await_readers);
  EXPECT_EQ(rank.queued(), (Log{"combine", "settle"}));
  rank.combine(8, as_zero_copy);
  rank.barrier();
  rank.call(&Algorithm::await_readers);
  EXPECT_EQ(rank.queued(), (Log{"combine", "barrier"}));
}

TEST(OnOneNode, GraphsAndEagerCallsProveNothingAboutEachOthersReaders) {
  RecordedRank rank(small_options(), false);
  rank.barrier();
  rank.backend->capture = 1;
  rank.call(&Algorithm::await_readers);
  rank.combine(8, as_zero_copy);
  rank.barrier();
  rank.call(&Algorithm::await_readers);
  EXPECT_EQ(rank.queued(), (Log{"barrier", "settle", "gate", "combine", "barrier"}));

  rank.backend->capture = 0;
  rank.barrier();
  rank.call(&Algorithm::await_readers);
  EXPECT_EQ(rank.queued(), (Log{"barrier", "settle"}));
}

TEST(OnOneNode, AThirdSplitCallFinishesTheOldest) {
  RecordedRank rank(small_options(), false);
  rank.combine(8, as_split);
  rank.combine(8, as_split);
  rank.finish(rank.combine(8, as_split));
  EXPECT_EQ(rank.queued(), (Log{"combine start", "combine start beside 1", "combine finish beside 1",
                                "combine start beside 1", "combine finish beside 1", "combine finish"}));
}

TEST(OnOneNode, WhereRanksCanBeMaskedAScreenPrecedesEachPhase) {
  RecordedRank rank(small_options(true), false);
  rank.finish(rank.combine(8, as_split));
  EXPECT_EQ(rank.queued(), (Log{"screen start", "combine start", "screen finish", "combine finish"}));
}

TEST(OnOneNode, ACaptureDoesNotUseUpTheGateThatALiftedMaskNeeds) {
  RecordedRank rank(small_options(true), false);
  rank.state.history.rejoining = true;
  rank.backend->capture = 1;
  rank.combine(8);
  rank.queued();
  rank.backend->capture = 0;
  rank.combine(8);
  rank.combine(8);
  EXPECT_EQ(rank.queued(), (Log{"gate", "combine", "combine"}));
}

/// Each half of its stage holds 1000 tokens, so a full batch takes two rounds.
const Options kLarge{.num_experts = 4, .hidden = 8192, .top_k = 2, .max_tokens = 2000};

TEST(OnOneNode, ALargeCombineSumsOneRoundOnTheSpareSmsWhileItPushesTheNext) {
  RecordedRank rank(kLarge, false);
  rank.backend->sms = 16;
  rank.combine(2000);
  EXPECT_EQ(rank.queued(),
            (Log{"pass, link 0", "pass, link 1, local 0 on 2 + 14 SMs", "pass, local 1 on 0 + 16 SMs"}));
}

TEST(OnOneNode, ByExpertItWeightsOneRoundOnTheSpareSmsWhileItPullsTheLast) {
  RecordedRank rank(kLarge, false);
  rank.backend->sms = 16;
  rank.combine(2000, [](CombineParams& call, RoutingShape& /*shape*/) { call.layout = Layout::kExpert; });
  EXPECT_EQ(rank.queued(), (Log{"pass", "pass, local 0 on 0 + 16 SMs", "pass, link 0, local 1 on 2 + 14 SMs",
                                "pass, link 1"}));
}

TEST(OnOneNode, SmallCallsAndCrowdedGpusTakeOneKernel) {
  RecordedRank rank(kLarge, false);
  rank.backend->sms = 16;
  rank.combine(100);
  rank.backend->sms = 3;
  rank.combine(2000);
  EXPECT_EQ(rank.queued(), (Log{"combine", "combine"}));
}

}  // namespace
}  // namespace moeferry::testing
