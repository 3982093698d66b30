// The host's side of a dispatch: check the arguments, describe them as DispatchParams, get the outputs, and
// hand the call to the exchange's algorithm, in intranode.cpp or internode.cpp.

#include <algorithm>

#include "core/trace.hpp"
#include "exchange/bind.hpp"
#include "exchange/checks.hpp"
#include "exchange/dispatch_outputs.hpp"
#include "exchange/routing_shape.hpp"
#include "protocol/common/plan.hpp"

namespace moeferry {
namespace {

class Dispatch {
 public:
  Dispatch(CallScope& scope, const DispatchArgs& args)
      : scope_(scope), state_(scope.state()), args_(args), outputs_(scope, args, call_, result_) {}

  Dispatched run() {
    scope_.validate([&] {
      describe_rows();
      args_.handle ? describe_repeat() : describe_routing();
      describe_delivery();
      workers_ = scope_.workers(args_.options, call_.slot_bytes());
      if (!args_.handle) {
        const int buckets = state_.size + call_.placement.experts;
        workers_.num_sms = std::min(workers_.num_sms, LocalState::kTallyWords / (buckets + 1));
      }
      if (args_.row_factors.given() || args_.dot_with.given()) describe_weighing();
      // An Offer cannot describe tiles.
      call_.uses_pool = (args_.pool_allocator || !args_.allocator) && !args_.tiled_scales;
      scope_.algorithm().fit(scope_, call_, result_.handle.shape, workers_);
      outputs_.bind_for_start();
      // Otherwise the algorithm asks for these once it has the counts.
      if (!outputs_.sized_by_counts()) outputs_.bind_for_finish();
    });
    if (args_.zero_copy) {
      int& slot = state_.history.next_zero_copy_slot;
      slot = (slot + 1) % state_.options.zero_copy_slots;
    }
    result_.ticket = scope_.algorithm().dispatch(scope_, call_, outputs_, workers_);
    return std::move(result_);
  }

 private:
  void describe_rows() {
    const Device device = state_.options.device;
    require_matrix("x", args_.x, device);
    require_contiguous_columns("x", args_.x);
    call_.format = travel_format(args_);
    call_.x = rows_of(args_.x);
    if (args_.quantize != Quantize::kNone) require_element_alignment("x", args_.x);
    if (args_.quantize == Quantize::kNvfp4) {
      describe_global_scale();
    } else if (args_.scales.given()) {
      describe_scales();
    }
    call_.hidden = static_cast<int>(args_.x.cols);
    call_.layout = args_.layout;
  }

  void describe_scales() {
    const Matrix& scales = args_.scales;
    const int size = size_of(scales.dtype);
    require_matrix("scales", scales, state_.options.device);
    require_shape("scales", scales, args_.x.rows, scales.cols);
    if (size != 4) require_contiguous_columns("scales", scales);
    require(size == 4 || (!args_.column_major_scales && !args_.tiled_scales),
            args_.tiled_scales ? "tiled_scales" : "column_major_scales",
            " needs scales of a 4-byte dtype, not ", scales.dtype);
    call_.x.scales = static_cast<std::byte*>(scales.data);
    call_.x.scale_stride = scales.row_stride * size;
    call_.x.scale_step = size == 4 ? 4 * scales.col_stride : 4;
  }

  void describe_global_scale() {
    const Matrix& scale = args_.scales;
    constexpr std::string_view kName = "scales, the global scale of NVFP4,";
    require(scale.given(), "NVFP4 needs its global scale as scales: float32 [1, 1] or [tokens, 1]");
    require_matrix(kName, scale, state_.options.device);
    require_dtype(kName, scale, DType::kFloat32);
    require_shape(kName, scale, scale.rows == 1 ? 1 : args_.x.rows, 1);
    require_element_alignment(kName, scale);
    call_.x.scales = static_cast<std::byte*>(scale.data);
    call_.x.scale_stride = scale.rows == 1 ? 0 : 4 * scale.row_stride;
  }

