#pragma once

// Who exchanges parcels with whom, and where in their arenas those lie.

#include <cstdint>
#include <vector>

#include "core/arena_layout.hpp"
#include "moeferry/topology.hpp"

namespace moeferry {

/// Where a rank is, as seen from one node.
struct alignas(8) Location {
  std::int16_t node;
  std::int16_t rail;
  std::int16_t carrier;  ///< In the node that looks.
  std::int16_t box;      ///< Its place among the sources of that carrier.
};

/// A rank of another node, and the boxes that each side keeps for the other. A source has a box for each
/// node, and a carrier has one for each of its sources.
struct NodeLink {
  int peer;
  int box;
  int peer_box;
};

struct Links {
  Links() = default;
  Links(const Topology& topology, int rank);

  std::vector<Location> locations;
  std::vector<NodeLink> carriers;  ///< Of this rank's tokens.
  std::vector<NodeLink> sources;   ///< Whose tokens this rank carries.
};

/// The most sources that any rank carries, itself included. That is at least the number of nodes, so it is
/// also the number of boxes.
int most_carried(const Topology& topology);
int largest_node(const Topology& topology);

/// Across nodes, the two mailboxes are the two lanes of the hop. Each has a greeting, an outbox and an inbox
/// for every box; the greetings of lane 0 go out, and those of lane 1 come in.
class ParcelLayout {
 public:
  ParcelLayout() = default;
  ParcelLayout(const ArenaLayout& arena, int box_count, int greeting_size)
      : greeting_bytes(greeting_size),
        parcel_bytes((arena.sizes.mailbox / box_count - greeting_room(greeting_size)) / 2 / kLine * kLine),
        boxes(box_count),
        first_(arena.mailbox(0)),
        lane_bytes_(arena.sizes.mailbox) {}

  static constexpr std::int64_t mailbox_for(int box_count, int greeting_size, std::int64_t parcel_size) {
    return box_count * (greeting_room(greeting_size) + 2 * round_up(parcel_size, kLine));
  }

  MOEFERRY_HD std::int64_t greeting_out(int box) const {
    return first_ + box * greeting_room(greeting_bytes);
  }
  MOEFERRY_HD std::int64_t greeting_in(int box) const { return greeting_out(box) + lane_bytes_; }
  MOEFERRY_HD std::int64_t outbox(int round, int box) const {
    return greeting_out(boxes) + (round & 1) * lane_bytes_ + box * parcel_bytes;
  }
  MOEFERRY_HD std::int64_t inbox(int round, int box) const { return outbox(round, boxes + box); }

  int greeting_bytes = 0;
  std::int64_t parcel_bytes = 0;
  int boxes = 0;

 private:
  static constexpr int kLine = 128;

  MOEFERRY_HD static constexpr std::int64_t greeting_room(int bytes) { return round_up(bytes, kLine); }

  std::int64_t first_ = 0;
  std::int64_t lane_bytes_ = 0;
};

}  // namespace moeferry
