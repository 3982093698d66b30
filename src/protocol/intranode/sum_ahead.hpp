#pragma once

// A kernel that goes before a small combine on one node. With few ranks a token has several rows on each,
// which the SMs that face the link would take long to sum. So this sums them on the other SMs, and the
// combine sends the sums as it would rows of the rank layout. It waits for nothing, and no peer knows of it.

#include "protocol/common/terms.hpp"

namespace moeferry {

/// The reduce job that weights and sums the rows of each received token.
class SumHeldRows : public JobSize {
 public:
  struct Item {
    bool wanted;
    int received;
    std::byte* to;
  };

  MOEFERRY_HD SumHeldRows(const SumAheadParams& call, Range tokens)
      : format{.dtype = call.format.dtype, .weighted = call.weighted},
        columns{0, call.hidden},
        call_(call),
        mine_(tokens) {
    items = busy = mine_.size();
    width = call_.top_k;
  }

  MOEFERRY_HD Item locate(int item) const {
    return {true, mine_.begin + item, call_.sums.at(mine_.begin + item)};
  }
  MOEFERRY_HD Term term(const Item& item, int k) const { return held_term(call_, item.received, k); }

  SumFormat format;
  Range columns;

 private:
  const SumAheadParams& call_;
  Range mine_;
};

/// It stays in bounds whatever the handle holds, and the combine fails if that was damaged. A GPU runs the
/// job without this frame.
template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, SumAheadParams>& b) {
  b.grid.reduce(SumHeldRows(b.call, b.my_part({0, received_tokens(b.call)})), b.scratch());
  return Outcome::kDone;
}

}  // namespace moeferry
