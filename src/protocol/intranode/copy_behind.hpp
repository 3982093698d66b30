#pragma once

// A kernel that follows a dispatch on one node that is not pipelined. With few ranks a token has several rows
// on each, which the SMs that face the link would take long to write. So those write only its lead row, and
// this copies that to the others on the other SMs. It waits for nothing, and no peer knows of it.

#include "protocol/common/delivery.hpp"

namespace moeferry {

/// The scatter job that copies each received token from its lead row to its others.
class CopyLeadRows : public JobSize {
 public:
  MOEFERRY_HD CopyLeadRows(const DispatchParams& call, Range tokens)
      : format(delivered_format(call)), call_(call), first_(tokens.begin) {
    items = busy = tokens.size();
    width = call.top_k;
  }

  MOEFERRY_HD Delivery locate(int item) const {
    return Delivery::of(call_, Copies::kFromLeadRow, first_ + item,
                        [](const Source& /*unused*/) { return Row{}; });
  }
  MOEFERRY_HD Copy copy(const Delivery& item, int k) const { return item.copy(call_, k); }

  CopyFormat format;

 private:
  const DispatchParams& call_;
  int first_;
};

/// It stays in bounds whatever the handle holds. If the dispatch has failed, it finds no token or copies
/// poison. A GPU runs the job without this frame.
template <class Grid>
MOEFERRY_HD Outcome run_body(BlockOf<Grid, CopyBehindParams>& b) {
  b.grid.scatter(CopyLeadRows(b.call, b.my_part({0, received_tokens(b.call)})), b.scratch());
  return Outcome::kDone;
}

}  // namespace moeferry
