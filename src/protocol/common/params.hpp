#pragma once

// A validated call as its workers see it. Each kind of parameters is the argument of a kernel.

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "core/arena_layout.hpp"
#include "core/fp8.hpp"
#include "core/placement.hpp"
#include "core/routing.hpp"
#include "protocol/common/monitor.hpp"
#include "protocol/common/rows.hpp"

namespace moeferry {

/// What the workers know about their rank. The back end fills it in at each launch.
struct RankView {
  int rank = 0;
  int ranks = 0;
  ArenaLayout arena;
  LocalState* local = nullptr;
  Monitor* monitor = nullptr;
  Word timeout_ns = 0;
  bool maskable = false;
  bool one_node = false;
  bool captured = false;  ///< The call is part of a graph, whose replays the host does not see.
  Divisor by_ranks;
  Divisor by_blocks;  ///< In a pipelined call, only the link blocks.
};

/// Which part of a call one kernel runs. A call takes several kernels if the host waits for its counts, if it
/// is split or pipelined, or if it crosses nodes. The first is kStart, and any later one is kFinish.
enum class Phase { kWhole, kStart, kFinish };

/// The way that rows take between two ranks of one node.
enum class Path : int {
  kDirect,   ///< Between the callers' zero-copy buffers, with no stop on the way.
  kMailbox,  ///< Pushed to the receiver's mailbox, which is free even before the receiver has made the call.
  // The next two take as many rounds as the size of the stage needs.
  kSenderStage,    ///< Written to the sender's own stage, and pulled from there.
  kReceiverStage,  ///< Pushed to the receiver's stage.
};

struct CallBase {
  static constexpr bool kSpansNodes = false;
  static constexpr bool kPipelined = false;
  static constexpr bool kTrip = false;

  Op op = Op::kBarrier;
  Phase phase = Phase::kWhole;
  /// The other split calls of this rank that have started and not finished.
  int unfinished = 0;
  /// The kernel ends by telling the peers that it has left the epoch. Otherwise the rank's next call tells
  /// them, which costs nothing.
  bool retires = false;
  /// The caller has asked the host to wait for this call's counts, or did so for the dispatch of its routing.
  bool host_waits = false;
  /// Not 0 in the kernel that ends that wait, by writing this value to Monitor::counted.
  Word host_ticket = 0;
  /// Not 0 in the kernel that finishes a split call.
  Word ticket = 0;
  /// What the peers are told; see encode_header().
  std::uint32_t header[kFields] = {};
  RankView view;

  MOEFERRY_HD bool is_collective() const { return op <= Op::kScreen; }
  MOEFERRY_HD bool starts() const { return is_collective() && phase != Phase::kFinish; }
  MOEFERRY_HD bool finishes() const { return phase != Phase::kStart; }
  MOEFERRY_HD bool opens_epoch() const { return starts() && op != Op::kScreen; }
};

/// A [tokens, top_k] argument, with strides in elements.
struct SlotArray {
  const void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t slot_stride = 0;

  template <class T>
  MOEFERRY_HD const T& at(int token, int k) const {
    return static_cast<const T*>(data)[token * token_stride + k * slot_stride];
  }
};

/// What dispatch and combine share.
struct RowParams : CallBase {
  Routing routing;  ///< The arrays of the handle.
  int tokens = 0;   ///< Of this rank.
  /// A limit on every rank's tokens that all ranks must pass alike. 0 if the host waits for the real counts.
  int max_tokens = 0;
  int top_k = 0;
  Divisor by_top_k;
  int local_experts = 0;
  Layout layout = Layout::kRank;
  int max_received = 0;  ///< The received tokens that the handle has room for.
  int rows = 0;          ///< On the experts' side: of a dispatch's `out`, or of a combine's `x`.

  int padded_rows = 0;  ///< The rows that each rank's tokens have in the padded layout. 0 in any other.

  Rows x;
  Rows out;
  int hidden = 0;
  CopyFormat format;
  SlotArray weights;      ///< The router's. Null if this call was given none.
  bool weighted = false;  ///< Dispatch carries weights, or combine applies them.
  bool split = false;
  bool zero_copy = false;
  int buffer = 0;  ///< With `zero_copy`: which of this rank's zero-copy buffers holds the experts' rows.

