#include "exchange/checks.hpp"

namespace moeferry {

void require_matrix(std::string_view name, const Matrix& matrix, Device device) {
  const int size = size_of(matrix.dtype);
  require(size != 0, "the dtype of ", name, " is ", static_cast<int>(matrix.dtype), ", which is no DType");
  require(matrix.rows >= 0 && matrix.rows <= kMaxRows, name, " has ", matrix.rows, " rows; the limit is ",
          kMaxRows);
  require(matrix.cols >= 1 && matrix.cols <= kMaxRowBytes / size, name, " has ", matrix.cols,
          " columns; it must have from 1 to ", kMaxRowBytes / size);
  const bool on_device = matrix.device.kind == device.kind &&
                         (device.kind == DeviceKind::kCpu || matrix.device.index == device.index);
  require(on_device, name, " is on ", matrix.device, ", but the exchange is on ", device);
  require(matrix.data || matrix.rows == 0, name, " has ", matrix.rows, " rows, but its data is null");
}

void require_shape(std::string_view name, const Matrix& matrix, std::int64_t rows, std::int64_t cols) {
  require(matrix.rows == rows, name, " has ", matrix.rows, " rows; it must have ", rows);
  require(matrix.cols == cols, name, " has ", matrix.cols, " columns; it must have ", cols);
}

void require_dtype(std::string_view name, const Matrix& matrix, DType dtype) {
  require(matrix.dtype == dtype, "the dtype of ", name, " is ", matrix.dtype, "; it must be ", dtype);
}

void require_float(std::string_view name, DType dtype) {
  require(dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32, "the dtype of ",
          name, " is ", dtype, "; it must be bfloat16, float16 or float32");
}

void require_contiguous_columns(std::string_view name, const Matrix& matrix) {
  require(matrix.col_stride == 1 || matrix.cols == 1 || matrix.rows == 0, "the column stride of ", name,
          " is ", matrix.col_stride, "; it must be 1");
}

void require_element_alignment(std::string_view name, const Matrix& matrix) {
  const std::uintptr_t excess = reinterpret_cast<std::uintptr_t>(matrix.data) % size_of(matrix.dtype);
  require(excess == 0, name, " starts ", excess, " bytes past a multiple of its element size, ",
          size_of(matrix.dtype));
}

void require_router_weights(const Matrix& weights, Device device, std::int64_t tokens, std::int64_t top_k) {
  require_matrix("topk_weights", weights, device);
  require_dtype("topk_weights", weights, DType::kFloat32);
  require_shape("topk_weights", weights, tokens, top_k);
  require_element_alignment("topk_weights", weights);
}

}  // namespace moeferry
