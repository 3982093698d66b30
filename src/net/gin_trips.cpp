#include "net/gin_trips.hpp"

#include <thread>

#include "net/trip_kernels.hpp"
#include "protocol/work.hpp"
#include "system/deadline.hpp"

namespace moeferry::gin {
namespace {

const void* trip_kernel_for(const Work& work) {
  if (const auto* dispatch = std::get_if<TripStep<DispatchParams>>(&work.params))
    return gpu::trip_dispatch_kernel(gpu::extra_for(*dispatch));
  if (const auto* combine = std::get_if<TripStep<CombineParams>>(&work.params))
    return gpu::trip_combine_kernel(combine->format.dtype);
  return gpu::trip_control_kernel();
}

/// Loading a kernel at its first launch would wait for a peer that waits for this rank.
void load_trip_kernels(int device) {
  int shared_bytes = 0;
  check_cuda(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "describe the GPU");
  using namespace gpu;
  for (const void* kernel : {trip_dispatch_kernel(Extra::kNone), trip_dispatch_kernel(Extra::kWeighing),
                             trip_dispatch_kernel(Extra::kMicroscaling),
                             trip_combine_kernel(DType::kBFloat16), trip_combine_kernel(DType::kFloat16),
                             trip_combine_kernel(DType::kFloat32), trip_control_kernel(), flush_kernel()}) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
               "load the kernels");
  }
}

}  // namespace

TripPort::TripPort(int device, const Port& port, const GinLinks& links) : device_(device) {
  load_trip_kernels(device);
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, sizeof(std::uint32_t), cudaHostAllocMapped), "allocate GIN's port");
  gives_up_ = owned_on(device, new (memory) std::uint32_t{0},
                       [](std::uint32_t* last) { log_cuda(cudaFreeHost(last), "free GIN's port"); });
  check_cuda(cudaMalloc(&memory, sizeof(gpu::GinPuts)), "allocate GIN's port");
  puts_ = owned_on(device, static_cast<gpu::GinPuts*>(memory),
                   [](gpu::GinPuts* last) { log_cuda(cudaFree(last), "free GIN's port"); });

  gpu::GinPuts puts{port.communicator, port.window, links.contexts(), links.first_trip_signal()};
  puts.communicator.abortFlag = gives_up_.get();
  for (const GinLinks::Link& link : links.all())
    puts.links[link.peer] = {static_cast<std::int16_t>(link.here), static_cast<std::int16_t>(link.there)};
  check_cuda(cudaMemcpyAsync(memory, &puts, sizeof(puts), cudaMemcpyHostToDevice, stream_.get()),
             "copy GIN's port");
  stream_.wait("copy GIN's port");
}

Puts TripPort::puts() const noexcept { return {puts_.get(), trip_kernel_for}; }

void TripPort::flush() {
  const BeforeExit in_time;
  if (!in_time) return;
  const OnDevice on_device(device_);
  const BesideCaptures beside_captures;
  const gpu::GinPuts* puts = puts_.get();
  void* argument = static_cast<void*>(&puts);
  check_cuda(cudaLaunchKernel(flush_kernel(), dim3(1), dim3(kThreads), &argument, 0, stream_.get()),
             "flush GIN");
  const Deadline deadline(std::chrono::nanoseconds{kFlushPatienceNs});
  while (cudaStreamQuery(stream_.get()) == cudaErrorNotReady && !deadline.passed())
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  const std::atomic_ref gives_up(*gives_up_);
  gives_up = 1;
  const cudaError_t ended = cudaStreamSynchronize(stream_.get());
  gives_up = 0;
  check_cuda(ended, "flush GIN");
}

}  // namespace moeferry::gin
