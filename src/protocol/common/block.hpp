#pragma once

// The protocol is written once, for a *grid*: blocks of threads, where a block shares a workspace and a
// barrier. On a GPU those are CUDA's blocks; on the CPU, threads in ones or twos. A Grid supplies
//
//   kDecode                      true if it only runs calls that pass is_decode(); see intranode/decode.hpp
//   faces_link()                 false in the local blocks of a pipelined call; see intranode/pass.hpp
//   thread(), threads(), block(), blocks()                  the last two count the blocks of this one's kind
//   sync_block(), block_any()    __syncthreads() and __syncthreads_or()
//   workspace(), workspace_bytes()
//   arena(rank), pool(rank)      where that rank's are mapped
//   admit_next_kernel()          says that this block will wait for no peer any more
//   now(), doorbell(), pause(polls, doorbell), wake()       for waiting; see wait.hpp
//   trap()                       ends the CUDA context, or the process; see alarm.hpp
//   puts(port)                   the PutPort, or its like, that Puts::port points to; only for trips
//   prefetch(address)            a hint
//   fill(data, bytes, value)     memset by the whole block
//   scatter(job, scratch), weigh(job), reduce(job, scratch) see rows.hpp
//
// Wherever a template parameter is named Block, it is a BlockOf.

#include <cstddef>
#include <cstdint>

#include "protocol/common/params.hpp"

namespace moeferry {

/// What a block knows about one rank.
struct Peer {
  Word awaited_since;  ///< When the block first missed this rank's header, or 0.
  int masked;
  int blame;        ///< A Blame.
  int was_stalled;  ///< In a screen: it was itself waiting, late in the wait for it.

  // From this rank's header.
  int tokens;
  int blocks;
  std::uint32_t traits;
  std::uint32_t lent;
  int buffer;
  Offer offer;

  // From the routing. Rows are numbered as in the rank layout.
  int start;  ///< The tokens that come here from lower ranks; see BlockOf::first_row().
  int count;  ///< How many come from this rank.
  int base;   ///< The first row there that comes from here, or -1 if the rank was masked at the dispatch.

  // The block's share of those `count` rows; see block_share.hpp.
  int share_first;
  int share_count;

  MOEFERRY_HD bool sends_by(Path way) const {
    return (traits & kPathBits) == static_cast<std::uint32_t>(way);
  }
  /// Whether the rank is masked now, or was when the routing was made.
  MOEFERRY_HD bool left_out() const { return masked != 0 || base < 0; }
};

struct BlockState {
  std::uint32_t header[kFields];  ///< This rank's.
  int breakdown;                  ///< A Breakdown.
  /// The first slot with a bad expert id, counted from the end so that a maximum finds it. 0 if there is
  /// none.
  int bad_slot;
  int most_tokens;       ///< The most tokens of any rank.
  int most_pairs;        ///< The most tokens that any rank sends to any one rank.
  int received;          ///< The tokens that this rank receives.
  int rows;              ///< The rows that they take in the layout.
  int disagreed;         ///< Not 0 once a peer's word has failed the call.
  std::uint32_t traits;  ///< The Traits that any rank has, once their headers have come.
  Word view_ended_at;    ///< As in LocalState, in a dispatch that may push early.
  int overflowing;       ///< 1 + a bucket that gets too many rows, else 0.
};

/// A local expert's rows in the output of a dispatch.
struct LocalExpert {
  int start;
  int count;
};

struct Scratch {
  std::byte* data;
  int bytes;
};

/// The scratch that the movers need at least.
inline constexpr int kLeastMoverBytes = 72 << 10;

/// The size of the tables at the start of a workspace, which last the whole kernel. The rest is scratch,
/// first for the planner and then for the movers.
MOEFERRY_HD constexpr int lasting_bytes(int ranks, int local_experts, bool spans_nodes) {
  const auto bytes = round_up(sizeof(BlockState), 8) +
                     ranks * (sizeof(Peer) + sizeof(Range) + (spans_nodes ? sizeof(Location) : 0)) +
                     local_experts * sizeof(LocalExpert);
  return static_cast<int>(round_up(bytes, 128));
}

/// Where in the block a loop starts; see BlockOf::each().
enum Quarter : unsigned { kFirstQuarter, kSecondQuarter, kThirdQuarter, kFourthQuarter };

/// One thread's view of its block, in one kernel.
template <class Grid, class CallParams>
struct BlockOf {
  using Params = CallParams;
  static constexpr bool kDecode = Grid::kDecode;
  static constexpr bool kSpansNodes = Params::kSpansNodes;
  static constexpr bool kTrip = Params::kTrip;

  Grid& grid;
  const Params& call;
  /// `call.header` in memory. A decode kernel keeps `call` in registers, which cannot be indexed.
  const std::uint32_t* header = call.header;
  Word epoch = 0;  ///< The call's number, from 1.
  /// The value of the next flag among the ranks. Value 0 is for a barrier among this rank's own blocks.
  int next_flag = 1;
  /// The wait for the headers has also acquired the flags of `next_flag`.
  bool has_flags = false;

  MOEFERRY_HD int rank() const { return call.view.rank; }
  MOEFERRY_HD int ranks() const { return call.view.ranks; }
  MOEFERRY_HD const ArenaLayout& layout() const { return call.view.arena; }
  MOEFERRY_HD LocalState& local() const { return *call.view.local; }
  MOEFERRY_HD Monitor& monitor() const { return *call.view.monitor; }

