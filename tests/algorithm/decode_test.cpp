// What a decode step across nodes costs over NCCL, which pads its messages, and over GIN: bytes, rounds and
// launches.

#include <algorithm>
#include <tuple>

#include "recorded_rank.hpp"

namespace moeferry::testing {
namespace {

constexpr int kDecodeHidden = 7168;
constexpr int kDecodeTopK = 8;
constexpr std::int64_t kDecodeRow = std::int64_t{2} * kDecodeHidden;
constexpr std::int64_t kMebibyte = 1 << 20;

Topology equal_nodes(int nodes, int ranks_on_each = 8, Transport network = Transport::kNccl) {
  std::vector<int> labels;
  for (int node = 0; node < nodes; ++node) labels.insert(labels.end(), ranks_on_each, node);
  return Topology(labels, network, network, "this is a test");
}

/// As deep_ep.Buffer makes them from DeepEP's size hint for `limit` tokens, and from `num_nvl_bytes`.
Options low_latency_options(int limit, std::int64_t staging = 32 * kMebibyte) {
  return {.num_experts = 2048,
          .hidden = 1024,
          .top_k = 32,
          .arena_bytes = staging,
          .split_tokens = limit * kDecodeHidden / 1024};
}

Options shaped_options(int limit) {
  return {.num_experts = 2048, .hidden = kDecodeHidden, .top_k = kDecodeTopK, .max_tokens = limit};
}

struct DecodeCalls {
  void dispatch(int row_bytes, bool split) {
    DispatchParams call;
    call.tokens = tokens;
    call.max_tokens = limit;
    call.top_k = kDecodeTopK;
    call.format.bytes = row_bytes;
    call.split = split;
    const Ticket ticket = rank.dispatch(call);
    if (split) rank.finish(ticket);
  }

  void combine(bool split, bool at_home = false) {
    const Ticket ticket = rank.combine(tokens, [&](CombineParams& call, RoutingShape& shape) {
      shape.max_tokens = limit;
      call.layout = shape.layout = Layout::kSlab;
      call.top_k = kDecodeTopK;
      call.hidden = kDecodeHidden;
      call.format.bytes = kDecodeRow;
      call.split = split;
      call.at_home = at_home;
    });
    if (split) rank.finish(ticket);
  }

  /// The calls of deep_ep's low-latency round trip, in which the weights go ahead of the combine.
  void low_latency(bool hooked) {
    dispatch(kDecodeRow, hooked);
    dispatch(sizeof(std::int64_t), false);
    combine(hooked);
  }

