#include "cpu/backend.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <new>
#include <thread>

#include "cpu/grid.hpp"
#include "protocol/common/alarm.hpp"
#include "protocol/common/control.hpp"
#include "protocol/common/rank_view.hpp"
#include "protocol/common/run.hpp"
#include "protocol/internode/combine.hpp"
#include "protocol/internode/control.hpp"
#include "protocol/internode/dispatch.hpp"
#include "protocol/internode/trip_combine.hpp"
#include "protocol/internode/trip_control.hpp"
#include "protocol/internode/trip_dispatch.hpp"
#include "protocol/intranode/combine.hpp"
#include "protocol/intranode/copy_behind.hpp"
#include "protocol/intranode/dispatch.hpp"
#include "protocol/intranode/pipelined_combine.hpp"
#include "protocol/intranode/pipelined_dispatch.hpp"
#include "protocol/intranode/signalled_combine.hpp"
#include "protocol/intranode/sum_ahead.hpp"
#include "protocol/work.hpp"
#include "system/host_graph.hpp"

namespace moeferry {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

/// Zeroed, but its pages are touched only when used.
template <class T>
std::shared_ptr<T> make_zeroed() {
  void* memory = std::calloc(1, sizeof(T));
  if (!memory) throw std::bad_alloc();
  return {static_cast<T*>(memory), std::free};
}

/// About how many bytes of output a call writes, if its routing is even.
template <class Params>
std::int64_t output_bytes([[maybe_unused]] const Params& call) {
  if constexpr (Combines<Params>) {
    return std::int64_t{call.tokens} * call.format.bytes;
  } else if constexpr (Dispatches<Params>) {
    const int copies = call.by_expert() ? call.top_k : std::min(call.top_k, call.view.ranks);
    return std::int64_t{call.tokens} * copies * call.format.bytes;
  } else {
    return 0;
  }
}

class CpuBackend final : public Backend, public std::enable_shared_from_this<CpuBackend> {
 public:
  explicit CpuBackend(BackendSetup setup) : setup_(std::move(setup)) {
    monitor_->timeout_ns = nanoseconds_in(setup_.timeout);
    round_rows_.resize(most_carried(setup_.topology));
  }

  void halt() noexcept override { signal(monitor_->halt); }
  void mark_gone(int rank) noexcept override { signal(monitor_->gone[rank]); }
  bool idle() override { return true; }
  void drain() override {}

  void run(Work& work, const LaunchConfig& config) override {
    if (config.capture != 0) has_graphs_ = true;
    HostGraph::run_or_record([self = shared_from_this(), work, config]() mutable {
      std::visit([&](auto& call) { self->run_workers(call, config); }, work.params);
    });
  }

  void follow(Stream /*stream*/) override {}
  Stream own_stream() const noexcept override { return nullptr; }
  CaptureId capture_on(Stream /*stream*/) override { return HostGraph::recording(); }
  void keep_with_graph(Stream /*stream*/, std::shared_ptr<void> object) override {
    HostGraph::run_or_record([kept = std::move(object)] {});
  }
  std::uintptr_t order_of(Stream /*stream*/) const noexcept override { return 1; }
  bool has_graphs() const noexcept override { return has_graphs_; }
  int max_sms() const noexcept override { return kMaxBlocks; }
  int own_sms() const noexcept override { return 0; }
  int default_sms() const noexcept override { return 1; }
  std::int64_t workspace_bytes() const noexcept override { return cpu::BlockSite::kWorkspaceBytes; }

