#pragma once

// Who exchanges chunks with whom, and where in their arenas those lie. A *source* is the rank that owns a
// token. In each node one rank is that source's *carrier*: it receives the source's chunks, and sends back
// the node's sums. A *box* is one peer's set of places for chunks in an arena.

#include <cstdint>
#include <vector>

#include "core/arena_layout.hpp"
#include "moeferry/topology.hpp"

namespace moeferry {

/// Where a rank is, as seen from one node.
struct alignas(4) Location {
  std::int16_t node;
  std::int16_t rail;     ///< Its index within its node.
  std::int16_t carrier;  ///< Its carrier in the node that looks.
  std::int16_t box;      ///< Its place among the sources of that carrier.
  /// If it is the carrier of the rank that looks in another node: that rank's box there. Otherwise -1.
  std::int16_t box_there = -1;
  /// Entry i names the rank on rail i of the node that looks. Past its last rail, that is the rank that
  /// looks.
  std::int16_t on_rail = 0;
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
  std::vector<NodeLink> carriers;  ///< Of this rank's tokens, in the other nodes.
  std::vector<NodeLink> sources;   ///< The ranks of other nodes whose tokens this rank carries.
};

/// The most sources that any rank carries, itself included. That is at least the number of nodes, so it is
/// also the number of boxes.
int most_carried(const Topology& topology);
int largest_node(const Topology& topology);

/// Byte offsets of the boxes in an arena. They lie where one node would have its two mailboxes, one for each
/// parity of round. Each has an outbox, an inbox and a notify message for every box: outgoing messages in the
/// first, and incoming ones in the second.
class ChunkLayout {
 public:
  ChunkLayout() = default;
  ChunkLayout(const ArenaLayout& arena, int box_count, int notify_size)
      : notify_bytes(notify_size),
        chunk_bytes((arena.sizes.mailbox / box_count - notify_room(notify_size)) / 2 / kLine * kLine),
        boxes(box_count),
        first_(arena.mailbox(0)),
        parity_bytes_(arena.sizes.mailbox) {}

  static constexpr std::int64_t mailbox_for(int box_count, int notify_size, std::int64_t chunk_size) {
    return box_count * (notify_room(notify_size) + 2 * round_up(chunk_size, kLine));
  }

  MOEFERRY_HD std::int64_t notify_out(int box) const { return first_ + box * notify_room(notify_bytes); }
  MOEFERRY_HD std::int64_t notify_in(int box) const { return notify_out(box) + parity_bytes_; }
  MOEFERRY_HD std::int64_t outbox(int round, int box) const {
    return notify_out(boxes) + (round & 1) * parity_bytes_ + box * chunk_bytes;
  }
  MOEFERRY_HD std::int64_t inbox(int round, int box) const { return outbox(round, boxes + box); }

  int notify_bytes = 0;
  std::int64_t chunk_bytes = 0;
  int boxes = 0;

 private:
  static constexpr int kLine = 128;

  MOEFERRY_HD static constexpr std::int64_t notify_room(int bytes) { return round_up(bytes, kLine); }

  std::int64_t first_ = 0;
  std::int64_t parity_bytes_ = 0;
};

/// Byte offsets of the boxes that trips use; see protocol/internode/trip.hpp. Calls take kSets sets of them
/// in turn. A set has an outbox and an inbox for every box, each with room for a notify message and a chunk.
class TripLayout {
 public:
  static constexpr int kSets = 5;

  TripLayout() = default;
  TripLayout(const ArenaLayout& arena, const ChunkLayout& chunks)
      : first_(arena.trips()),
        boxes_(chunks.boxes),
        notify_room_(round_up(chunks.notify_bytes, kLine)),
        box_bytes_(arena.sizes.trips / (2 * kSets * chunks.boxes) / kLine * kLine) {}

  static constexpr std::int64_t bytes_for(int box_count, int notify_size, std::int64_t chunk_size) {
    return 2 * kSets * box_count * (round_up(notify_size, kLine) + round_up(chunk_size, kLine));
  }

  std::int64_t chunk_bytes() const { return box_bytes_ - notify_room_; }

  MOEFERRY_HD static int set_of(std::uint64_t epoch) { return static_cast<int>(epoch % kSets); }
  MOEFERRY_HD std::int64_t notify_out(std::uint64_t epoch, int box) const {
    return first_ + (2 * set_of(epoch) * boxes_ + box) * box_bytes_;
  }
  MOEFERRY_HD std::int64_t notify_in(std::uint64_t epoch, int box) const {
    return notify_out(epoch, boxes_ + box);
  }
  MOEFERRY_HD std::int64_t outbox(std::uint64_t epoch, int box) const {
    return notify_out(epoch, box) + notify_room_;
  }
  MOEFERRY_HD std::int64_t inbox(std::uint64_t epoch, int box) const { return outbox(epoch, boxes_ + box); }

 private:
  static constexpr int kLine = 128;

  std::int64_t first_ = 0;
  int boxes_ = 0;
  int notify_room_ = 0;
  std::int64_t box_bytes_ = 0;
};

}  // namespace moeferry
