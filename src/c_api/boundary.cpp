#include "c_api/boundary.hpp"

#include <new>

#include "group/system.hpp"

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
static_assert(same(MOEFERRY_DEVICE_CUDA, DeviceKind::kCuda) && same(MOEFERRY_LAYOUT_SLAB, Layout::kSlab) &&
              same(MOEFERRY_QUANTIZE_FP8_UE8M0, Quantize::kFp8Ue8m0) &&
              same(MOEFERRY_REDUCE_AT_HOME, Reduction::kAtHome) &&
              same(MOEFERRY_OUTPUT_ROW_WEIGHTS, Output::kRowWeights));

}  // namespace

moeferry_status guarded(moeferry_error** error, const std::function<void()>& body) noexcept {
  const std::optional<Error> thrown = error_of(body);
  if (error != nullptr) *error = thrown ? new (std::nothrow) moeferry_error{*thrown} : nullptr;
  return thrown ? static_cast<moeferry_status>(thrown->status()) : MOEFERRY_OK;
}

Matrix from_c(const moeferry_matrix& matrix) {
  if (matrix.rows == 0 && matrix.cols == 0) return {};
  return {matrix.data,           static_cast<DType>(matrix.dtype),
          from_c(matrix.device), matrix.rows,
          matrix.cols,           matrix.row_stride,
          matrix.col_stride};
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

}  // namespace moeferry::c_api

const char* moeferry_error_message(const moeferry_error* error) {
  return error != nullptr ? error->error.what() : "";
}

int32_t moeferry_error_ranks(const moeferry_error* error, const int32_t** ranks) {
  if (ranks != nullptr) *ranks = error != nullptr ? error->error.ranks().data() : nullptr;
  return error != nullptr ? static_cast<int32_t>(error->error.ranks().size()) : 0;
}

void moeferry_error_free(moeferry_error* error) { delete error; }
