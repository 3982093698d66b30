#include "copy_engine.hpp"

#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>

namespace loopback {
namespace {

constexpr std::size_t kStageBytes = 1 << 20;

void check(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string("CUDA failed to ") + doing + ": error " + std::to_string(status));
}

/// It has a context of its own. In the rank's, a copy would queue behind a cudaFree,
/// which in turn waits for the kernel that waits for the copy.
class Engine {
 public:
  static Engine& get() {
    static auto* engine = new Engine;  // Never destroyed: the driver may be gone by then.
    return *engine;
  }

  /// Calls `copy(stage, done, count, stream)` for each piece that fits the stage.
  template <class Copy>
  void in_pieces(std::size_t bytes, const Copy& copy) {
    const std::lock_guard lock(mutex_);
    check(cuCtxSetCurrent(context_), "select the copy engine's context");
    // The rank may be capturing a graph.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    check(cuThreadExchangeStreamCaptureMode(&mode), "leave captures alone");
    for (std::size_t done = 0; done < bytes; done += kStageBytes) {
      copy(stage_, done, std::min(kStageBytes, bytes - done), stream_);
    }
  }

 private:
  Engine() {
    CUdevice device = 0;
    check(cuCtxGetDevice(&device), "find the rank's device");
#if CUDA_VERSION >= 13000
    check(cuCtxCreate(&context_, nullptr, 0, device), "create a context");
#else
    check(cuCtxCreate(&context_, 0, device), "create a context");
#endif
    check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
    check(cuMemHostAlloc(&stage_, kStageBytes, 0), "pin memory");
    check(cuCtxPopCurrent(nullptr), "return to the rank's context");
  }

  std::mutex mutex_;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  void* stage_ = nullptr;
};

CUdeviceptr address_of(const void* device) { return reinterpret_cast<CUdeviceptr>(device); }

}  // namespace

void start_copy_engine() { Engine::get(); }

void read_device(void* host, const void* device, std::size_t bytes) {
  Engine::get().in_pieces(bytes, [&](void* stage, std::size_t done, std::size_t count, CUstream stream) {
    check(cuMemcpyDtoHAsync(stage, address_of(device) + done, count, stream), "read GPU memory");
    check(cuStreamSynchronize(stream), "read GPU memory");
    std::memcpy(static_cast<std::byte*>(host) + done, stage, count);
  });
}

void write_device(void* device, const void* host, std::size_t bytes) {
  Engine::get().in_pieces(bytes, [&](void* stage, std::size_t done, std::size_t count, CUstream stream) {
    std::memcpy(stage, static_cast<const std::byte*>(host) + done, count);
    check(cuMemcpyHtoDAsync(address_of(device) + done, stage, count, stream), "write GPU memory");
    check(cuStreamSynchronize(stream), "write GPU memory");
  });
}

}  // namespace loopback
