#pragma once

// The joint half of the routing plan. From everybody's counts, each block works out where every rank's rows
// start in every output, and so each rank also learns of any other's overflow.
//
// So the *sender* knows a token's final row, unless it sends before it has these counts. Say that token 7 of
// rank 2 names expert 5, on rank 0:
//
//   Slot::expert_index = 3    three earlier tokens of rank 2 name that expert (plan.hpp)
//   base = 10                 ranks 0 and 1 send it ten tokens
//   start = 64                the experts before it on rank 0 take 64 rows, with their padding
//   Routing::remote_rows      64 + 10 + 3 = 77, the token's row in the output of rank 0
//
// The rank layout does the same with Slot::rank_index and Peer::base. That row also numbers the receiver's
// entries in the handle, where it is called `received`.

#include "protocol/common/plan.hpp"

namespace moeferry {

template <class Block>
MOEFERRY_HD Word count_word(const Block& b, int source, int bucket) {
  return load_relaxed(b.words(b.rank(), b.layout().counts(b.epoch, source)) + bucket);
}

template <class Block>
class Totals {
 public:
  MOEFERRY_HD explicit Totals(const Block& block)
      : b_(block),
        call_(block.call),
        total_(reinterpret_cast<int*>(block.scratch().data) +
               (has_room_to_plan(block) ? (2 + kTileWords) * block.call.buckets() : 0)),
        base_(total_ + block.call.buckets()),
        start_(base_ + block.call.buckets()),
        local_(block.call.placement.positions_of(block.rank())) {}

  /// Waits for the headers and counts of all ranks, lays out every rank's rows, and fails the call if any has
  /// too many.
  MOEFERRY_HD Outcome add_up() {
    // The rank layout places no row by expert, so there only the leader counts them, for the caller.
    Range experts{0, call_.placement.experts};
    if (!call_.by_expert()) experts = b_.is_leader() ? local_ : Range{0, 0};
    const int ranks = b_.ranks();
    const Outcome outcome = await_headers(
        b_, ranks + experts.size(), [&](int i) { return add_up_bucket(i < ranks ? i : i + experts.begin); });
    if (outcome != Outcome::kDone) return outcome;

    b_.each(ranks, [&](int q) { lay_out(q); });
    b_.grid.sync_block();
    if (experts.size() > 0) {
      b_.each(local_.size(), [&](int i) {
        b_.expert(i) = {start_[ranks + local_.begin + i], total_[ranks + local_.begin + i]};
      });
    }
    if (b_.state().overflowing == 0) [[likely]] {
      return Outcome::kDone;
    }
    latch_failure(b_, overflow());
    return Outcome::kFailed;
  }

  /// Writes what add_up() found into the sender's half of the handle.
  MOEFERRY_HD void write_handle() const {
    const Routing& routing = call_.routing;
    const Checksums checksums(call_, b_.epoch);
    if (call_.by_expert()) {
      const Range mine = b_.my_part({0, call_.tokens});
      b_.template each<kFourthQuarter>(mine.size() * call_.top_k, [&](int i) {
        const int index = mine.begin * call_.top_k + i;
        const Slot slot = routing.slots[index];
        const int bucket = b_.ranks() + slot.position;
        const int row = slot.filled ? start_[bucket] + base_[bucket] + slot.expert_index : -1;
        routing.remote_rows[index] = row;
        checksums.slot(index) = checksums.of_slot(index, slot, row);
      });
    }
    if (b_.is_leader()) {
      b_.each(local_.size(), [&](int i) {
        routing.counts[i] = b_.expert(i).count;
        routing.offsets[i] = b_.expert(i).start;
        checksums.expert(i) = checksums.of(i, b_.expert(i).start, b_.expert(i).count);
        add_relaxed(&b_.local().counters.rows[local_.begin + i], b_.expert(i).count);
      });
      b_.template each<kSecondQuarter>(b_.ranks(), [&](int q) {
        routing.rank_starts[q] = b_.peer(q).start;
        routing.rank_bases[q] = b_.peer(q).base;
        checksums.rank(q) = checksums.of(q, b_.peer(q).start, b_.peer(q).base);
      });
      b_.template each<kThirdQuarter>(1, [&](int /*only*/) {
        const BlockState& state = b_.state();
        RoutingHead head{.epoch = static_cast<std::uint32_t>(b_.epoch),
                         .fingerprint = routing.fingerprint,
                         .most_tokens = state.most_tokens,
                         .rows = state.rows,
                         .buffer = call_.zero_copy ? call_.buffer : -1};
        head.checksum = checksums.of_head(head, state.received);
        routing.rank_starts[b_.ranks()] = state.received;
        *routing.head = head;
      });
    }
  }

