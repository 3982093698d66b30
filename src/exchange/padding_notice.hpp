#pragma once

#include "exchange/state.hpp"
#include "protocol/common/params.hpp"

namespace moeferry {

/// Tells on standard error that a call's messages between nodes are mostly padding, and what avoids that.
/// Only rank 0 does, and once for each remedy.
class PaddingNotice {
 public:
  /// `call` is padded to `rows_per_token` rows for each of its `max_tokens`.
  void consider(const Exchange::State& state, const RowParams& call, int rows_per_token);

 private:
  bool told_of_limit_ = false;
  bool told_of_slots_ = false;
};

}  // namespace moeferry
