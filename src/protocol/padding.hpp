#pragma once

// What a call writes where it has no result: padding, spare rows, and the outputs of a failed call.

#include "protocol/block.hpp"

namespace moeferry {

/// -1 as an integer, and NaN in every floating-point type that has one.
inline constexpr std::uint8_t kPoison = 0xFF;

template <class Team>
MOEFERRY_HD void clear_local_ids(const Block<Team>& b, Range rows) {
  const std::int64_t row_bytes = b.call.top_k * (b.call.wide_ids ? 8 : 4);
  if (!b.call.local_ids) return;
  b.team.fill(static_cast<std::byte*>(b.call.local_ids) + rows.begin * row_bytes, rows.size() * row_bytes,
              kPoison);
}

template <class Team>
MOEFERRY_HD void zero_padding(const Block<Team>& b) {
  const Call& call = b.call;
  const int units = call.format.scale_bytes / call.format.scale_unit;
  MOEFERRY_UNROLL(1)
  for (int i = b.team.block(); i < call.local_experts; i += b.team.blocks()) {
    const LocalExpert expert =
        call.op == Op::kDispatch ? b.expert(i) : LocalExpert{call.routing.offsets[i], call.routing.counts[i]};
    // A caller can write to the counts and offsets of a handle.
    if (!is_below(expert.start, call.rows) || !is_below(expert.count, call.rows - expert.start)) continue;
    int padded = round_up(expert.count, call.alignment);
    if (call.layout == Layout::kSlab) padded = smaller(padded, call.capacity);
    const Range gap{expert.start + expert.count, expert.start + smaller(padded, call.rows - expert.start)};
    if (gap.size() == 0) continue;

    b.team.fill(call.out.at(gap.begin), gap.size() * call.out.stride, 0);
    if (call.row_weights) b.each(gap.size(), [&](int j) { call.row_weights[gap.begin + j] = 0.0F; });
    MOEFERRY_UNROLL(1)
    for (std::int64_t j = b.team.thread(); j < static_cast<std::int64_t>(gap.size()) * units;
         j += b.team.threads()) {
      std::byte* at = call.out.row(gap.begin + static_cast<int>(j / units))
                          .scale_byte(static_cast<int>(j % units) * call.format.scale_unit);
      if (call.format.scale_unit == 4) {
        *reinterpret_cast<std::uint32_t*>(at) = 0;
      } else {
        *at = std::byte{0};
      }
    }
  }
}

template <class Team>
MOEFERRY_HD void fill_gaps(const Block<Team>& b) {
  if (b.call.local_ids) clear_local_ids(b, b.my_part({b.state().received, b.call.rows}));
  if (b.call.zero_padding) zero_padding(b);
}

/// Makes sure that nothing a failed call leaves can pass for a result. If the failure may be this block's
/// `alone`, it spoils everything and not just its part.
template <class Team>
MOEFERRY_HD void spoil_outputs(const Block<Team>& b, bool alone) {
  const Call& call = b.call;
  const auto part_of = [&](int count) { return alone ? Range{0, count} : b.my_part({0, count}); };
  if (call.op == Op::kDispatch) {
    clear_local_ids(b, part_of(call.rows));
    if (!alone && !b.is_scribe()) return;
    b.each(call.local_experts, [&](int i) { call.routing.counts[i] = call.routing.offsets[i] = 0; });
    b.each(b.ranks() + 1, [&](int q) { call.routing.rank_starts[q] = 0; });
    b.each(b.ranks(), [&](int q) { call.routing.rank_bases[q] = 0; });
    if (b.is_first_thread()) *call.routing.head = {};
  } else if (call.op == Op::kRepeatDispatch || call.op == Op::kCombine) {
    const bool combines = call.op == Op::kCombine;
    const Range rows = part_of(combines ? call.tokens : call.rows);
    const int bytes =
        combines ? call.hidden * (call.format.dtype == DType::kFloat32 ? 4 : 2) : call.format.bytes;
    MOEFERRY_UNROLL(1)
    for (int row = rows.begin; row < rows.end; ++row) b.team.fill(call.out.at(row), bytes, kPoison);
  }
}

}  // namespace moeferry
