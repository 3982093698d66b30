#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "moeferry/error.hpp"
#include "moeferry/types.hpp"

namespace moeferry {

/// The first bytes of every chunk, written by the workers that pack it.
struct alignas(32) ChunkHead {
  std::uint64_t stamp;  ///< See stamp_of(). Notify messages and the chunks of trips have one.
  std::uint32_t bytes;  ///< The bytes in use, this head included.
  /// The rows are not those of this call; see poison_chunks().
  std::uint32_t poisoned;
  std::int32_t first;  ///< The index of its first row among those of the whole call on this link.
  std::int32_t rows;
};

/// One message between this rank and a rank of another node. Offsets count from the start of an arena.
struct Chunk {
  int peer;
  std::int64_t offset;
  std::int64_t peer_offset;
  /// Equal on both sides, and never less than ChunkHead::bytes.
  std::int64_t bytes;
};

/// The chunks of one step. There is at most one in each direction for each peer, and that peer's batch of
/// the same step holds its counterpart.
struct ChunkBatch {
  std::span<const Chunk> sends;
  std::span<const Chunk> receives;
  /// Two batches can be under way, one of parity 0 and one of parity 1. Every rank starts them in the same
  /// order, and finishes them in that order.
  int parity = 0;
  /// Other work comes between start() and finish(), and should run beside the transfer.
  bool overlaps = false;
  bool captured = false;  ///< The stream is being captured into a graph.
  /// Every rank's host has waited for the call's verdict, so Chunk::bytes is exact and every chunk pairs up.
  bool counted = false;
};

struct Work;

/// How the workers write to the arenas of other nodes themselves; see protocol/internode/trip.hpp.
struct Puts {
  /// On the CPU a PutPort. On a GPU its like, in device memory. Null if only the host can start a transfer.
  const void* port = nullptr;
  /// On a GPU: the kernel that runs a TripStep.
  const void* (*kernel_for)(const Work& work) = nullptr;
};

/// Any worker may call these, and none waits. Puts arrive in any order, and may read their source at any time
/// until then.
class PutPort {
 public:
  virtual ~PutPort() = default;

  /// Copies bytes from this rank's arena to that of `peer`, and then adds 1 to the link's `signal` there.
  virtual void put(int peer, int signal, std::int64_t from, std::int64_t to, std::int64_t bytes) const = 0;
  virtual void put_word(int peer, std::int64_t to, std::uint64_t word) const = 0;
  /// Acquires the puts of `peer` that have added to `signal`, and returns the low 16 bits of their number.
  virtual std::uint64_t arrivals(int peer, int signal) const = 0;
};

/// Moves chunks between nodes. One thread calls start() and finish(); any thread may call the rest.
class NetTransport {
 public:
  virtual ~NetTransport() = default;

  /// Starts the transfers once the work queued on `stream` has ended. Until then that work may still be using
  /// the memory of `receives`.
  virtual void start(const ChunkBatch& batch, Stream stream) = 0;
  /// Makes later work on `stream` wait for the batch of this parity. Unless the transport was halted, that
  /// work sees the batch's receives and may overwrite its sends.
  virtual void finish(int parity, Stream stream) = 0;

  /// False while an eager batch that overlaps is waiting on the device. Never blocks.
  virtual bool idle() { return true; }

  /// Whether, in a batch that is not counted, the device reads ChunkHead::bytes, and sends nothing for a call
  /// that has failed or is void. Then the host gains nothing by waiting for the counts, and the transport
  /// never needs restart().
  virtual bool steered_by_device() const noexcept { return false; }

  virtual Puts puts() const noexcept { return {}; }
  /// Waits until the puts of the kernels that have ended have arrived, but at most about a second.
  virtual void flush_puts() {}

  /// Ends every transfer, now and later. Never blocks. The back end must have been halted first.
  virtual void halt() noexcept = 0;
  /// What NCCL or the caller's network has reported, if anything. Often the cause is that a peer has died.
  virtual std::optional<Error> failure() { return std::nullopt; }

  // When a call fails, chunks that were queued before the verdict no longer pair up (Monitor::stranded).
  // Once every rank has the verdict, all call restart() with the result of rank 0's invite().

  virtual std::string invite() { return {}; }
  /// Drops the queued transfers and connects anew, in the background.
  virtual void restart(const std::string& /*invitation*/) {}
  /// The restarts that have been completed.
  virtual int restarts() const noexcept { return 0; }
  /// Switches later transfers to the new connection. The calling thread does this after its last void call.
  virtual void resume() {}
};

}  // namespace moeferry
