#pragma once

#include <array>

#include "core/hop.hpp"
#include "memory/cuda_scopes.hpp"

namespace moeferry {

/// Puts the transfers of a GPU's hop on a stream of their own when they are to overlap the caller's. Make and
/// use it with its device selected.
class Lanes {
 public:
  Lanes() {
    check_cuda(cudaGetDevice(&device_), "find the current device");
    int least = 0;
    int greatest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "find the stream priorities");
    // Other nodes wait for this stream.
    check_cuda(cudaStreamCreateWithPriority(&side_, cudaStreamNonBlocking, greatest), "create a stream");
  }
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes() { cudaStreamDestroy(side_); }

  /// Calls `queue(stream)` with the stream that the shipment is to take.
  template <class Queue>
  void start(const Shipment& shipment, Stream on, Queue&& queue) {
    auto* stream = static_cast<cudaStream_t>(on);
    forked_[shipment.lane] = shipment.overlaps;
    cudaStreamCaptureStatus capture{};
    check_cuda(cudaStreamIsCapturing(stream, &capture), "start a transfer");
    was_captured_ |= capture != cudaStreamCaptureStatusNone;
    if (!shipment.overlaps) return queue(stream);
    cudaEvent_t event = events_[shipment.lane].get();
    check_cuda(cudaEventRecord(event, stream), "start a transfer");
    check_cuda(cudaStreamWaitEvent(side_, event), "start a transfer");
    queue(side_);
    check_cuda(cudaEventRecord(event, side_), "start a transfer");

    if (capture == cudaStreamCaptureStatusNone)
      check_cuda(cudaEventRecord(last_eager_.get(), side_), "start a transfer");
  }

  void finish(int lane, Stream stream) const {
    if (!forked_[lane]) return;
    check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), events_[lane].get()),
               "finish a transfer");
  }

  /// From any thread.
  bool idle() const {
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    return cudaEventQuery(last_eager_.get()) != cudaErrorNotReady;
  }

  /// Waits for the transfers that the back end's drain() may miss. Waiting for the device would end any
  /// capture of the caller's, so it does that only if a graph may hold some.
  void drain() const {
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    log_cuda(was_captured_ ? cudaDeviceSynchronize() : cudaEventSynchronize(last_eager_.get()),
             "end the transfers");
  }

 private:
  int device_ = 0;
  cudaStream_t side_ = nullptr;
  std::array<Event, 2> events_;
  /// Those of the lanes cannot be queried once they have been captured.
  Event last_eager_;
  std::array<bool, 2> forked_{};
  bool was_captured_ = false;
};

}  // namespace moeferry