 private:
  /// Sums all ranks' counts for one bucket. Returns a rank whose count has not arrived, or -1.
  MOEFERRY_HD int add_up_bucket(int bucket) const {
    constexpr int kLoadsInFlight = 8;
    int missing = -1;
    std::int64_t total = 0;
    int base = 0;
    int most = 0;
    MOEFERRY_UNROLL(1)
    for (int first = 0; first < b_.ranks(); first += kLoadsInFlight) {
      Word words[kLoadsInFlight];
      MOEFERRY_UNROLL(kLoadsInFlight)
      for (int i = 0; i < kLoadsInFlight; ++i)
        words[i] = count_word(b_, min(first + i, b_.ranks() - 1), bucket);
      MOEFERRY_UNROLL(kLoadsInFlight)
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int q = first + i;
        const bool counts = q < b_.ranks() && !(call_.view.maskable && b_.peer(q).masked);
        missing = counts && !CountWord::is_from(words[i], b_.epoch) ? q : missing;
        const int count = counts ? static_cast<int>(CountWord::value(words[i])) : 0;
        base = q == b_.rank() ? static_cast<int>(total) : base;
        if (bucket == b_.rank() && q < b_.ranks()) {
          b_.peer(q).start = static_cast<int>(total);
          b_.peer(q).count = count;
        }
        total += count;
        most = max(most, count);
      }
    }
    if (missing >= 0) return missing;
    const auto rows = static_cast<int>(min<std::int64_t>(total, INT32_MAX));
    total_[bucket] = rows;
    base_[bucket] = base;
    if (bucket < b_.ranks()) {
      block_max(&b_.state().most_pairs, most);
    } else if (call_.layout == Layout::kSlab) {
      start_[bucket] = call_.capacity;
      if (rows > call_.capacity) block_max(&b_.state().overflowing, 1 + bucket);
    } else {
      start_[bucket] = padded(rows);
    }
    return -1;
  }

  MOEFERRY_HD int padded(int count) const {
    return call_.alignment == 1 ? count
                                : static_cast<int>(round_up(static_cast<unsigned>(count), call_.alignment));
  }

  /// Lays out rank q's experts, and checks that its rows fit.
  MOEFERRY_HD void lay_out(int q) const {
    const bool is_me = q == b_.rank();
    std::int64_t next = 0;
    if (call_.by_expert() || (is_me && b_.is_leader())) {
      const Range experts = call_.placement.positions_of(q);
      int* starts = start_ + b_.ranks() + experts.begin;
      MOEFERRY_UNROLL(4)
      for (int i = 0; i < experts.size(); ++i) {
        const int extent = starts[i];
        starts[i] = static_cast<int>(next);
        next += extent;
      }
    }
    const std::int64_t rows = call_.by_expert() ? next : total_[q];
    const std::int64_t room = call_.capacity != 0 ? call_.capacity : kMaxRows;
    if (total_[q] > call_.max_received || (call_.layout != Layout::kSlab && rows > room)) {
      block_max(&b_.state().overflowing, 1 + q);
    }
    const int base = call_.padded_rows != 0 ? b_.rank() * call_.padded_rows : base_[q];
    b_.peer(q).base = b_.peer(q).masked ? -1 : base;
    block_max(&b_.state().most_tokens, b_.peer(q).tokens);
    if (is_me) {
      b_.state().received = total_[q];
      b_.state().rows = static_cast<int>(rows);
    }
  }