  /// Whether `other` is in this rank's node, so that its arena is mapped here.
  MOEFERRY_HD bool maps([[maybe_unused]] int other) const {
    if constexpr (kSpansNodes) return location(other).node == call.step.node;
    return true;
  }

  MOEFERRY_HD bool is_first_thread() const { return grid.thread() == 0; }
  /// The leader writes what all blocks know. It is the last block, which has the least to do in a tiny batch.
  MOEFERRY_HD bool is_leader() const { return grid.block() == grid.blocks() - 1; }
  /// How many blocks post flags. A combine that is read in place only releases what earlier kernels wrote.
  /// One block can do that, and fences at system scope take longer the more of them there are.
  MOEFERRY_HD int flagging_blocks() const {
    if constexpr (Combines<Params> && !kSpansNodes) {
      if (call.all_in_place()) return 1;
    }
    return grid.blocks();
  }
  MOEFERRY_HD Divisor by_blocks() const {
    if constexpr (Params::kPipelined) {
      if (!grid.faces_link()) return call.pass.by_local_blocks;
    }
    return call.view.by_blocks;
  }
  /// The blocks of the kernel, of both kinds.
  MOEFERRY_HD int all_blocks() const {
    if constexpr (Params::kPipelined) return call.view.by_blocks.value() + call.pass.by_local_blocks.value();
    return grid.blocks();
  }
  MOEFERRY_HD Range my_part(Range whole) const { return whole.part(grid.block(), by_blocks()); }

  MOEFERRY_HD BlockState& state() const { return *reinterpret_cast<BlockState*>(grid.workspace()); }
  MOEFERRY_HD Peer& peer(int rank) const {
    return reinterpret_cast<Peer*>(grid.workspace() + round_up(sizeof(BlockState), 8))[rank];
  }
  /// Across nodes: which rows the current chunk of `rank`'s tokens holds, out of those of all rounds.
  MOEFERRY_HD Range& chunk_rows(int rank) const { return reinterpret_cast<Range*>(&peer(ranks()))[rank]; }
  /// Across nodes: a copy of Step::locations, which every acquire would drop from a GPU's cache.
  MOEFERRY_HD Location& location(int rank) const {
    return reinterpret_cast<Location*>(&chunk_rows(ranks()))[rank];
  }
  /// Only in the dispatch that makes the handle.
  MOEFERRY_HD LocalExpert& expert(int index) const {
    return reinterpret_cast<LocalExpert*>(&location(kSpansNodes ? ranks() : 0))[index];
  }
  MOEFERRY_HD Scratch scratch() const {
    const int taken = lasting_bytes(ranks(), call.reads_handle() ? 0 : call.local_experts, kSpansNodes);
    return {grid.workspace() + taken, grid.workspace_bytes() - taken};
  }

  MOEFERRY_HD Word* words(int rank, std::int64_t offset) const {
    return reinterpret_cast<Word*>(grid.arena(rank) + offset);
  }
  /// The first row here, as the rank layout and the handle number them, that comes from rank q.
  MOEFERRY_HD int first_row(int q) const {
    return call.padded_rows != 0 ? q * call.padded_rows : peer(q).start;
  }

  MOEFERRY_HD bool any_rank(Trait trait) const { return (state().traits & trait) != 0; }

  /// The distance from this rank's zero-copy buffer to that of rank `to`.
  MOEFERRY_HD std::ptrdiff_t buffer_shift(int to) const {
    return grid.arena(to) + layout().zero_copy(peer(to).buffer) -
           (grid.arena(rank()) + layout().zero_copy(call.buffer));
  }

  /// Shares out [0, count) among the block's threads. A tiny batch is bound by the length of its chain of
  /// instructions, so independent loops start at different `kQuarter`s of the block and run side by side.
  template <Quarter kQuarter = kFirstQuarter, class Body>
  MOEFERRY_HD void each(int count, Body&& body) const {
    const auto threads = static_cast<unsigned>(grid.threads());
    MOEFERRY_UNROLL(1)
    for (unsigned i = (grid.thread() + threads - kQuarter * threads / 4) % threads;
         i < static_cast<unsigned>(count); i += threads) {
      body(static_cast<int>(i));
    }
  }

  /// Shares out the ranks of this node.
  template <Quarter kQuarter = kFirstQuarter, class Body>
  MOEFERRY_HD void each_neighbour(Body&& body) const {
    each<kQuarter>(ranks(), [&](int q) {
      if (maps(q)) body(q);
    });
  }

  /// Shares out every slot of `count` tokens.
  template <Quarter kQuarter = kFirstQuarter, class Body>
  MOEFERRY_HD void each_slot(int count, Body&& body) const {
    each<kQuarter>(count * call.top_k, [&](int i) {
      const int token = call.by_top_k.divide(i);
      body(token, i - token * call.top_k);
    });
  }

  /// The largest value of `field` among all ranks.
  MOEFERRY_HD int most(int Peer::* field) const {
    int value = 0;
    MOEFERRY_UNROLL(2)
    for (int q = 0; q < ranks(); ++q) value = max(value, peer(q).*field);
    return value;
  }
};

}  // namespace moeferry
