#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "moeferry/error.hpp"
#include "moeferry/types.hpp"

namespace moeferry {

/// The first bytes of every parcel, written by the workers that pack it.
struct alignas(16) ParcelHead {
  std::uint32_t bytes;  ///< That are in use, this head included.
  /// Set for good once a wait of the sender has given up: transfers that are queued ship whatever is there.
  std::uint32_t spoiled;
  std::int32_t first;  ///< The index of its first row among those of the whole call on this link.
  std::int32_t rows;
};

/// One message between this rank and a rank of another node. Offsets count from the start of an arena.
struct Parcel {
  int peer;
  std::int64_t offset;
  std::int64_t peer_offset;
  /// Equal on both sides, and never less than ParcelHead::bytes.
  std::int64_t bytes;
};

/// The parcels of one step. There is at most one in each direction for each peer, and that peer's shipment of
/// the same step holds its counterpart.
struct Shipment {
  std::span<const Parcel> sends;
  std::span<const Parcel> receives;
  /// Two shipments can be under way, in lanes 0 and 1. They start, and finish, in the same order everywhere.
  int lane = 0;
  /// Other work comes between start() and finish(), and should run beside the transfer.
  bool overlaps = false;
};

/// Moves parcels between nodes. One thread calls start() and finish(); any thread may call the rest.
class Hop {
 public:
  virtual ~Hop() = default;

  /// Begins once the work queued on `stream` has ended. Until then, the places of `receives` may be in use.
  virtual void start(const Shipment& shipment, Stream stream) = 0;
  /// Later work on `stream` sees the lane's receives and may overwrite its sends, unless the hop was halted.
  virtual void finish(int lane, Stream stream) = 0;

  /// False while an eager shipment that overlaps is waiting on the device. Never blocks.
  virtual bool idle() { return true; }

  /// The device reads ParcelHead::bytes, and ships nothing for a call that has failed or is void. So the host
  /// gains nothing by waiting for the counts, and the hop never needs restart().
  virtual bool steered_by_device() const noexcept { return false; }

  /// Ends every transfer, now and later. Never blocks. The back end must have been halted first.
  virtual void halt() noexcept = 0;
  /// What the engine has reported, if anything. That is often the echo of a peer's death.
  virtual std::optional<Error> failure() { return std::nullopt; }

  // When a call fails, parcels that were queued before the verdict no longer pair up (Monitor::stranded).
  // Once every rank has the verdict, all call restart() with the result of rank 0's invite().

  virtual std::string invite() { return {}; }
  /// Drops the queued transfers and connects anew, in the background.
  virtual void restart(const std::string& /*invitation*/) {}
  /// The restarts that have been completed.
  virtual int restarts() const noexcept { return 0; }
  /// From the calling thread, after its last void call: later transfers take the new connection.
  virtual void resume() {}
};

}  // namespace moeferry