  // The algorithm sets these; see exchange/algorithm.hpp.
  int staged_stride = 0;   ///< From row to row in a mailbox or a stage; across nodes, in a chunk.
  int round_tokens = 0;    ///< The tokens of each rank that one round moves.
  int mailbox_tokens = 0;  ///< The tokens of each rank that a mailbox holds.
  /// From one sender's part of a mailbox to the next, in bytes. 0 if the senders' rows interleave.
  std::int64_t mailbox_part = 0;

  MOEFERRY_HD bool by_expert() const { return layout == Layout::kExpert || layout == Layout::kSlab; }
  /// The size of a row for each of this rank's slots.
  std::int64_t slot_bytes() const { return std::int64_t{tokens} * top_k * format.bytes; }
  /// False in the dispatch that makes the handle.
  MOEFERRY_HD bool reads_handle() const { return op != Op::kDispatch; }
  /// Every block counts such a batch whole, which is cheaper than a barrier among the blocks.
  MOEFERRY_HD bool small_batch() const { return tokens <= 256 && tokens * top_k <= 2048; }
  /// Comparing each slot of a token with all the others is fastest for a few, but takes quadratic time.
  MOEFERRY_HD bool has_many_slots() const { return top_k > 32; }
};

/// Op::kDispatch and Op::kRepeatDispatch.
struct DispatchParams : RowParams {
  Placement placement;
  SlotArray ids;
  bool wide_ids = false;  ///< `ids` and `local_ids` have 64 bits, not 32.
  bool zero_padding = false;
  bool column_major_scales = false;
  int alignment = 1;
  int capacity = 0;  ///< The most rows of a rank, or of a slab. 0 if the host sizes the output to fit.

  // A repeat weighs the rows that it delivers if `weighs` is set; see Weighing.
  bool weighs = false;
  const float* row_factors = nullptr;
  Rows dot_with;

  // Optional outputs.
  float* row_dots = nullptr;
  void* local_ids = nullptr;
  float* row_weights = nullptr;

  /// The SMs that face the link write only each token's lead row, and a later kernel copies that to the rest.
  bool copies_behind = false;

  // The intranode algorithm sets these.
  Path path = Path::kSenderStage;  ///< Of the rows that this rank sends. Its peers may choose another.
  int round_records = 0;           ///< The records that one round moves between two ranks.
  bool one_round = false;          ///< `max_tokens` is so low that one round moves all rows and records.

  bool may_push_early = false;  ///< See intranode/early_push.hpp.
  /// The rank takes part in pushing rows into pools, whether its own has room or not. See intranode/push.hpp.
  bool uses_pool = false;
  Offer offer;

  /// A bucket is a rank or an expert: something whose tokens the plan counts.
  MOEFERRY_HD int buckets() const { return view.ranks + placement.experts; }
  MOEFERRY_HD std::int64_t id(int token, int k) const {
    return wide_ids ? ids.at<std::int64_t>(token, k) : ids.at<std::int32_t>(token, k);
  }
  MOEFERRY_HD bool is_expert(std::int64_t id) const {
    return static_cast<std::uint64_t>(id) < static_cast<std::uint64_t>(placement.experts);
  }
};

/// Op::kCopyBehind.
struct CopyBehindParams : DispatchParams {};

/// Op::kCombine.
struct CombineParams : RowParams {
  Rows bias[2];
  /// [received, top_k]: the weights that a holder applies. The handle's, unless this call was given others.
  const float* slot_weights = nullptr;
  /// The token's owner adds all terms, and no rank adds any on their way.
  bool at_home = false;
  bool fp8_wire = false;
  /// A row that several slots share is added once, since the caller has applied their weights.
  bool rows_once = false;
  /// The zero-copy buffer that `x` lies in, with or without `zero_copy`, or -1.
  int x_buffer = -1;
  bool ends_view = false;  ///< See intranode/early_push.hpp.

  // The algorithm sets these.
  bool summed = false;     ///< `x` has one row for each received token; see intranode/sum_ahead.hpp.
  std::uint32_t lent = 0;  ///< As kFieldLent.
  int staged_width = 1;    ///< The rows that a mailbox or a receiver's stage has for each token.
  int chunk_width = 1;     ///< Across nodes: the most rows that a token takes in a chunk.
  int term_stride = 0;     ///< Across nodes: from one term to the next where they wait for their carrier.
  /// The path of a call that is too large for the mailbox. Across nodes, that of terms to their carrier.
  Path stage_path = Path::kReceiverStage;
  // If any rank pipelines the call, all take smaller rounds; see stage_rounds().
  int pipeline_whole_tokens = 0;      ///< A call of up to this many tokens takes one.
  int pipeline_round_tokens = 0;      ///< Those of a larger call. 0 if the stage is too small to halve.
  std::int64_t odd_round_offset = 0;  ///< Where the second half of the stage starts.
  /// Where the start of a split call copies the biases and weights of `kept_tokens`; see kept_arguments.hpp.
  std::byte* kept = nullptr;
  Range kept_tokens{};

