#pragma once

// The zero-copy buffers of this rank's arena. Slot s has buffer 2s for dispatch, and 2s + 1 for combine.

#include "exchange/call_scope.hpp"

namespace moeferry {

std::byte* zero_copy_buffer(const CallScope& scope, int buffer);
/// The buffer in which `data` lies, or -1.
int zero_copy_buffer_around(const CallScope& scope, const void* data);
/// The buffer that starts at `data`, or -1.
int zero_copy_buffer_at(const CallScope& scope, const void* data);

/// A dense array at `data` that keeps the arena mapped.
Array view_of_arena(const CallScope& scope, std::byte* data, DType dtype, std::int64_t rows,
                    std::int64_t cols);
/// The parts of the arena that such arrays still hold.
std::vector<ByteRange> ranges_in_views(const Exchange::State& state);

}  // namespace moeferry
