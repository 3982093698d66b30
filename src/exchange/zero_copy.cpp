#include "exchange/zero_copy.hpp"

#include <algorithm>
#include <utility>

#include "exchange/checks.hpp"

namespace moeferry {

std::byte* zero_copy_buffer(const CallScope& scope, int buffer) {
  return scope.arena() + scope.state().layout.zero_copy(buffer);
}

int zero_copy_buffer_around(const CallScope& scope, const void* data) {
  const ArenaSizes& sizes = scope.state().layout.sizes;
  if (sizes.zero_copy_buffers == 0) return -1;
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(zero_copy_buffer(scope, 0));
  const std::uintptr_t buffer = offset / sizes.zero_copy_buffer;
  return std::cmp_less(buffer, sizes.zero_copy_buffers) ? static_cast<int>(buffer) : -1;
}

int zero_copy_buffer_at(const CallScope& scope, const void* data) {
  const int buffer = zero_copy_buffer_around(scope, data);
  return buffer >= 0 && zero_copy_buffer(scope, buffer) == data ? buffer : -1;
}

Array view_of_arena(const CallScope& scope, std::byte* data, DType dtype, std::int64_t rows,
                    std::int64_t cols) {
  Exchange::State& state = scope.state();
  const Matrix matrix = Matrix::dense(data, dtype, state.options.device, rows, cols);
  const std::shared_ptr<void>& mappings = scope.backend().arenas().mappings;
  const int buffer = zero_copy_buffer_around(scope, data);
  if (buffer < 0) return {matrix, Memory(mappings, data)};
  state.views.resize(state.layout.sizes.zero_copy_buffers);
  BufferViews& views = state.views[buffer];
  std::shared_ptr<void> owner = views.owner.lock();
  if (!owner) views = {owner = std::make_shared<std::shared_ptr<void>>(mappings)};
  views.end = std::max(views.end, data - scope.arena() + rows * cols * size_of(dtype));
  return {matrix, Memory(owner, data)};
}

std::vector<ByteRange> ranges_in_views(const Exchange::State& state) {
  std::vector<ByteRange> ranges;
  for (int buffer = 0; buffer < std::ssize(state.views); ++buffer) {
    const BufferViews& views = state.views[buffer];
    if (views.owner.expired()) continue;
    ranges.push_back(
        {state.layout.zero_copy(buffer), std::min(views.end, state.layout.zero_copy(buffer + 1))});
  }
  return ranges;
}

Array Exchange::combine_buffer(const Matrix& dispatched_x, DType dtype, std::int64_t hidden, Stream stream) {
  CallScope scope(*state_, stream);
  require_float("the combine buffer", dtype);
  require_within("hidden", hidden, 1, kMaxRowBytes / size_of(dtype));
  require_within("the rows of x", dispatched_x.rows, 0, kMaxRows);
  require(state_->options.zero_copy_slots > 0,
          "combine_buffer needs an exchange with zero_copy_slots; it has 0");
  // An empty tensor may have lost its address, and any buffer will do for it.
  const int buffer = dispatched_x.rows == 0 ? 0 : zero_copy_buffer_at(scope, dispatched_x.data);
  require(buffer >= 0 && buffer % 2 == 0, "x is not the result of a zero-copy dispatch on this exchange");
  const std::int64_t bytes = dispatched_x.rows * hidden * size_of(dtype);
  // The size depends on the routing, so the peers may pass this check and go on to the combine. Rejecting
  // fails it.
  scope.validate([&] {
    require(bytes <= state_->layout.sizes.zero_copy_buffer, dispatched_x.rows, " rows of ", hidden, " ",
            dtype, " need ", bytes, " bytes, but the zero-copy buffer has ",
            state_->layout.sizes.zero_copy_buffer, "; raise zero_copy_rows or hidden");
  });

  scope.algorithm().await_readers(scope);
  return view_of_arena(scope, zero_copy_buffer(scope, buffer + 1), dtype, dispatched_x.rows, hidden);
}

}  // namespace moeferry
