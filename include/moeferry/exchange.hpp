#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moeferry/calls.hpp"
#include "moeferry/error.hpp"
#include "moeferry/group.hpp"
#include "moeferry/topology.hpp"
#include "moeferry/types.hpp"

namespace moeferry {

/// All ranks pass the same values, except for `device.index`, `node`, and those from `timeout` to
/// `local_sms`.
struct Options {
  Device device;
  int num_experts = 0;  ///< The default of each call; may be 0 if every call names its own.
  /// The rank of each expert. Empty: contiguous, the first `num_experts % ranks` ranks holding one more.
  std::vector<int> placement;

  // These four size the arena; calls may use any other shape. `max_tokens` is also each call's default limit.
  std::int64_t hidden = 0;
  int top_k = 0;
  std::int64_t max_tokens = 0;
  DType dtype = DType::kBFloat16;
  /// Sizes the staging area directly. Owned calls of any size stream through it in rounds.
  std::int64_t arena_bytes = 0;

  /// Reserves room for split calls of up to this many tokens per rank.
  std::int64_t split_tokens = 0;
  /// Zero-copy dispatches whose results can be alive at once: a view keeps its contents until this many more
  /// zero-copy dispatches have started. But see DispatchArgs::zero_copy. 0 reserves no room for them.
  int zero_copy_slots = 0;
  /// Rows of each zero-copy slot. 0 means `ranks * max_tokens`, the worst case of the rank layout.
  std::int64_t zero_copy_rows = 0;

  /// Lets ranks be masked. A split call then masks a silent or dead one instead of failing. Across nodes
  /// this needs Transport::kGin.
  bool maskable = false;

  /// Anything but kAuto is a demand, and construction fails where it cannot be met: kMemory for every pair of
  /// ranks, the others between machines with peer memory inside each. kAuto takes MOEFERRY_TRANSPORT.
  Transport transport = Transport::kAuto;
  /// Names this rank's machine. Empty takes MOEFERRY_NODE_ID, else it is detected. Ranks whose names differ
  /// never share a node, even where NVLink joins their machines.
  std::string node;

  /// The longest wait for a peer. 0 takes MOEFERRY_TIMEOUT (seconds), else 30 minutes.
  std::chrono::duration<double> timeout{0};
  /// The default budget of a call. 0 picks from 16 SMs to a third or so of the GPU by the size of each call,
  /// or 1 thread.
  int num_sms = 0;
  /// Polled about every 50 ms by a waiting host thread. True aborts the exchange.
  std::function<bool()> interrupted;
  /// The longest wait of a call that is replayed from a CUDA graph. 0 takes `timeout`.
  std::chrono::duration<double> replay_timeout{0};
  /// Never lets the NaN of a failed CUDA call be read unnoticed. The call holds its stream for a second, and
  /// unless check() or another call has thrown its error by then, it traps, which ends the CUDA context. The
  /// cause is on standard error. Calling check() after a capture turns this off.
  bool trap_on_error = false;
  /// The most further SMs (on the CPU: threads) on which a large call on one node works on this rank's own
  /// memory. Those never wait for anything, so they give way to other kernels. 0 keeps every call within
  /// `num_sms`. Empty takes MOEFERRY_LOCAL_SMS, else the rest of the GPU where that pays, and no threads.
  std::optional<int> local_sms;

  /// The size of the *pool*: memory that peers write a large dispatch's output into, and read a combine's
  /// input from, with no copy in between. Empty takes MOEFERRY_POOL_BYTES, else on CUDA room for both at the
  /// shape above, up to 1 GiB, if every GPU has that much free. Across nodes and with `maskable` there is
  /// none.
  std::optional<std::int64_t> pool_bytes;

