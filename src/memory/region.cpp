#include "memory/region.hpp"

#include <algorithm>
#include <utility>

#include "core/portable.hpp"

namespace moeferry {
namespace {

/// Sorts the ranges, drops empty ones, and joins those that touch.
std::vector<ByteRange> joined(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<ByteRange> runs;
  for (const ByteRange& range : ranges) {
    if (range.size() == 0) continue;
    if (runs.empty() || range.begin > runs.back().end) runs.push_back(range);
    runs.back().end = std::max(runs.back().end, range.end);
  }
  return runs;
}

}  // namespace

std::vector<MemoryHandle> share_handles(Mesh& mesh, const MemoryHandle& mine,
                                        const std::vector<int>& circle) {
  std::vector<Message> shared =
      mesh.share(mine.fabric, mine.descriptor.get(), mine.descriptor ? circle : std::vector<int>());
  std::vector<MemoryHandle> handles(mesh.size());
  for (const int rank : circle) handles[rank] = {std::move(shared[rank].fd), std::move(shared[rank].body)};
  return handles;
}

Region::Region(std::shared_ptr<AddressSpace> space, int rank, std::vector<int> circle)
    : space_(std::move(space)), rank_(rank), circle_(std::move(circle)) {}

void Region::share(Mesh& mesh) {
  const bool by_fabric =
      std::ranges::any_of(circle_, [&](int rank) { return mesh.machines()[rank] != mesh.machines()[rank_]; });
  const ByteRange whole{0, space_->place_bytes()};
  Piece own{whole, nullptr};
  MemoryHandle handle;
  mesh.together([&] {
    own.memory = space_->allocate_shared(by_fabric ? Sharing::kByFabric : Sharing::kByDescriptor);
    space_->fill(own, rank_, kept_);
    handle = space_->export_handle(*own.memory);
  });
  // A fabric handle may last only as long as the reference from which it was made.
  if (by_fabric) exported_ = own.memory;
  std::vector<MemoryHandle> handles = share_handles(mesh, handle, circle_);
  mesh.together([&] {
    for (const int rank : circle_) {
      const Piece piece =
          rank == rank_ ? own : Piece{whole, space_->import_handle(std::move(handles[rank]), rank)};
      space_->map(rank, {&piece, 1});
    }
  });
}

void Region::set_aside(std::vector<ByteRange> ranges) {
  kept_ = joined(std::move(ranges));
  const std::int64_t granule = space_->granule();
  std::vector<ByteRange> granules;
  granules.reserve(kept_.size());
  for (const auto [begin, end] : kept_)
    granules.push_back({begin / granule * granule, std::min(round_up(end, granule), space_->place_bytes())});

  space_->reserve_scratch();
  aside_.clear();
  auto next = kept_.begin();
  for (const ByteRange& run : joined(std::move(granules))) {
    const auto first = next;
    while (next != kept_.end() && next->begin < run.end) ++next;
    aside_.push_back({run, space_->allocate_private(run.size())});
    space_->fill(aside_.back(), rank_, {first, next});
  }
}

std::int64_t Region::withdraw() {
  for (const int rank : circle_) {
    if (rank != rank_) space_->unmap(rank);
  }
  space_->map(rank_, aside_);
  exported_.reset();
  std::int64_t freed = space_->place_bytes();
  for (const Piece& piece : aside_) freed -= piece.memory->takes_device_memory() ? piece.range.size() : 0;
  return freed;
}

void Region::drop_set_aside() noexcept {
  kept_.clear();
  aside_.clear();
}

}  // namespace moeferry