  Memory allocate(std::int64_t bytes, Stream /*stream*/) override {
    // Faulting in a large output page by page takes longer than filling it.
    constexpr std::int64_t kHugePage = 2 << 20;
    const std::int64_t alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
    const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), alignment);
    void* memory = std::aligned_alloc(alignment, size);
    if (!memory) throw std::bad_alloc();
    if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
    return {memory, std::free};
  }

  Monitor& monitor() noexcept override { return *monitor_; }
  const RoundRows* round_rows() const noexcept override { return round_rows_.data(); }
  void read_counters(Counters& out) override { out = local_->counters; }
  const Arenas& arenas() const noexcept override { return setup_.arenas; }
  std::shared_ptr<LocalState> local_state() const override { return local_; }

 private:
  int ranks() const { return static_cast<int>(setup_.arenas.base.size()); }

  template <class Params>
  void run_workers(Params& call, const LaunchConfig& config) {
    const bool captured = config.capture != 0;
    call.view = rank_view_of(setup_, local_.get(), monitor_.get(), blocks_of(config.num_sms), captured);
    if constexpr (Params::kSpansNodes) {
      call.step.locations = setup_.locations.data();
      call.step.round_rows = round_rows_.data();
    }
    if constexpr (Params::kPipelined) call.pass.by_local_blocks = Divisor(blocks_of(config.local_sms));
    const auto run_blocks = [&](bool link) {
      const auto work = [&call, link](cpu::Grid grid) {
        grid.is_link_block = link;
        grid.large_output = output_bytes(call) >= cpu::kLeastStreamedBytes;
        BlockOf<cpu::Grid, Params> block{grid, call};
        return run_block(block) == Outcome::kDone;
      };
      const int workers = link ? config.num_sms : config.local_sms;
      return workers == 0 || (workers == 1 ? work(grid_of(0, 1)) : work_in_threads(work, workers));
    };
    // A GPU runs the two kinds of block in any order, so here ranks take different ones.
    const bool link_first = setup_.rank % 2 == 0;
    if (run_blocks(link_first) && run_blocks(!link_first)) return;

    cpu::Grid grid = grid_of(0, 1);
    const BlockOf<cpu::Grid, Params> block{grid, call};
    poison_outputs(block, true);
    // An eager call throws as it returns, before any further transfer starts.
    if (!captured) return;
    if constexpr (Params::kSpansNodes) {
      if (load_acquire(&local_->broken) != 0) poison_chunks(block);
    }
    trap_unless_noticed(block);
  }

  void signal(Word& word) const {
    store_release(&word, 1);
    reinterpret_cast<cpu::Doorbell*>(setup_.arenas.base[setup_.rank] + ArenaLayout::doorbell())->ring();
  }

  /// Threads pair up where they can, so that the CPU also runs the barriers within a block.
  static int threads_per_block(int workers) { return workers % 2 == 0 ? 2 : 1; }
  static int blocks_of(int workers) { return workers / threads_per_block(workers); }

  cpu::Grid grid_of(int worker, int workers) {
    const int threads = threads_per_block(workers);
    while (static_cast<int>(block_sites_.size()) < workers / threads) {
      block_sites_.push_back(std::make_unique_for_overwrite<cpu::BlockSite>());
    }
    // With more workers than cores, spinning only keeps the awaited rank off its core. A rank that is pinned
    // to its own core sees just one.
    const bool crowded = ranks() * workers > machine_cores_ || (cores_ > 1 && ranks() * workers > cores_);
    return {.thread_index = worker % threads,
            .thread_count = threads,
            .block_index = worker / threads,
            .block_count = workers / threads,
            .site = block_sites_[worker / threads].get(),
            .arenas = setup_.arenas.base,
            .pools = pool->bases(),
            .rank = setup_.rank,
            .kernels = kernels_,
            .spins = crowded ? 4U : 1000U,
            .poll_host = worker == 0 ? &setup_.poll : nullptr};
  }

  /// Whether `work` returned true on every worker.
  bool work_in_threads(const std::function<bool(cpu::Grid)>& work, int workers) {
    std::vector<std::future<bool>> helpers;
    // Declared last, so that if a thread cannot be started the others are let go before they are joined.
    std::promise<bool> go;
    const std::shared_future<bool> all_started = go.get_future().share();
    for (int worker = 1; worker < workers; ++worker) {
      helpers.push_back(std::async(std::launch::async, [&work, all_started, grid = grid_of(worker, workers)] {
        return all_started.get() && work(grid);
      }));
    }
    go.set_value(true);
    bool done = work(grid_of(0, workers));
    for (std::future<bool>& helper : helpers) done &= helper.get();
    return done;
  }

  BackendSetup setup_;
  cpu::RowKernels kernels_ = cpu::select_row_kernels();
  int cores_ = usable_cores();
  int machine_cores_ = static_cast<int>(std::thread::hardware_concurrency());
  std::shared_ptr<Monitor> monitor_ = make_zeroed<Monitor>();
  std::shared_ptr<LocalState> local_ = make_zeroed<LocalState>();
  std::vector<std::unique_ptr<cpu::BlockSite>> block_sites_;
  std::vector<RoundRows> round_rows_;
  std::atomic<bool> has_graphs_ = false;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(BackendSetup setup) {
  return std::make_shared<CpuBackend>(std::move(setup));
}

}  // namespace moeferry