  /// Across nodes, reserves room for a decode step with Reduction::kAtHome and up to this top-k, which then
  /// is one round, and over GIN one trip. Without it such a step may take several.
  int at_home_top_k = 0;
};

struct Stats {
  std::uint64_t calls = 0;
  /// Rows received by each expert id, over all dispatches that were not repeats; 0 for other ranks' experts.
  std::vector<std::uint64_t> tokens_per_expert;
  /// Time spent waiting for each rank to enter a call. Across nodes it leaves out the waits inside the
  /// network.
  std::vector<double> wait_seconds;
  /// Sent to other nodes, with all metadata and padding, by calls that succeeded.
  std::uint64_t network_bytes = 0;
  // These two count calls as they are queued: a captured one once, and failed ones too.
  std::uint64_t pooled_calls = 0;  ///< Calls whose rows peers reached in this rank's pool.
  std::uint64_t pool_misses = 0;   ///< Dispatches and allocations that found no room there.
};

/// Moves tokens to the experts of one group of ranks and back.
///
/// Order. All ranks make the *collective* calls (dispatch, combine, barrier, release_pool, sleep and wake) in
/// the same order. One thread at a time may be in a call; abort(), close(), stats() and the two allocate
/// functions may come from any thread.
///
/// Streams. On the CPU a call has run when it returns. On CUDA it is queued on its stream, after the
/// exchange's previous call on any stream, and returns at once unless its comment says that the host waits.
///
/// Errors. Any call that is not noexcept throws InvalidArgument if the exchange is closed or another thread
/// is in a call, and SystemError if CUDA or the system refuses something. InvalidArgument and Mismatch from a
/// collective call reach every rank, and leave the exchange usable. PeerTimeout, PeerLost and Aborted are
/// *fatal*: every later call throws them, and only shrink(), close() and abort() remain.
///
/// Late errors. A CUDA call for which the host does not wait cannot throw for a peer's fault. It zeroes its
/// counts or fills its output with NaN, and check() or a later call throws. The calls in between are *void*:
/// they fail in the same way, and peers never see them. So each rank throws the error once, and the calls
/// after that are in step.
///
/// Graphs. A failure in a replay is also logged. On one node the next replay works again if every rank only
/// replays, and then only check() or close() throws the error. Replays that stay void trap after 5 s, unless
/// check() has been called since the first capture.
class Exchange {
 public:
  /// Collective: blocks until every rank of `group` has called it. Keeps the group's network, and a copy of
  /// `options`. Throws on every rank if any rank's options are bad (InvalidArgument) or differ (Mismatch), or
  /// if a rank fails.
  Exchange(const Group& group, const Options& options);
  /// Afterwards the source may only be assigned to, closed or destroyed.
  Exchange(Exchange&&) noexcept;
  /// Closes this exchange first, as the destructor does.
  Exchange& operator=(Exchange&&) noexcept;
  /// As close(), but logs what that would throw.
  ~Exchange();

  /// Collective. Sends each token to the ranks of its experts.
  ///
  /// - Synchronises: with DispatchArgs::host_wait, the host waits for the work queued before this call, and
  ///   for every rank's counts. Work queued after the call sees the outputs; of a split call, only after
  ///   finish().
  /// - Keeps alive: the outputs of a split call, until its finish. The inputs are the caller's, and must live
  ///   until the call, or the start of a split call, has run on its stream.
  /// - Throws: InvalidArgument for a bad argument, a bad expert id or too many rows on any rank; Mismatch if
  ///   the ranks' calls differ; whatever the allocator throws, or Aborted if peers cannot finish the call
  ///   without this rank; and late or fatal errors.
  Dispatched dispatch(const DispatchArgs& args);

  /// Collective. Sums each token's rows from its experts into `args.out`. Returns a ticket for a split call,
  /// else 0.
  ///
  /// - Synchronises: the host waits only across nodes, if it did for the dispatch and NCCL must know the
  ///   sizes. Work queued after the call sees `out`; of a split call, only after finish().
  /// - Keeps alive: the handle's arrays, until the finish of a split call. The inputs must live until the
  ///   call, or the start of a split call, has run on its stream; but see CombineArgs::zero_copy. `out` must
  ///   live until the end.
  /// - Throws: InvalidArgument for a bad argument or a damaged handle on any rank; Mismatch if the ranks'
  ///   calls or handles differ; and late or fatal errors.
  Ticket combine(const CombineArgs& args);