  MOEFERRY_HD Overflow overflow() const {
    const int bucket = b_.state().overflowing - 1;
    if (bucket >= b_.ranks()) {
      int rank = 0;
      while (call_.placement.positions_of(rank).end <= bucket - b_.ranks()) ++rank;
      return {total_[bucket], rank, bucket - b_.ranks() - call_.placement.positions_of(rank).begin};
    }
    if (call_.layout != Layout::kExpert) return {total_[bucket], bucket, -1};
    const Range experts = call_.placement.positions_of(bucket);
    std::int64_t rows = 0;
    MOEFERRY_UNROLL(1)
    for (int i = experts.begin; i < experts.end; ++i) rows += padded(total_[b_.ranks() + i]);
    return {rows, bucket, -1};
  }

  const Block& b_;
  const DispatchParams& call_;
  int* total_;   ///< The rows of each bucket.
  int* base_;    ///< The rows that lower ranks put in each bucket.
  int* start_;   ///< Each expert's first row on its rank: lay_out() scans the padded sizes in place.
  Range local_;  ///< The positions of this rank's experts.
};

/// The row that Totals gives a slot of `source`, for a receiver that has only its Slot::expert_index. -1 if
/// the peer's numbers are out of range.
template <class Block>
MOEFERRY_HD int expert_row(const Block& b, int source, int local_expert, int position, int expert_index) {
  auto index = static_cast<unsigned>(expert_index);
  MOEFERRY_UNROLL(4)
  for (int q = 0; q < source; ++q) {
    if (b.call.view.maskable && b.peer(q).masked) continue;
    // This block has seen all counts arrive, so a cached load will do.
    index += CountWord::value(b.words(b.rank(), b.layout().counts(b.epoch, q))[b.ranks() + position]);
  }
  const LocalExpert expert = b.expert(local_expert);
  return index < static_cast<unsigned>(expert.count) ? expert.start + static_cast<int>(index) : -1;
}

/// A workspace lasts for one kernel, so this reads back from the handle the totals that an earlier kernel of
/// the dispatch worked out.
template <class Block>
MOEFERRY_HD void recall_totals(const Block& b) {
  const Routing& routing = b.call.routing;
  b.each(b.ranks(), [&](int q) {
    b.peer(q).start = routing.rank_starts[q];
    b.peer(q).count = routing.rank_starts[q + 1] - routing.rank_starts[q];
    b.peer(q).base = routing.rank_bases[q];
  });
  b.each(b.call.local_experts, [&](int i) { b.expert(i) = {routing.offsets[i], routing.counts[i]}; });
  if (b.is_first_thread()) {
    b.state().received = routing.rank_starts[b.ranks()];
    b.state().most_tokens = routing.head->most_tokens;
  }
  b.grid.sync_block();
}

/// Ends the host's wait, and gives it the sizes of a dispatch's outputs.
template <class Block>
MOEFERRY_HD void tell_host(const Block& b, bool succeeded) {
  if (!b.is_leader()) return;
  Monitor& monitor = b.monitor();
  const bool counted = succeeded && b.call.op == Op::kDispatch;
  if constexpr (Dispatches<typename Block::Params>) {
    if (counted) b.each(b.call.local_experts, [&](int i) { monitor.counts[i] = b.expert(i).count; });
  }
  b.grid.sync_block();
  if (!b.is_first_thread()) return;
  monitor.succeeded = succeeded ? 1 : 0;
  monitor.most_tokens = b.state().most_tokens;
  if (counted) {
    monitor.received = b.state().received;
    monitor.rows = b.state().rows;
  }
  store_release(&monitor.counted, b.call.host_ticket);
}

}  // namespace moeferry