  void describe_routing() {
    const Matrix& ids = args_.topk_idx;
    const bool host_wait = call_.host_waits = outputs_.sized_by_counts();
    const RoutingShape& shape = result_.handle.shape = routing_shape(state_, args_, host_wait);
    require_matrix("topk_idx", ids, state_.options.device);
    require(ids.dtype == DType::kInt32 || ids.dtype == DType::kInt64, "the dtype of topk_idx is ", ids.dtype,
            "; it must be int32 or int64");
    require_shape("topk_idx", ids, shape.tokens, shape.top_k);
    require_element_alignment("topk_idx", ids);
    if (const Matrix& weights = args_.topk_weights; weights.given()) {
      require_router_weights(weights, state_.options.device, shape.tokens, shape.top_k);
      call_.weights = {weights.data, weights.row_stride, weights.col_stride};
    }
    require(!host_wait || !scope_.capturing(),
            "a dispatch with a host wait cannot be captured in a CUDA graph; "
            "turn host_wait off");

    const int buckets = shape.ranks + shape.num_experts;
    const std::int64_t needed =
        lasting_bytes(shape.ranks, state_.placement.most_local_experts(shape.num_experts),
                      state_.spans_nodes()) +
        std::max(plan_bytes(buckets), kLeastMoverBytes);
    require(needed <= scope_.backend().workspace_bytes(), "num_experts is ", shape.num_experts,
            ", which needs ", needed, " bytes of shared memory on ", shape.ranks, " ranks; this GPU has ",
            scope_.backend().workspace_bytes());

    call_.op = Op::kDispatch;
    call_.ids = {ids.data, ids.row_stride, ids.col_stride};
    call_.wide_ids = ids.dtype == DType::kInt64;
    call_.placement = state_.placement.view(shape.num_experts);
    call_.local_experts = shape.local_experts;
    call_.tokens = static_cast<int>(shape.tokens);
    call_.top_k = shape.top_k;
    call_.by_top_k = Divisor(shape.top_k);
    call_.alignment = shape.alignment;
    call_.capacity = static_cast<int>(shape.capacity);
    call_.max_tokens = host_wait ? 0 : static_cast<int>(shape.max_tokens);
    call_.max_received = static_cast<int>(host_wait ? kMaxRows : shape.received);
    call_.rows = static_cast<int>(shape.rows);
    call_.weighted = shape.has_weights != 0;
    if (shape.layout == Layout::kPadded) call_.padded_rows = static_cast<int>(shape.max_tokens);
  }

  void describe_repeat() {
    const RoutingShape& shape = args_.handle->shape;
    require(!args_.topk_idx.given() && !args_.topk_weights.given(),
            "a dispatch with a handle takes no topk_idx or topk_weights");
    bind_handle(state_, *args_.handle, call_);
    require(args_.layout == shape.layout || args_.layout == Layout::kRank, "layout is ", args_.layout,
            ", but the handle serves only the ", shape.layout, " and rank layouts");
    require(args_.x.rows == shape.tokens, "x has ", args_.x.rows, " tokens, but the handle routes ",
            shape.tokens);
    result_.handle = *args_.handle;
    call_.op = Op::kRepeatDispatch;
    call_.alignment = shape.alignment;
    call_.capacity = static_cast<int>(shape.capacity);
    call_.rows = static_cast<int>(call_.by_expert() ? shape.rows : shape.received);
    if (!args_.zero_copy) return;
    const std::int64_t room = zero_copy_room(state_, call_.format);
    require(state_.options.zero_copy_slots > 0 && call_.rows <= room, "the output has ", call_.rows,
            " rows, but the zero-copy buffer has room for ", room,
            "; raise zero_copy_slots or zero_copy_rows");
  }

  void describe_delivery() {
    require(!args_.options.split || !args_.zero_copy,
            "a split call cannot be zero_copy: its start knows no final rows");
    require(!args_.tiled_scales || (!args_.zero_copy && !args_.column_major_scales),
            "tiled_scales excludes zero_copy and column_major_scales");
    if (args_.tiled_scales)
      require_within("with tiled_scales, the bytes of a row's scales", call_.format.scale_bytes, 4,
                     INT32_MAX / kTileRows);
    call_.split = args_.options.split;
    call_.zero_copy = args_.zero_copy;
    if (args_.zero_copy) call_.buffer = 2 * state_.history.next_zero_copy_slot;
    call_.may_push_early = args_.zero_copy && call_.padded_rows > 0 && state_.ends_views_at_combine();
    call_.column_major_scales = args_.column_major_scales;
    call_.zero_padding = args_.zero_padding && call_.by_expert() && call_.alignment > 1;
  }

  void describe_weighing() {
    const Matrix& factors = args_.row_factors;
    require(factors.given(), "dot_with needs row_factors");
    require(args_.handle && call_.by_expert(),
            "row_factors needs a repeat dispatch in the expert or slab layout");
    require(!call_.split && !call_.zero_copy && call_.format.scale_bytes == 0,
            "a dispatch with row_factors cannot be split, zero_copy, quantised or have scales");
    require_float("x, to be multiplied by row_factors,", args_.x.dtype);
    require_element_alignment("x", args_.x);
    require_matrix("row_factors", factors, args_.x.device);
    require_dtype("row_factors", factors, DType::kFloat32);
    require_shape("row_factors", factors, call_.rows, 1);
    require_element_alignment("row_factors", factors);
    require(factors.rows <= 1 || factors.row_stride == 1, "the row stride of row_factors is ",
            factors.row_stride, "; it must be 1");
    call_.weighs = true;
    call_.row_factors = static_cast<const float*>(factors.data);
    if (args_.dot_with.given())
      call_.dot_with = checked_rows("dot_with", args_.dot_with, args_.x, call_.rows);
  }

  CallScope& scope_;
  Exchange::State& state_;
  const DispatchArgs& args_;
  Workers workers_;
  DispatchParams call_;
  Dispatched result_;
  DispatchOutputs outputs_;
};

}  // namespace

Dispatched Exchange::dispatch(const DispatchArgs& args) {
  const TraceRange range("moeferry::dispatch");
  CallScope scope(*state_, args.options.stream);
  scope.raise_errors();
  return Dispatch(scope, args).run();
}

}  // namespace moeferry