  MOEFERRY_HD int biases() const { return (bias[0].data ? 1 : 0) + (bias[1].data ? 1 : 0); }
  /// A row goes home for each slot, not for each rank.
  MOEFERRY_HD bool by_slot() const { return at_home && by_expert(); }
  /// A rank adds up its rows of a token before they leave.
  MOEFERRY_HD bool sums_on_rank() const { return !at_home && by_expert(); }
  MOEFERRY_HD bool x_by_expert() const { return by_expert() && !summed; }
  /// The size of a row on its way home.
  MOEFERRY_HD int wire_bytes() const {
    return fp8_wire ? kWireBlockBytes * ceil_div(hidden, kWireBlock) : format.bytes;
  }
  /// On one node, owners can read every term from the `x` that holds it.
  MOEFERRY_HD bool all_in_place() const { return zero_copy && !fp8_wire && (at_home || !by_expert()); }
  /// The weight that this call was given, or else the one that dispatch was.
  MOEFERRY_HD float weight_of(int token, int k, const Slot& slot) const {
    return weights.data ? weights.at<float>(token, k) : slot.weight;
  }
};

/// Op::kSumAhead.
struct SumAheadParams : CombineParams {
  Rows sums;
};

/// As moeferry::Signals.
struct RowSignals {
  const std::uint32_t* counters = nullptr;
  std::int64_t slab_stride = 0;  ///< From one slab's counters to the next.
  int slab_rows = 0;
  int rows = 0;
  std::uint32_t value = 0;
  int num_sms = 0;  ///< Of a kernel that sends while it waits.
};

/// Op::kAwaitSignals, or the start of a split Op::kCombine that sends its rows as their signals come.
struct SignalledParams : CombineParams {
  RowSignals signals;
};

/// The operations that move no rows.
struct ControlParams : CallBase {
  explicit ControlParams(Op operation) { op = operation; }

  // Op::kSetMask
  int mask_rank = 0;  ///< Or -1 for every peer.
  int mask_value = 0;
  // Op::kCopyMask
  std::int32_t* mask_copy = nullptr;
  // Op::kGate
  bool between_calls = false;  ///< No call is half done, so the ranks can agree on a new epoch.
};

/// By a handle that has not been checked, but within its bounds. Not for the padded layout.
MOEFERRY_HD int received_tokens(const RowParams& call) {
  return static_cast<int>(min<unsigned>(call.routing.rank_starts[call.view.ranks], call.max_received));
}

/// Whether nearly every token has several rows on each rank that it goes to.
MOEFERRY_HD constexpr bool has_many_rows_on_a_rank(int top_k, int ranks) { return top_k >= 2 * ranks; }
/// Whether enough tokens do to be worth a pass of their own in a large call.
constexpr bool has_some_rows_on_a_rank(int top_k, int ranks) { return ranks <= 2 * top_k; }

/// Row `index` of a mailbox, a stage or a chunk. There its scales follow it.
MOEFERRY_HD Row staged_row(const RowParams& call, std::byte* area, int index) {
  std::byte* data = area + static_cast<std::int64_t>(index) * call.staged_stride;
  return {data, data + round_up(call.format.bytes, 16)};
}

template <class Params>
concept MovesRows = std::derived_from<Params, RowParams>;
template <class Params>
concept Dispatches = std::derived_from<Params, DispatchParams>;
template <class Params>
concept Combines = std::derived_from<Params, CombineParams>;

/// The gate that goes before `next`; see gate.hpp.
inline ControlParams gate_before(const CallBase& next) {
  ControlParams gate(Op::kGate);
  gate.between_calls = next.starts() && next.unfinished == 0;
  return gate;
}

enum class Outcome : int {
  kDone,
  kFailed,  ///< The headers fail the call, on every block of every rank alike. A later call can succeed.
  kVoid,    ///< The call follows a failure that the caller has not seen, and took no epoch.
  kBroken,  ///< A wait gave up, perhaps only in this block. No later call succeeds.
};

}  // namespace moeferry
