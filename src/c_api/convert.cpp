#include "c_api/convert.hpp"

#include "c_api/boundary.hpp"

namespace moeferry::c_api {
namespace {

/// The C constants are cast to the C++ enumerations.
template <class Enum>
constexpr bool same(int constant, Enum value) {
  return constant == static_cast<int>(value);
}
static_assert(same(MOEFERRY_INVALID_ARGUMENT, Status::kInvalidArgument) &&
              same(MOEFERRY_MISMATCH, Status::kMismatch) &&
              same(MOEFERRY_PEER_TIMEOUT, Status::kPeerTimeout) &&
              same(MOEFERRY_PEER_LOST, Status::kPeerLost) && same(MOEFERRY_ABORTED, Status::kAborted) &&
              same(MOEFERRY_SYSTEM_ERROR, Status::kSystem));
static_assert(same(MOEFERRY_FLOAT32, DType::kFloat32) && same(MOEFERRY_FLOAT4_E2M1X2, DType::kFloat4E2M1x2) &&
              same(MOEFERRY_INT64, DType::kInt64));
static_assert(same(MOEFERRY_DEVICE_CUDA, DeviceKind::kCuda) &&
              same(MOEFERRY_LAYOUT_PADDED, Layout::kPadded) &&
              same(MOEFERRY_QUANTIZE_NVFP4, Quantize::kNvfp4) &&
              same(MOEFERRY_REDUCE_AT_HOME, Reduction::kAtHome) &&
              same(MOEFERRY_OUTPUT_ROW_WEIGHTS, Output::kRowWeights) &&
              same(MOEFERRY_TRANSPORT_HOST, Transport::kHost));

Device device_of(moeferry_device device) { return {static_cast<DeviceKind>(device.kind), device.index}; }

Matrix matrix_of(const moeferry_matrix& matrix) {
  if (matrix.rows == 0 && matrix.cols == 0) return {};
  return {matrix.data,
          static_cast<DType>(matrix.dtype),
          device_of(matrix.device),
          matrix.rows,
          matrix.cols,
          matrix.row_stride,
          matrix.col_stride};
}

const Handle* handle_of(const moeferry_dispatched* routing) {
  return routing != nullptr ? &routing->dispatched.handle : nullptr;
}

Allocator allocator_of(const moeferry_dispatch_args& args) {
  if (args.allocate == nullptr) return {};
  return [allocate = args.allocate, context = args.allocate_context](Output output, DType dtype,
                                                                     std::int64_t rows, std::int64_t cols) {
    void* data = allocate(context, static_cast<int32_t>(output), static_cast<int32_t>(dtype), rows, cols);
    if (data == nullptr && rows != 0 && cols != 0) {
      throw SystemError(text("the allocate callback returned null for ", rows, " x ", cols, " ", dtype));
    }
    return Memory(Memory(), data);
  };
}

template <class Word>
const Word* words_at(const Memory& memory, std::int64_t offset) {
  return memory ? static_cast<const Word*>(memory.get()) + offset : nullptr;
}

}  // namespace

Options from_c(const moeferry_options* pointer) {
  const moeferry_options given = sized(pointer, "options");
  Options options{
      .device = device_of(given.device),
      .num_experts = given.num_experts,
      .hidden = given.hidden,
      .top_k = given.top_k,
      .max_tokens = given.max_tokens,
      .dtype = static_cast<DType>(given.dtype),
      .arena_bytes = given.arena_bytes,
      .split_tokens = given.split_tokens,
      .zero_copy_slots = given.zero_copy_slots,
      .zero_copy_rows = given.zero_copy_rows,
      .maskable = given.maskable != 0,
      .transport = static_cast<Transport>(given.transport),
      .node = given.node != nullptr ? given.node : "",
      .timeout = std::chrono::duration<double>(given.timeout_seconds),
      .num_sms = given.num_sms,
      .replay_timeout = std::chrono::duration<double>(given.replay_timeout_seconds),
      .trap_on_error = given.trap_on_error != 0,
      .local_sms = given.local_sms == 0 ? std::nullopt : std::optional(std::max(given.local_sms, 0)),
      .at_home_top_k = given.at_home_top_k};
  if (given.pool_bytes != 0) options.pool_bytes = std::max<std::int64_t>(given.pool_bytes, 0);
  if (given.placement != nullptr) {
    if (given.num_experts < 1 || given.num_experts > kMaxExperts) {
      throw InvalidArgument(
          text("num_experts is ", given.num_experts, ", but a placement needs from 1 to ", kMaxExperts));
    }
    options.placement.assign(given.placement, given.placement + given.num_experts);
  }
  if (given.interrupted != nullptr) {
    options.interrupted = [poll = given.interrupted, context = given.interrupted_context] {
      return poll(context) != 0;
    };
  }
  return options;
}

DispatchArgs from_c(const moeferry_dispatch_args* pointer) {
  const moeferry_dispatch_args args = sized(pointer, "args");
  return {.x = matrix_of(args.x),
          .scales = matrix_of(args.scales),
          .topk_idx = matrix_of(args.topk_idx),
          .topk_weights = matrix_of(args.topk_weights),
          .handle = handle_of(args.routing),
          .layout = static_cast<Layout>(args.layout),
          .num_experts = args.num_experts,
          .alignment = args.alignment == 0 ? 1 : args.alignment,
          .zero_padding = args.no_zero_padding == 0,
          .quantize = static_cast<Quantize>(args.quantize),
          .column_major_scales = args.column_major_scales != 0,
          .host_wait = args.no_host_wait == 0,
          .max_tokens = args.max_tokens,
          .capacity = args.capacity,
          .zero_copy = args.zero_copy != 0,
          .allocator = allocator_of(args),
          .options = {args.stream, args.num_sms, args.split != 0},
          .tiled_scales = args.tiled_scales != 0};
}

CombineArgs from_c(const moeferry_combine_args* pointer) {
  const moeferry_combine_args args = sized(pointer, "args");
  return {.x = matrix_of(args.x),
          .out = matrix_of(args.out),
          .bias = {matrix_of(args.bias[0]), matrix_of(args.bias[1])},
          .handle = handle_of(args.routing),
          .rank_layout = args.rank_layout != 0,
          .weighted = args.unweighted == 0,
          .topk_weights = matrix_of(args.topk_weights),
          .reduction = static_cast<Reduction>(args.reduction),
          .fp8_wire = args.fp8_wire != 0,
          .zero_copy = args.zero_copy != 0,
          .options = {args.stream, args.num_sms, args.split != 0},
          .slot_weights = matrix_of(args.slot_weights),
          .signals = {matrix_of(args.signals), args.signal_value, args.signal_rows}};
}

moeferry_matrix to_c(const Matrix& matrix) {
  if (!matrix.given()) return {};
  return {.data = matrix.data,
          .rows = matrix.rows,
          .cols = matrix.cols,
          .row_stride = matrix.row_stride,
          .col_stride = matrix.col_stride,
          .device = {static_cast<std::int32_t>(matrix.device.kind), matrix.device.index},
          .dtype = static_cast<std::int32_t>(matrix.dtype)};
}

moeferry_shape to_c(const RoutingShape& shape) {
  const RoutingOffsets at = offsets_of(shape);
  return {.exchange_id = shape.exchange_id,
          .layout = static_cast<std::int32_t>(shape.layout),
          .ranks = shape.ranks,
          .num_experts = shape.num_experts,
          .local_experts = shape.local_experts,
          .top_k = shape.top_k,
          .alignment = shape.alignment,
          .has_weights = shape.has_weights,
          .nodes = shape.nodes,
          .carried = shape.carried,
          .host_waited = shape.host_waited,
          .tokens = shape.tokens,
          .max_tokens = shape.max_tokens,
          .capacity = shape.capacity,
          .received = shape.received,
          .rows = shape.rows,
          .sent_words = at.sent_words,
          .received_words = at.received_words};
}

moeferry_outputs to_c(const Dispatched& dispatched) {
  const Handle& handle = dispatched.handle;
  const RoutingOffsets at = offsets_of(handle.shape);
  return {.x = to_c(dispatched.x),
          .scales = to_c(dispatched.scales),
          .topk_idx = to_c(dispatched.topk_idx),
          .row_weights = to_c(dispatched.row_weights),
          .local_experts = handle.shape.local_experts,
          .received = handle.shape.received,
          .counts = words_at<int32_t>(handle.sent, at.counts),
          .offsets = words_at<int32_t>(handle.sent, at.offsets),
          .rank_starts = words_at<int32_t>(handle.sent, at.rank_starts),
          .sources = words_at<int32_t>(handle.received, at.sources),
          .slot_rows = words_at<int32_t>(handle.received, at.slot_rows),
          .weights = words_at<float>(handle.received, at.weights),
          .host_counts = dispatched.host_counts.empty() ? nullptr : dispatched.host_counts.data(),
          .ticket = dispatched.ticket};
}

}  // namespace moeferry::c_api
