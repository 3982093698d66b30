#pragma once

#include "exchange/turn.hpp"

namespace moeferry {

/// Gets the memory of a dispatch's results, and describes it in both the result and the call.
class DispatchOutputs {
 public:
  DispatchOutputs(const Turn& turn, const DispatchArgs& args, Call& call, Dispatched& result)
      : turn_(turn), args_(args), call_(call), result_(result) {}

  /// What the start of a call writes: the sender's half of the handle, and any peer's zero-copy buffer.
  void bind_for_start();
  /// The rest, once `call.rows` and the handle's shape are final.
  void bind_for_finish();

 private:
  Array allocate(Output output, DType dtype, std::int64_t rows, std::int64_t cols) const;
  void bind_rows();
  void bind_scales(std::int64_t column_length, std::byte* zero_copy_data);

  const Turn& turn_;
  const DispatchArgs& args_;
  Call& call_;
  Dispatched& result_;
};

}  // namespace moeferry