  /// Queues the rest of a split call, and of any older one. Later work on `stream` sees the results; the host
  /// does not wait. Two calls may be unfinished, or across nodes one: any other collective call finishes
  /// older ones by itself. Finishing twice only orders `stream`. Throws InvalidArgument, every time, if the
  /// call has no result; and late or fatal errors.
  void finish(Ticket ticket, Stream stream = nullptr);

  /// Collective. Work queued after this runs once every rank has reached it, and on one node sees what they
  /// wrote before. The host does not wait. Throws Mismatch if a rank makes another call; and late or fatal
  /// errors.
  void barrier(Stream stream = nullptr);

  /// Stands in for a collective call that this rank cannot make, so that the call fails on its peers and they
  /// do not wait. It is for wrappers that refuse an argument before they reach dispatch() or combine(). The
  /// host waits for this rank's queued calls, and across nodes for the peers. Throws only late or fatal
  /// errors.
  void reject(Stream stream = nullptr);

  /// Room in the arena for the experts' output after a zero-copy dispatch, whose `x` is `dispatched_x`.
  ///
  /// - Synchronises: later work on `stream` waits until no peer reads the room for an earlier combine. So ask
  ///   again before each rewrite. The host does not wait.
  /// - Keeps alive: the result keeps the arena mapped, also after close(). Its contents last as long as
  ///   `dispatched_x`'s.
  /// - Throws: InvalidArgument. If the room is too small, this also rejects the combine that was to follow.
  Array combine_buffer(const Matrix& dispatched_x, DType dtype, std::int64_t hidden, Stream stream = nullptr);

  /// Memory for the experts' output, for use on `stream`. A combine whose dense `x` lies in the pool reads it
  /// in place, and ends only once no peer reads it. If the pool has no room, this gives ordinary memory.
  ///
  /// - Synchronises: nothing. Any thread may call it, also during a call. Freed memory is reused in the order
  ///   of `stream`, and on no other.
  /// - Keeps alive: the result keeps the pool mapped, also after close(). A capture gets only memory that has
  ///   never been used, and its graph holds that.
  /// - Throws: InvalidArgument during a capture if the pool has no room; and fatal errors.
  Memory allocate(std::int64_t bytes, Stream stream = nullptr);
  /// As allocate(), but null if the pool has no room, which it does not count.
  Memory allocate_in_pool(std::int64_t bytes, Stream stream = nullptr);

  /// Collective. Gives the pool's memory back, once no rank holds any of it. Later calls go through the
  /// stage. The host waits for every rank, and for the device. Throws InvalidArgument if a graph uses the
  /// pool on any rank; Mismatch if a rank makes another call; and late or fatal errors.
  void release_pool(Stream stream = nullptr);

  /// Collective. Gives the memory of the arena and the pool back until wake(), and returns how many bytes of
  /// this rank's that is. Their addresses stay reserved, so handles and captured graphs stay valid. Does
  /// nothing if the exchange is asleep.
  ///
  /// - Synchronises: finishes split calls. The host waits for every rank, and for the device. Ranks that
  ///   are threads on one GPU must order their replays before `stream`.
  /// - Keeps alive: live views, and blocks of the pool, stay usable. On CUDA they move to the host's memory
  ///   where the driver can do that. `unused` names parts of blocks that need not be kept, such as the free
  ///   room of an allocator that was built on allocate(). No other thread may use any of them during this
  ///   call, or during wake().
  /// - Asleep: a call that would queue work throws InvalidArgument, and the pool has no room. A replayed
  ///   graph poisons its outputs, and fails the exchange with Aborted.
  /// - Across nodes: an arena that the network card may hold is kept, and the log says why.
  /// - Throws: InvalidArgument if any rank has masked another; Mismatch if a rank makes another call;
  ///   SystemError if a rank has no room for what it must keep; and late or fatal errors. All ranks then stay
  ///   awake.
  std::int64_t sleep(Stream stream = nullptr, std::span<const std::span<const std::byte>> unused = {});
  /// Collective. Takes the memory again. The host waits for every rank, and for the device. Does nothing if
  /// the exchange is awake. Throws SystemError if a rank finds no memory, and then all stay asleep and can
  /// try again; and fatal errors.
  void wake(Stream stream = nullptr);

