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

Region::Region(std::shared_ptr<AddressSpace> space, int rank, std::vector<int> circle)
    : space_(std::move(space)), rank_(rank), circle_(std::move(circle)) {}

void Region::share(Mesh& mesh) {
  const ByteRange whole{0, space_->place_bytes()};
  Piece own{whole, nullptr};
  UniqueFd descriptor;
  mesh.together([&] {
    own.memory = space_->allocate_shared();
    space_->fill(own, rank_, kept_);
    descriptor = space_->export_descriptor(*own.memory);
  });
  std::vector<UniqueFd> descriptors = mesh.share(descriptor.get(), circle_);
  mesh.together([&] {
    for (const int rank : circle_) {
      const Piece piece =
          rank == rank_ ? own : Piece{whole, space_->import_descriptor(std::move(descriptors[rank]), rank)};
      space_->map(rank, {&piece, 1});
    }
    // A peer that goes on from this step may count on the memory being free once it is unmapped.
    descriptors.clear();
    descriptor = {};
    own.memory.reset();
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
  std::int64_t freed = space_->place_bytes();
  for (const Piece& piece : aside_) freed -= piece.memory->takes_device_memory() ? piece.range.size() : 0;
  return freed;
}

void Region::drop_set_aside() noexcept {
  kept_.clear();
  aside_.clear();
}

}  // namespace moeferry
