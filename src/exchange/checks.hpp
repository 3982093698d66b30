#pragma once

// Argument checks. Each throws InvalidArgument with the argument, its value and the limit.

#include <cstdint>
#include <string_view>

#include "core/text.hpp"
#include "moeferry/calls.hpp"
#include "moeferry/error.hpp"

namespace moeferry {

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) [[unlikely]] {
    throw InvalidArgument(text(message...));
  }
}

inline void require_within(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  require(value >= least && value <= most, name, " is ", value, "; it must be from ", least, " to ", most);
}

template <class Enum>
void require_enum(std::string_view name, Enum value, Enum last) {
  require_within(name, static_cast<int>(value), 0, static_cast<int>(last));
}

/// A known dtype, sizes within the limits, and data on `device` if there is any.
void require_matrix(std::string_view name, const Matrix& matrix, Device device);
void require_shape(std::string_view name, const Matrix& matrix, std::int64_t rows, std::int64_t cols);
void require_dtype(std::string_view name, const Matrix& matrix, DType dtype);
void require_float(std::string_view name, DType dtype);
void require_contiguous_columns(std::string_view name, const Matrix& matrix);
/// For arrays that are read an element at a time.
void require_element_alignment(std::string_view name, const Matrix& matrix);
void require_router_weights(const Matrix& weights, Device device, std::int64_t tokens, std::int64_t top_k);

}  // namespace moeferry
