#pragma once

#include <cstddef>
#include <cstdint>

namespace loopback {

// A network card's access to GPU memory: it launches no kernel, and works while the rank's kernels spin. All
// block until the bytes are in place, and throw std::runtime_error.

/// Takes the device of the calling thread. Only the first call has an effect.
void start_copy_engine();
void read_device(void* host, const void* device, std::size_t bytes);
void write_device(void* device, const void* host, std::size_t bytes);

}  // namespace loopback
