#include "cuda/backend.hpp"

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>

#include "core/sm_limits.hpp"
#include "cuda/kernels.hpp"
#include "cuda/resources.hpp"
#include "memory/cuda_graph.hpp"
#include "memory/cuda_scopes.hpp"
#include "protocol/common/rank_view.hpp"
#include "protocol/intranode/decode.hpp"
#include "protocol/work.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

bool bulk_copies_allowed() {
  const std::string value = environment("MOEFERRY_BULK_COPIES", "1");
  if (value != "0" && value != "1") {
    throw InvalidArgument(text("MOEFERRY_BULK_COPIES is \"", value, "\"; it must be 0 or 1"));
  }
  return value == "1";
}

/// `source` keeps the memory pool of `block` alive.
void free_output(std::byte* block, cudaStream_t stream, int device, const std::shared_ptr<void>& source) {
  const OnDevice on_device(device);
  const BesideCaptures beside_captures;
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  const cudaError_t asked = cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph);
  if (asked != cudaSuccess || status != cudaStreamCaptureStatusActive)
    return log_cuda(cudaFreeAsync(block, stream), "free an output");
  // A capture can free only what it has allocated, so the block goes when the graph does. For memory from a
  // pool, cudaFree() does not wait for the kernels that use it.
  const auto free = [source](std::byte* last) {
    log_cuda(wait_for_device(), "free an output");
    log_cuda(cudaFree(last), "free an output");
  };
  error_of([&] { keep_alive_with(graph, owned_on(device, block, free)); });
}

std::vector<const void*> kernels_for(bool spans_nodes) {
  using namespace gpu;
  std::vector<const void*> kernels{control_kernel(), signalled_combine_kernel()};
  if (spans_nodes) {
    kernels.push_back(internode_control_kernel());
    for (const Extra extra : {Extra::kNone, Extra::kWeighing, Extra::kMicroscaling})
      kernels.push_back(internode_dispatch_kernel(extra));
  } else {
    kernels.insert(kernels.end(),
                   {dispatch_kernel(Extra::kWeighing), dispatch_kernel(Extra::kMicroscaling),
                    pipelined_dispatch_kernel(), copy_behind_kernel(), decode_combine_kernel()});
    for (const Path path : {Path::kDirect, Path::kMailbox, Path::kSenderStage})
      kernels.insert(kernels.end(),
                     {decode_dispatch_kernel(path, false), decode_dispatch_kernel(path, true)});
  }
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    kernels.push_back(spans_nodes ? internode_combine_kernel(dtype) : combine_kernel(dtype));
    if (!spans_nodes)
      kernels.insert(kernels.end(), {pipelined_combine_kernel(dtype), sum_ahead_kernel(dtype)});
  }
  return kernels;
}

/// Orders each call after the one before it, whatever their streams.
class CallOrder {
 public:
  void before_call(cudaStream_t stream) const {
    if (!any_ || (stream == stream_ && stream != cudaStreamPerThread)) return;
    check_cuda(cudaStreamWaitEvent(stream, event_.get()), "order a call after the previous one");
  }

  void after_call(cudaStream_t stream) {
    check_cuda(cudaEventRecord(event_.get(), stream), "record the end of a call");
    stream_ = stream;
    any_ = true;
  }

  void forget() { any_ = false; }
  cudaEvent_t event() const { return event_.get(); }

 private:
  Event event_;
  cudaStream_t stream_ = nullptr;
  bool any_ = false;
};