  /// The host waits for this rank's queued eager calls, and then throws the error of any call that has
  /// failed. It does not wait for replays of graphs, so synchronise with those first.
  void check();
  /// The host waits for this rank's queued eager calls. Throws only fatal errors.
  Stats stats();
  /// A view of Stats::wait_seconds on the exchange's device, as int64 [1, ranks] nanoseconds, for work that
  /// is queued between calls. It waits for nothing, keeps its memory alive, and throws only fatal errors.
  Array wait_counters();

  /// Leaves `rank` out of the calls that are queued after this (-1: every rank), or takes it back in. Local,
  /// and the host does not wait. Ranks that all take each other back in are in step again, however many calls
  /// each has made. Throws InvalidArgument without Options::maskable.
  void set_masked(int rank, bool masked, Stream stream = nullptr);
  /// Queues a write of 1 for each masked rank, else 0, to int32 [ranks] on the exchange's device. `out` must
  /// live until that has run. Throws InvalidArgument without Options::maskable.
  void copy_mask(std::int32_t* out, Stream stream = nullptr);

  /// Lets queued calls end, runs what is attached, and frees the memory that no view or graph still holds. It
  /// waits for no peer, and for the device at most 0.4 s; the rest goes on in the background. Throws an error
  /// that nobody has seen yet. A call that is under way, on another thread or around Options::interrupted,
  /// throws Aborted.
  void close();
  /// Fails this rank's waits and its peers' with Aborted, and then does as close() does, but throws nothing.
  void abort() noexcept;
  /// Keeps `finalize`, and runs it once at close() or abort(), however often `resource` is attached. Throws
  /// InvalidArgument if either is null.
  void attach(const void* resource, std::function<void()> finalize);
  /// After a fault, the ranks that call this agree on who is left, and get a new exchange among themselves.
  /// It blocks until then, and closes this exchange. `place` is given the survivors' old ranks and returns
  /// the new placement; it is asked again if a further rank fails meanwhile. Throws as the constructor does,
  /// and a fatal error on a rank that the others have left out. Errors name ranks by their old numbers too.
  Exchange shrink(const std::function<std::vector<int>(const std::vector<int>& survivors)>& place = {});

  // The rest are local, wait for nothing, and also work after close(). References last as long as the
  // exchange.

  int rank() const noexcept;
  int size() const noexcept;
  bool is_asleep() const noexcept;
  /// Whether close(), an abort or shrink() has ended it.
  bool is_closed() const noexcept;
  /// For each rank, its rank in the group from which the first exchange was made.
  const std::vector<int>& original_ranks() const noexcept;
  /// As given, with the defaults resolved.
  const Options& options() const noexcept;
  const Topology& topology() const noexcept;
  std::uint64_t id() const noexcept;
  /// All that this rank has shared with its peers, the pool included.
  std::int64_t arena_bytes() const noexcept;
  /// The global ids of a rank's experts, ascending. `num_experts` 0 takes the exchange's. Throws
  /// InvalidArgument.
  std::vector<int> experts_of(int rank, int num_experts = 0) const;
  /// The shape that a dispatch without a host wait would produce. It touches no data. Throws InvalidArgument.
  RoutingShape plan_shape(const DispatchArgs& args) const;

  struct State;

 private:
  explicit Exchange(std::shared_ptr<State> state);
  friend void abort_all(std::span<Exchange* const> exchanges) noexcept;

  std::shared_ptr<State> state_;
};

/// As Exchange::abort() for each, but it stops the communication of all before it finalizes or frees
/// anything.
void abort_all(std::span<Exchange* const> exchanges) noexcept;

/// The bytes that an exchange would take on each rank, with `ranks` ranks on one node or in any topology.
/// Throws InvalidArgument for options that the constructor would refuse.
std::int64_t arena_bytes_for(const Options& options, int ranks);
std::int64_t arena_bytes_for(const Options& options, const Topology& topology);

/// 0 if there is no usable driver, or the library was built without CUDA.
int cuda_device_count() noexcept;
/// Throws SystemError if a driver is installed but cannot run this build, as when it is too old.
void check_cuda_driver();
bool built_with_cuda() noexcept;
const char* version() noexcept;

}  // namespace moeferry
