#pragma once

#include <memory>
#include <vector>

#include "group/mesh.hpp"
#include "memory/address_space.hpp"

namespace moeferry {

/// Collective. Returns the handles of `circle`, indexed by rank. If `mine` is a descriptor, `circle` is as in
/// Mesh::share(). A rank may pass an empty handle only where its circle passes no descriptors.
std::vector<MemoryHandle> share_handles(Mesh& mesh, const MemoryHandle& mine, const std::vector<int>& circle);

/// The arenas, or the pools, of some ranks that map each other's. It is *shared* while they do. It is
/// *withdrawn* while this rank maps no peer, and its own place holds only the ranges that were set aside.
class Region {
 public:
  /// `circle` holds the ranks, this one among them. Each of them passes the same list. If they are on
  /// several machines, they share by fabric.
  Region(std::shared_ptr<AddressSpace> space, int rank, std::vector<int> circle);

  AddressSpace& space() const noexcept { return *space_; }

  /// Collective. Gives each rank new memory, and maps that of all. It is zero but for what was set aside.
  /// After an error the region must be withdrawn again, or dropped.
  void share(Mesh& mesh);
  /// Copies these ranges of this rank's place into private memory.
  void set_aside(std::vector<ByteRange> ranges);
  /// Maps that private memory in place of the shared. Returns how much less of the device's memory it takes.
  std::int64_t withdraw();
  /// Frees the private memory of a region that is shared.
  void drop_set_aside() noexcept;

 private:
  std::shared_ptr<AddressSpace> space_;
  int rank_;
  std::vector<int> circle_;
  std::shared_ptr<Physical> exported_;  ///< By fabric handle, while it is shared.
  std::vector<ByteRange> kept_;         ///< Ascending and disjoint.
  std::vector<Piece> aside_;            ///< The granules that `kept_` touches.
};

}  // namespace moeferry