  RecordedRank& rank;
  int tokens;
  int limit;
};

/// One round is four kernels and two transfers: the notify messages, and the chunks.
void expect_one_round_each(RecordedRank& rank, int calls) {
  const Log queued = rank.queued();
  const auto count = [&](const char* start) {
    return std::ranges::count_if(queued, [&](const std::string& line) { return line.starts_with(start); });
  };
  EXPECT_EQ(count("post notify") + count("await notify") + count("move"), 4 * calls);
  EXPECT_EQ(count("move, pack 0"), calls);
  EXPECT_EQ(count("start"), 2 * calls);
  EXPECT_EQ(count("host waits"), 0);
}

std::string errors_written_by(const std::function<void()>& work) {
  ::testing::internal::CaptureStderr();
  work();
  return ::testing::internal::GetCapturedStderr();
}

TEST(DecodeAcrossNodes, ALinkIsPaddedToOneRowForEachTokenOfTheLimit) {
  for (const int tokens : {1, 128}) {
    RecordedRank rank(low_latency_options(128), equal_nodes(4));
    errors_written_by([&] { DecodeCalls{rank, tokens, 128}.low_latency(true); });
    const std::int64_t heads = std::int64_t{3} * (rank.state.chunks.notify_bytes + 32);
    const std::int64_t labels = std::int64_t{2} * label_bytes(kDecodeTopK);
    EXPECT_EQ(rank.net->sent_bytes, 3 * (heads + 128 * (2 * kDecodeRow + 16 + labels)));
    EXPECT_LE(rank.net->sent_bytes, 11'500'000);
  }
}

TEST(DecodeAcrossNodes, LowLatencyCallsAreOneRound) {
  // SGLang passes no num_nvl_bytes, and vLLM 1 GiB.
  for (const auto& [limit, staging] : {std::pair(128, 32 * kMebibyte), std::pair(256, 1024 * kMebibyte)}) {
    for (const Topology& topology : {equal_nodes(2, 1), equal_nodes(2), equal_nodes(4), equal_nodes(32)}) {
      SCOPED_TRACE(text("a limit of ", limit, " on ", topology.ranks(), " ranks"));
      RecordedRank rank(low_latency_options(limit, staging), topology);
      for (const bool hooked : {false, true}) {
        errors_written_by([&, limit = limit] { DecodeCalls{rank, limit, limit}.low_latency(hooked); });
        expect_one_round_each(rank, 3);
      }
    }
  }
}

TEST(DecodeAcrossNodes, OverGinEachCallIsOneKernelAndNoTransfer) {
  for (const Options& options :
       {low_latency_options(128), low_latency_options(256, 1024 * kMebibyte), shaped_options(256)}) {
    const int limit = options.split_tokens == 896 ? 128 : 256;
    for (const int nodes : {2, 4, 16}) {
      SCOPED_TRACE(text("a limit of ", limit, " on ", nodes, " nodes"));
      RecordedRank rank(options, equal_nodes(nodes, 8, Transport::kGin));
      DecodeCalls calls{rank, 1, limit};
      calls.low_latency(false);
      EXPECT_EQ(rank.queued(),
                (Log{"trip with rows: dispatch", "trip with rows: dispatch", "trip with rows: combine"}));
      calls.dispatch(kDecodeRow, true), calls.combine(true);
      EXPECT_EQ(rank.queued(), (Log{"trip with rows: dispatch start", "trip with rows: dispatch finish",
                                    "trip with rows: combine start", "trip with rows: combine finish"}));
    }
  }
}

TEST(DecodeAcrossNodes, WithMasksAScreenGoesBeforeEachHalfOfATrip) {
  Options options = low_latency_options(128);
  options.maskable = true;
  RecordedRank rank(options, equal_nodes(16, 1, Transport::kGin));
  DecodeCalls{rank, 1, 128}.dispatch(kDecodeRow, true);
  EXPECT_EQ(rank.queued(), (Log{"trip: screen start", "trip with rows: dispatch start", "trip: screen finish",
                                "trip with rows: dispatch finish"}));
}

Options with_room_at_home(Options options) {
  options.at_home_top_k = kDecodeTopK;
  return options;
}

// The options are those of SGLang's and vLLM's low-latency buffers, and of vLLM's V2 buffer.
TEST(DecodeAcrossNodes, WithItsRoomOneRoundingIsOneTripOverGinAndOneRoundOverNccl) {
  for (const auto& [options, limit, most_nodes] :
       {std::tuple(low_latency_options(128), 128, 9), std::tuple(shaped_options(8192), 128, 9),
        std::tuple(low_latency_options(256, 1024 * kMebibyte), 256, 4)}) {
    for (const int nodes : {2, 4, most_nodes}) {
      SCOPED_TRACE(text("a limit of ", limit, " on ", nodes, " nodes"));
      RecordedRank rank(with_room_at_home(options), equal_nodes(nodes, 8, Transport::kGin));
      DecodeCalls calls{rank, 1, limit};
      calls.combine(false, true), calls.combine(true, true);
      EXPECT_EQ(rank.queued(), (Log{"trip with rows: combine", "trip with rows: combine start",
                                    "trip with rows: combine finish"}));

      RecordedRank padded(with_room_at_home(options), equal_nodes(3 * nodes));
      errors_written_by([&, limit = limit] { DecodeCalls{padded, 1, limit}.combine(true, true); });
      expect_one_round_each(padded, 1);
    }
  }
}

TEST(DecodeAcrossNodes, WithoutItsRoomOneRoundingIsOneTripOnlyOnTwoNodes) {
  for (const int nodes : {2, 4}) {
    RecordedRank rank(shaped_options(128), equal_nodes(nodes, 8, Transport::kGin));
    DecodeCalls{rank, 128, 128}.combine(false, true);
    const Log queued = rank.queued();
    EXPECT_EQ(queued.front(), nodes == 2 ? "trip with rows: combine" : "trip: combine");
    EXPECT_EQ(queued.size(), nodes == 2 ? 1 : 5);
  }
}

TEST(DecodeAcrossNodes, AHookOverlapsAllRowsOfALargeStep) {
  RecordedRank rank(low_latency_options(1024), equal_nodes(4));
  DecodeCalls{rank, 1024, 1024}.low_latency(true);
  expect_one_round_each(rank, 3);
}

TEST(DecodeAcrossNodes, AnExchangeThatIsSizedByShapeTakesOneRound) {
  // The last is sized for prefill, and lowers its limit for decode.
  for (const auto& [sized_for, limit] : {std::pair(128, 128), std::pair(256, 256), std::pair(8192, 128)}) {
    for (const int nodes : {2, 8, 32}) {
      SCOPED_TRACE(text("a limit of ", limit, " of ", sized_for, " on ", nodes, " nodes"));
      RecordedRank rank(shaped_options(sized_for), equal_nodes(nodes));
      DecodeCalls calls{rank, limit, limit};
      errors_written_by([&] { calls.dispatch(kDecodeRow, false), calls.combine(false); });
      expect_one_round_each(rank, 2);
    }
  }
}

TEST(DecodeAcrossNodes, TheRoomForOneRoundIsBounded) {
  const auto arena = [](int limit, int nodes) {
    Options options = low_latency_options(limit);
    options.device.kind = DeviceKind::kCuda;
    return arena_bytes_for(options, equal_nodes(nodes));
  };
  EXPECT_LE(arena(128, 4), 100 * kMebibyte);
  EXPECT_LE(arena(128, 32), 768 * kMebibyte);
  for (const int nodes : {2, 32, 128}) {
    const std::int64_t control_words = 160 * kMebibyte;
    EXPECT_LE(arena(100'000, nodes), 2048 * kMebibyte + control_words) << nodes << " nodes";
  }
}

TEST(DecodeAcrossNodes, TheRoomForOneRoundingIsBoundedAndCostsNothingOnOneNode) {
  Options options = shaped_options(8192);
  options.device.kind = DeviceKind::kCuda;
  Options with_room = options;
  with_room.at_home_top_k = kMaxTopK;
  EXPECT_EQ(arena_bytes_for(with_room, 8), arena_bytes_for(options, 8));
  for (const Transport network : {Transport::kNccl, Transport::kGin}) {
    for (const int nodes : {2, 32}) {
      const Topology topology = equal_nodes(nodes, 8, network);
      EXPECT_LE(arena_bytes_for(with_room, topology) - arena_bytes_for(options, topology), 2048 * kMebibyte);
    }
  }
}

TEST(DecodeAcrossNodes, OneRoundingIsPaddedToARowForEachSlotAndSaysSoOnce) {
  RecordedRank rank(shaped_options(8192), equal_nodes(4));
  DecodeCalls calls{rank, 128, 128};
  const std::string said = errors_written_by([&] { calls.combine(false, true); });
  expect_one_round_each(rank, 1);
  EXPECT_EQ(rank.net->sent_bytes, 3 * (rank.state.chunks.notify_bytes + 32 + kDecodeRow * 128 * kDecodeTopK));
  for (const char* part :
       {"44040 KB", "11010 KB", "allow_multiple_reduction=True", "GIN", "because this is a test"})
    EXPECT_NE(said.find(part), std::string::npos) << said;
  EXPECT_EQ(errors_written_by([&] { calls.combine(false, true); }), "");
}

TEST(DecodeAcrossNodes, AFullBatchOnManyNodesIsNotToldToLowerItsLimit) {
  RecordedRank rank(low_latency_options(128), equal_nodes(32));
  const std::string said = errors_written_by([&] { DecodeCalls{rank, 128, 128}.low_latency(true); });
  EXPECT_NE(said.find("KB of rows. Use GIN"), std::string::npos) << said;
}

TEST(DecodeAcrossNodes, OnlyPaddingThatDominatesIsReported) {
  const auto said_for = [](int tokens, int limit, const std::function<void(RecordedRank&)>& change = {}) {
    RecordedRank rank(low_latency_options(128), equal_nodes(4));
    if (change) change(rank);
    return errors_written_by([&] { DecodeCalls{rank, tokens, limit}.low_latency(true); });
  };
  const std::string said = said_for(1, 128);
  EXPECT_NE(said.find("Lower the limit of 128 tokens"), std::string::npos) << said;
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
  EXPECT_EQ(said_for(128, 128), "");
  EXPECT_EQ(said_for(1, 16), "");
  EXPECT_EQ(said_for(1, 128, [](RecordedRank& rank) { rank.net->steered = true; }), "");
  EXPECT_EQ(said_for(1, 128, [](RecordedRank& rank) { rank.state.rank = 1; }), "");
}

}  // namespace
}  // namespace moeferry::testing
