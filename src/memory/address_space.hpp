#pragma once

// What the host and CUDA each offer for sharing memory: physical memory, and addresses to map it at.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/arenas.hpp"
#include "system/unique_fd.hpp"

namespace moeferry {

enum class Sharing {
  kByDescriptor,  ///< Within a machine.
  kByFabric,      ///< Within an NVLink domain.
};

/// What lets a peer import memory: one of the two. A fabric handle is plain bytes, and holds no reference.
struct MemoryHandle {
  UniqueFd descriptor;
  std::string fabric;

  explicit operator bool() const noexcept { return descriptor || !fabric.empty(); }
};

/// A reference to physical memory, which lives until every process has dropped its references and mappings.
/// Only the kind of AddressSpace that made it can use it.
class Physical {
 public:
  virtual ~Physical() = default;

  /// False for host memory that a GPU uses.
  virtual bool takes_device_memory() const noexcept { return true; }
};

/// Physical memory, and the part of a rank's place that it fills.
struct Piece {
  ByteRange range;
  std::shared_ptr<Physical> memory;
};

/// Addresses with a *place* of equal size for each rank of a node. They stay the same, whatever is mapped.
class AddressSpace {
 public:
  virtual ~AddressSpace() = default;

  virtual std::int64_t place_bytes() const noexcept = 0;
  /// A piece begins at a multiple of this, and ends at one or with its place.
  virtual std::int64_t granule() const noexcept = 0;
  /// Valid once something has been mapped there.
  virtual std::byte* place_of(int rank) const noexcept = 0;

  /// Bytes that are equal for ranks that may be able to share by fabric. Throws SystemError if this one
  /// cannot.
  virtual std::string fabric_domain() = 0;
  /// Memory for a whole place, which peers can import.
  virtual std::shared_ptr<Physical> allocate_shared(Sharing sharing) = 0;
  virtual MemoryHandle export_handle(const Physical& memory) = 0;
  virtual std::shared_ptr<Physical> import_handle(MemoryHandle handle, int owner) = 0;
  /// Memory for this rank alone. For a GPU it lies on the host, if the driver can do that.
  virtual std::shared_ptr<Physical> allocate_private(std::int64_t bytes) = 0;
  /// Fills new memory with what `copied` of the place of `rank` holds now. The rest of shared memory is zero.
  virtual void fill(const Piece& piece, int rank, std::span<const ByteRange> copied) = 0;

  /// Replaces all that is mapped at the place of `rank`. The pieces ascend. The gaps between them become
  /// *scratch*, which can be read and written, keeps nothing, and takes next to no memory.
  virtual void map(int rank, std::span<const Piece> pieces) = 0;
  virtual void unmap(int rank) = 0;
  /// Makes sure that map() will find memory for scratch.
  virtual void reserve_scratch() {}

  /// Copies between the host's memory and places, or between places, and waits for that.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Stores as the protocol's workers store a flag, and waits for that.
  virtual void store_as_worker(std::uint64_t* word, std::uint64_t value) = 0;
  /// Waits for all queued work that could use the addresses.
  virtual void await_users() {}
};

}  // namespace moeferry