/// Made while its device is selected.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(BackendSetup setup)
      : setup_(std::move(setup)), device_(setup_.device.index), resources_(gpu::Resources::create(setup_)) {
    resources_->peer_pool = pool;
    resources_->monitor->timeout_ns = nanoseconds_in(setup_.timeout);
    // Blocks wait for one another, so those of all ranks on this GPU must be resident at once.
    const int sms = attribute(cudaDevAttrMultiProcessorCount);
    if (sms < setup_.arenas.ranks_on_device) {
      throw InvalidArgument(
          text(setup_.arenas.ranks_on_device, " ranks share a GPU that has only ", sms, " SMs"));
    }
    // The transport's kernels wait for other nodes meanwhile, and must find room too.
    const bool spans_nodes = setup_.topology.nodes() > 1;
    const int share = sms / setup_.arenas.ranks_on_device / (spans_nodes ? 2 : 1);
    max_sms_ =
        std::clamp(std::min(share, most_waiting_sms(sms, setup_.arenas.ranks_on_device)), 1, kMaxBlocks);
    own_sms_ = std::min(sms / setup_.arenas.ranks_on_device, kMaxBlocks);
    // Two such calls and a collective fit on the GPU together.
    default_sms_ = spans_nodes ? kUsualSms : std::max((sms - kSpareSms) / 2, kUsualSms);
    shared_bytes_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    // This also loads them. Loading a kernel at its first launch would wait for a peer that waits for this
    // rank.
    for (const void* kernel : kernels_for(spans_nodes)) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_),
                 "load the kernels");
    }
    // Code that was compiled for an older GPU does not wait for the kernel before it.
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, gpu::control_kernel()), "describe the kernels");
    launches_early_ = !spans_nodes && attributes.ptxVersion >= 90;
  }

  /// A graph that is replayed from now on fails at its first long wait.
  ~CudaBackend() override {
    halt();
    if (net && net->puts().port) error_of([&] { keep_kernels_off_the_port(); });
    // Freeing memory waits for the device, where an unfinished split call may have left the transport
    // waiting.
    net.reset();
    if (has_graphs()) error_of([&] { gpu::watch_orphaned_graphs(resources_, setup_.rank); });
  }

  void halt() noexcept override { store_release(&resources_->monitor->halt, 1); }
  void mark_gone(int rank) noexcept override { store_release(&resources_->monitor->gone[rank], 1); }

  bool idle() override {
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    const cudaError_t status = cudaEventQuery(eager_.event());
    if (status != cudaErrorNotReady) check_cuda(status, "run a call");
    return status == cudaSuccess;
  }

  void drain() override {
    const BeforeExit in_time;
    if (!in_time) return;
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    check_cuda(has_graphs() ? wait_for_device() : cudaEventSynchronize(eager_.event()), "run a call");
  }

  void run(Work& work, const LaunchConfig& config) override {
    const OnDevice on_device(device_);
    auto* stream = static_cast<cudaStream_t>(config.stream);
    CallOrder& order = order_on(stream, config.capture);
    order.before_call(stream);
    std::visit([&](auto& call) { launch(call, work, config); }, work.params);
    order.after_call(stream);
  }

  void follow(Stream on) override {
    const OnDevice on_device(device_);
    auto* stream = static_cast<cudaStream_t>(on);
    order_on(stream, capture_on(on)).before_call(stream);
  }

  Stream own_stream() const noexcept override { return own_stream_.get(); }

  CaptureId capture_on(Stream stream) override {
    const OnDevice on_device(device_);
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    check_cuda(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
               "inspect the call's stream");
    if (status == cudaStreamCaptureStatusNone) return 0;
    // A capture that has been invalidated has no id, and CUDA will refuse whatever is queued on it.
    return status == cudaStreamCaptureStatusActive ? id + 1 : UINT64_MAX;
  }

  void keep_with_graph(Stream stream, std::shared_ptr<void> object) override {
    const OnDevice on_device(device_);
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph),
               "inspect the call's stream");
    if (status == cudaStreamCaptureStatusActive) keep_alive_with(graph, std::move(object));
  }

  std::uintptr_t order_of(Stream stream) const noexcept override {
    // This handle names another stream in each thread. Odd numbers past CUDA's own handles are no address.
    static std::atomic<std::uintptr_t> threads = 0;
    thread_local const std::uintptr_t this_thread = 2 * ++threads + 1;
    if (stream == cudaStreamPerThread) return this_thread;
    return reinterpret_cast<std::uintptr_t>(stream ? stream : cudaStreamLegacy);
  }

  bool has_graphs() const noexcept override { return capture_ != 0; }
  int max_sms() const noexcept override { return max_sms_; }
  int own_sms() const noexcept override { return own_sms_; }
  int default_sms() const noexcept override { return default_sms_; }
  std::int64_t workspace_bytes() const noexcept override { return shared_bytes_ - gpu::kReservedBytes; }

  Memory allocate(std::int64_t bytes, Stream on) override {
    if (capture_on(on) != 0)
      throw InvalidArgument("a dispatch that is captured in a CUDA graph needs an allocator");
    const OnDevice on_device(device_);
    auto* stream = static_cast<cudaStream_t>(on);
    void* memory = nullptr;
    check_cuda(
        cudaMallocFromPoolAsync(&memory, std::max<std::int64_t>(bytes, 1), resources_->pool.get(), stream),
        "allocate an output");
    return {memory, [stream, device = device_, source = resources_->pool](void* data) {
              free_output(static_cast<std::byte*>(data), stream, device, source);
            }};
  }

  void trim() override {
    const OnDevice on_device(device_);
    check_cuda(cudaMemPoolTrimTo(resources_->pool.get(), 0), "trim a memory pool");
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const OnDevice on_device(device_);
    const BesideCaptures beside_captures;
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own_stream_.get()), "copy a rank's state");
    own_stream_.wait("copy a rank's state");
  }

  Monitor& monitor() noexcept override { return *resources_->monitor; }

  const RoundRows* round_rows() const noexcept override { return resources_->round_rows; }

  void read_counters(Counters& out) override {
    const OnDevice on_device(device_);
    check_cuda(cudaMemcpyAsync(&out, &resources_->local->counters, sizeof(out), cudaMemcpyDeviceToHost,
                               own_stream_.get()),
               "read the statistics");
    own_stream_.wait("read the statistics");
  }

  const Arenas& arenas() const noexcept override { return setup_.arenas; }
  std::shared_ptr<LocalState> local_state() const override { return {resources_, resources_->local}; }

 private:
  /// The port goes with the transport, and a graph may replay a trip after that. A kernel that finds the
  /// exchange broken ends before it touches the port.
  void keep_kernels_off_the_port() {
    const BeforeExit in_time;
    if (!in_time) return;
    if (has_graphs()) {
      const BesideCaptures beside_captures;
      // As in a sleep, the high half leaves it to the first such kernel to report the breakdown.
      auto* high_half = reinterpret_cast<std::uint32_t*>(&resources_->local->broken) + 1;
      check_cuda(cudaMemsetAsync(high_half, 1, sizeof(*high_half), own_stream_.get()), "close the exchange");
      own_stream_.wait("close the exchange");
    }
    drain();
  }

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device_), "describe the GPU");
    return value;
  }

  template <class Params>
  bool decodes(const Params& call) const {
    return bulk_copies_ &&
           is_decode(call, workspace_bytes() - lasting_bytes(call.view.ranks, call.local_experts, false));
  }

  template <class Params>
  const void* kernel_for([[maybe_unused]] const Params& call) const {
    if constexpr (!MovesRows<Params>) {
      return Params::kSpansNodes ? gpu::internode_control_kernel() : gpu::control_kernel();
    } else if constexpr (std::same_as<Params, SignalledParams>) {
      return gpu::signalled_combine_kernel();
    } else if constexpr (std::same_as<Params, SumAheadParams>) {
      return gpu::sum_ahead_kernel(call.format.dtype);
    } else if constexpr (std::same_as<Params, CopyBehindParams>) {
      return gpu::copy_behind_kernel();
    } else if constexpr (Params::kSpansNodes && Combines<Params>) {
      return gpu::internode_combine_kernel(call.format.dtype);
    } else if constexpr (Params::kSpansNodes) {
      return gpu::internode_dispatch_kernel(gpu::extra_for(call));
    } else if constexpr (Params::kPipelined) {
      return Combines<Params> ? gpu::pipelined_combine_kernel(call.format.dtype)
                              : gpu::pipelined_dispatch_kernel();
    } else if constexpr (Combines<Params>) {
      return decodes(call) ? gpu::decode_combine_kernel() : gpu::combine_kernel(call.format.dtype);
    } else {
      return decodes(call) ? gpu::decode_dispatch_kernel(call.path, call.placement.table != nullptr)
                           : gpu::dispatch_kernel(gpu::extra_for(call));
    }
  }

  template <class Params>
  void launch(Params& call, const Work& work, const LaunchConfig& config) const {
    call.view =
        rank_view_of(setup_, resources_->local, resources_->monitor, config.num_sms, config.capture != 0);
    if constexpr (Dispatches<Params>) {
      if (call.placement.table) call.placement.table = resources_->placement;
    }
    if constexpr (Params::kSpansNodes) {
      call.step.locations = resources_->locations;
      call.step.round_rows = resources_->round_rows;
    }
    if constexpr (Params::kPipelined) call.pass.by_local_blocks = Divisor(config.local_sms);
    const Arenas& arenas = setup_.arenas;
    const int shared_bytes =
        MovesRows<Params> ? shared_bytes_
                          : gpu::kReservedBytes + lasting_bytes(call.view.ranks, 0, Params::kSpansNodes);
    gpu::Launch<Params> argument{call,
                                 {arenas.base[setup_.rank] - setup_.rank * arenas.stride, arenas.stride,
                                  pool->bases().empty() ? nullptr : pool->bases().front(), pool->stride(),
                                  shared_bytes, bulk_copies_}};
    void* arguments[] = {&argument};
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t how{.gridDim = dim3(config.num_sms + config.local_sms),
                                 .blockDim = dim3(gpu::kThreads),
                                 .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes),
                                 .stream = static_cast<cudaStream_t>(config.stream),
                                 .attrs = &early,
                                 .numAttrs = launches_early_ ? 1U : 0U};
    const void* kernel = Params::kTrip ? net->puts().kernel_for(work) : kernel_for(call);
    check_cuda(cudaLaunchKernelExC(&how, kernel, arguments), "launch a kernel");
  }

  /// A captured call can depend only on calls of the same capture. A new capture also gets a share in the
  /// memory that its kernels touch, since its graph can outlive the exchange.
  CallOrder& order_on(cudaStream_t stream, CaptureId capture) {
    if (capture == 0) return eager_;
    if (capture_.exchange(capture) != capture) {
      captured_.forget();
      keep_with_graph(stream, resources_);
    }
    return captured_;
  }

  BackendSetup setup_;
  int device_;
  bool bulk_copies_ = bulk_copies_allowed();
  std::shared_ptr<gpu::Resources> resources_;
  int max_sms_ = 0;
  int own_sms_ = 0;
  int default_sms_ = 0;
  bool launches_early_ = false;  ///< A kernel may start before the one before it has ended.
  int shared_bytes_ = 0;
  SideStream own_stream_;
  CallOrder eager_;
  CallOrder captured_;
  std::atomic<CaptureId> capture_ = 0;  ///< The latest.
};

}  // namespace

std::shared_ptr<Backend> make_cuda_backend(BackendSetup setup) {
  const OnDevice on_device(setup.device.index);
  const int device = setup.device.index;
  return owned_on(device, new CudaBackend(std::move(setup)));
}

}  // namespace moeferry
