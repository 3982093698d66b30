#include "exchange/pipeline.hpp"

#include <algorithm>

#include "core/microscaling.hpp"
#include "protocol/intranode/decode.hpp"
#include "protocol/intranode/paths.hpp"

namespace moeferry {
namespace {

// A further pass costs about as much time as an SM takes to move 200 KB. So a call is pipelined, and a
// dispatch cut into further parts, only if each link block would otherwise move this many bytes of the rank's
// own tokens.
constexpr std::int64_t kLeastDispatchBytes = 896 << 10;
constexpr std::int64_t kLeastCombineBytes = 192 << 10;
// The same for summing ahead and copying behind, in bytes of the rows of all slots.
constexpr std::int64_t kLeastSummedBytes = 320 << 10;
constexpr std::int64_t kLeastCopiedBytes = 384 << 10;
constexpr int kMostParts = 4;

bool is_demanded(const CallScope& scope, Workers workers) {
  return scope.state().favours_large_calls && workers.local_sms > 0;
}

/// Whether the short kernels beside a call can move such rows.
bool is_made_of_vectors(const Rows& rows, const CopyFormat& format) {
  return is_aligned(rows) && format.bytes % 16 == 0 && format.scale_unit == 4;
}

}  // namespace

Pipeline::Pipeline(CallScope& scope, Workers workers, bool retires)
    : scope_(scope),
      workers_(workers),
      spare_sms_(std::min(workers.local_sms.value_or(scope.backend().own_sms() - workers.num_sms),
                          kMaxBlocks - workers.num_sms)),
      retires_(retires) {}

bool Pipeline::pays_for(std::int64_t bytes, std::int64_t least_per_sm) const {
  if (is_demanded(scope_, workers_)) return spare_sms_ > 0;
  return spare_sms_ >= workers_.num_sms && bytes >= least_per_sm * workers_.num_sms;
}

template <class Params>
void Pipeline::launch(const Params& call, const Pass& pass, Phase phase, Blocks blocks, bool last) const {
  if (blocks.link && blocks.local && spare_sms_ <= 0) {
    // Only a dispatch that uses the pool gets here, and its two kinds of block may run in either order.
    launch(call, pass, phase, {.link = true});
    blocks.link = false;
  }
  Pipelined<Params> params{call, pass};
  params.phase = phase;
  params.retires = last && retires_;
  const int link_sms = blocks.link ? workers_.num_sms : 0;
  scope_.launch({params}, link_sms, blocks.local ? std::max(spare_sms_, 0) + workers_.num_sms - link_sms : 0);
  scope_.raise_errors_if_known();
}

bool Pipeline::suits(const DispatchParams& call) const {
  // The pipelined kernel has no registers to spare for MXFP8 and NVFP4.
  if (is_microscaled(call.format.quantize)) return false;
  // Direct rows in the rank layout leave nothing to do on this rank's own memory, unless there are records.
  const bool has_local_work = call.path == Path::kSenderStage ||
                              (call.path == Path::kDirect && (call.by_expert() || !call.reads_handle()));
  return has_local_work && pays_for(std::int64_t{call.tokens} * call.format.bytes, kLeastDispatchBytes);
}

bool Pipeline::pushes(const CallScope& scope, Workers workers, const DispatchParams& call) {
  // Weighing reads and writes every row anyway, so pushing them first would only add a pass.
  if (call.path != Path::kSenderStage || call.weighs || !scope.backend().pool->is_open()) return false;
  if (is_microscaled(call.format.quantize)) return false;
  const bool demanded = scope.on_cpu() || is_demanded(scope, workers);
  return demanded || std::int64_t{call.tokens} * call.format.bytes >= kLeastDispatchBytes * workers.num_sms;
}

Ticket Pipeline::start(const DispatchParams& call, const RoutingShape& shape) const {
  const bool direct = call.path == Path::kDirect;
  const Pass first{.most_tokens = static_cast<int>(shape.max_tokens), .flags = direct};
  Ticket ticket = 0;
  if (call.host_waits) {
    ticket = scope_.launch_counting({Pipelined<DispatchParams>{call, first}}, workers_.num_sms);
  } else {
    launch(call, first, Phase::kStart, {.link = true});
  }
  if (!direct && !call.uses_pool) stage(call, shape);
  return ticket;
}

void Pipeline::stage(const DispatchParams& call, const RoutingShape& shape) const {
  const auto most_tokens = static_cast<int>(shape.max_tokens);
  launch(call, {.most_tokens = most_tokens, .stages_rows = true}, Phase::kFinish, {.local = true});
  launch(call, {.most_tokens = most_tokens, .flags = true}, Phase::kFinish, {.link = true});
}

void Pipeline::push(const DispatchParams& call, const RoutingShape& shape) const {
  const auto most_tokens = static_cast<int>(shape.max_tokens);
  const bool offers = call.offer.rows != 0;
  if (!offers)
    launch(call, {.most_tokens = most_tokens, .stages_rows = true}, Phase::kFinish, {.local = true});
  launch(call, {.most_tokens = most_tokens, .pushes = true}, Phase::kFinish, {.link = true, .local = offers});
}

void Pipeline::receive(const DispatchParams& call, const RoutingShape& shape) const {
  Pass pass{.most_tokens = static_cast<int>(shape.max_tokens), .receives_records = true};
  if (call.offer.rows != 0) return launch(call, pass, Phase::kFinish, {.link = true, .local = true}, true);
  if (call.path == Path::kDirect) {
    pass.local_part = call.by_expert() ? 0 : -1;
    return launch(call, pass, Phase::kFinish, {.local = true}, true);
  }
  if (!call.reads_handle() || call.zero_padding) launch(call, pass, Phase::kFinish, {.local = true});

  // The CPU pipelines only on demand. Small parts let its tests reach every pass.
  const std::int64_t part_bytes = (scope_.on_cpu() ? 4 << 10 : kLeastDispatchBytes) * workers_.num_sms;
  const std::int64_t bytes = std::int64_t{call.tokens} * call.format.bytes;
  pass.parts =
      call.by_expert() ? static_cast<int>(std::clamp<std::int64_t>(bytes / part_bytes, 1, kMostParts)) : 1;
  pass.receives_records = false;
  const int passes = pass.parts + (call.by_expert() ? 1 : 0);
  for (int index = 0; index < passes; ++index) {
    pass.link_part = index < pass.parts ? index : -1;
    pass.local_part = index - 1;
    pass.copies_own_rows = index == 0;
    launch(call, pass, Phase::kFinish, {.link = pass.link_part >= 0, .local = true}, index + 1 == passes);
  }
}

bool Pipeline::copies_behind(const DispatchParams& call) const {
  return call.by_expert() && !call.weighs && has_many_rows_on_a_rank(call.top_k, scope_.state().size) &&
         is_made_of_vectors(call.out, call.format) && pays_for(call.slot_bytes(), kLeastCopiedBytes);
}

void Pipeline::copy_behind(const DispatchParams& call, const RoutingShape& shape) const {
  CopyBehindParams behind{call};
  behind.op = Op::kCopyBehind;
  behind.retires = false;
  behind.max_received = static_cast<int>(shape.received);
  scope_.launch({behind}, spare_sms_ + workers_.num_sms);
  scope_.raise_errors_if_known();
}

bool Pipeline::suits(const CombineParams& call, const RoutingShape& shape) const {
  const int tokens = known_tokens(shape);
  // A rank that lends its rows has nothing to do on its own memory, unless it must sum some first.
  if (call.lent != 0 && call.stage_path != Path::kSenderStage) return false;
  if (shape.max_tokens < tokens || !is_staged(combine_path(call, tokens))) return false;
  const auto most_tokens = static_cast<int>(shape.max_tokens);
  if (most_tokens > call.pipeline_whole_tokens && call.pipeline_round_tokens == 0) return false;
  // Passes are queued for the limit on tokens, and those beyond the real count are wasted. About twice as
  // many as it needs would cost what pipelining gains.
  if (stage_rounds(call, most_tokens, true).count > 2 * stage_rounds(call, tokens, true).count + 2)
    return false;
  return pays_for(std::int64_t{tokens} * call.format.bytes, kLeastCombineBytes);
}

void Pipeline::combine(const CombineParams& call, const RoutingShape& shape) const {
  Pass pass{.most_tokens = static_cast<int>(shape.max_tokens)};
  const int rounds = pass.parts = stage_rounds(call, pass.most_tokens, true).count;
  // Link blocks push a round one pass before the local blocks work on it, or pull it one pass after.
  const int link_lag = call.stage_path == Path::kSenderStage ? 2 : 0;
  const int passes = rounds + std::max(link_lag, 1);
  const auto round_or_none = [&](int round) { return is_below(round, rounds) ? round : -1; };
  for (int index = 0; index < passes; ++index) {
    pass.link_part = round_or_none(index - link_lag);
    pass.local_part = round_or_none(index - 1);
    launch(call, pass, index == 0 ? Phase::kStart : Phase::kFinish,
           {.link = index == 0 || pass.link_part >= 0, .local = pass.local_part >= 0}, index + 1 == passes);
  }
}

void Pipeline::sum_ahead(CombineParams& call, const RoutingShape& shape) const {
  const Exchange::State& state = scope_.state();
  // Peers would read a zero-copy `x` in place, and an encoded row is rounded only once.
  if (!sums_most_rows(call, state.size) || call.zero_copy || call.fp8_wire) return;
  if (!is_made_of_vectors(call.x, call.format)) return;
  if (std::int64_t{call.max_received} * call.staged_stride > state.layout.sizes.sums) return;
  if (!pays_for(std::int64_t{known_tokens(shape)} * call.top_k * call.format.bytes, kLeastSummedBytes))
    return;
  SumAheadParams ahead{call, {scope_.arena() + state.layout.sums(), call.staged_stride}};
  ahead.op = Op::kSumAhead;
  scope_.launch({ahead}, spare_sms_ + workers_.num_sms);
  call.x = ahead.sums;
  call.summed = true;
}

}  // namespace moeferry
