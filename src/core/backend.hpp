#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "core/arena_layout.hpp"
#include "core/arenas.hpp"
#include "core/links.hpp"
#include "core/net_transport.hpp"
#include "core/placement.hpp"
#include "core/pool.hpp"
#include "moeferry/calls.hpp"
#include "moeferry/topology.hpp"

namespace moeferry {

struct Work;
struct Monitor;
struct Counters;
struct LocalState;
struct RoundRows;

struct BackendSetup {
  int rank;
  Device device;
  Arenas arenas;
  ArenaLayout layout;
  Topology topology;
  std::vector<Location> locations;  ///< As in Links.
  PlacementTable placement;
  std::chrono::duration<double> timeout;
  std::chrono::duration<double> replay_timeout;
  bool maskable;
  /// Polled by waiting host threads, outside any lock. It may call halt().
  std::function<void()> poll;
};

/// Names one capture of a graph. 0 names none.
using CaptureId = std::uint64_t;

/// Where a kernel is to run.
struct LaunchConfig {
  int num_sms;
  Stream stream;
  CaptureId capture;  ///< What Backend::capture_on() says about `stream`.
  int local_sms = 0;  ///< For the local blocks of a pipelined call. Then `num_sms` may be 0.
};

/// Runs the protocol on one kind of device. Destroying it frees its memory, which may wait for the device.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Makes every wait give up, now and later. Any thread; never blocks.
  virtual void halt() noexcept = 0;
  /// Makes waits for `rank` give up. Any thread; never blocks.
  virtual void mark_gone(int rank) noexcept = 0;
  /// Whether queued eager calls have ended. Never blocks; throws SystemError if the device has failed.
  virtual bool idle() = 0;
  /// Blocks until everything that may use the arena has ended, replays of captured graphs included.
  virtual void drain() = 0;

  /// Runs `work` (CPU), or queues it after this back end's last kernel (CUDA). It overwrites the parts of
  /// `work` that only a back end knows.
  virtual void run(Work& work, const LaunchConfig& config) = 0;
  /// Orders later work on `stream` after the last call.
  virtual void follow(Stream stream) = 0;
  /// A stream that none of the caller's work holds up.
  virtual Stream own_stream() const noexcept = 0;
  /// The capture that is recording `stream`, or 0.
  virtual CaptureId capture_on(Stream stream) = 0;
  /// Holds `object` until the graph that is recording `stream` has gone.
  virtual void keep_with_graph(Stream stream, std::shared_ptr<void> object) = 0;
  /// Names the order in which work on `stream` runs, if this thread queues it. Never 0.
  virtual std::uintptr_t order_of(Stream stream) const noexcept = 0;
  /// Whether any call has been captured so far. Any thread.
  virtual bool has_graphs() const noexcept = 0;
  /// The most workers that a call may ask for.
  virtual int max_sms() const noexcept = 0;
  /// The SMs that passes over this rank's own memory take by default: its share of the GPU, and 0 on the CPU.
  virtual int own_sms() const noexcept = 0;
  /// The most workers that a call takes if it is given no budget.
  virtual int default_sms() const noexcept = 0;
  /// Scratch bytes of each block of workers.
  virtual std::int64_t workspace_bytes() const noexcept = 0;

  virtual Memory allocate(std::int64_t bytes, Stream stream) = 0;
  /// Gives back what allocate() keeps for reuse.
  virtual void trim() {}
  /// Copies between the host and the workers' memory, and waits for only that.
  virtual void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
  virtual Monitor& monitor() noexcept = 0;
  /// Across nodes: the rows of each box in each round, valid after a host wait.
  virtual const RoundRows* round_rows() const noexcept = 0;
  virtual void read_counters(Counters& out) = 0;
  virtual const Arenas& arenas() const noexcept = 0;
  /// Points into the workers' memory. On a GPU it keeps the monitor and the arenas alive too.
  virtual std::shared_ptr<LocalState> local_state() const = 0;

  /// Workers give up at once, because the exchange sleeps. Any thread may look.
  std::atomic<bool> stopped_by_sleep = false;
  /// Across nodes: set once, before the first call.
  std::shared_ptr<NetTransport> net;
  const std::shared_ptr<Pool> pool = std::make_shared<Pool>();
};

}  // namespace moeferry
