#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "moeferry/exchange.hpp"
#include "verify/queue.hpp"

namespace moeferry::testing {

enum class Mode { kHostWait, kNoHostWait, kSplit, kZeroCopy };
inline constexpr Mode kModes[] = {Mode::kHostWait, Mode::kNoHostWait, Mode::kSplit, Mode::kZeroCopy};

/// One rank's round trips through experts that change nothing. Every trip has new rows and a new routing, and
/// small whole numbers make the right result exact. All memory is allocated up front.
class Traffic {
 public:
  static constexpr int kTokens = 16;
  static constexpr int kHidden = 64;
  static constexpr int kExperts = 12;
  static constexpr int kTopK = 3;

  /// With `pooled`, no mailbox holds the batch: calls use the pool, and some ranks pipeline. None is split.
  Traffic(DeviceKind kind, int rank, bool pooled = false);
  /// Outputs that the library has allocated are freed on the queue's stream, so they go first.
  ~Traffic() { dispatched = {}; }

  /// Sized for every mode.
  Options options(double timeout_seconds = 15) const;
  static int expert_of(int rank, int trip, int token, int slot);

  /// Writes the next trip's inputs.
  void load();
  DispatchArgs dispatch_args(Mode mode = Mode::kHostWait);
  CombineArgs combine_args(Mode mode = Mode::kHostWait);
  void dispatch(Exchange& exchange, Mode mode = Mode::kHostWait);
  void combine(Exchange& exchange, Mode mode = Mode::kHostWait);
  /// Throws the exchange's error, if any. Else fails the test unless the output is right, with no share from
  /// `absent_experts`.
  void verify(Exchange& exchange, const std::vector<int>& absent_experts = {});
  void round_trip(Exchange& exchange, Mode mode = Mode::kHostWait);

  /// Names an expert that does not exist, until the next load().
  void spoil_ids();
  /// Records calls for replay, also on the CPU.
  std::function<void()> capture(const std::function<void()>& calls);
  /// A round trip without a host wait, as a graph. Its outputs are made first.
  std::function<void()> capture_step(Exchange& exchange, Mode mode = Mode::kNoHostWait);
  /// As verify(), but leaves the exchange alone.
  void expect_right_output(const std::vector<int>& absent_experts = {});
  bool output_is_nan();

  std::vector<float> output();
  std::vector<std::int32_t> read_words(const void* from, std::int64_t count);
  verify::Queue& queue() { return *queue_; }

  Dispatched dispatched;

 private:
  float value(int token, int channel) const;
  Mode feasible(Mode mode) const { return pooled_ && mode == Mode::kSplit ? Mode::kNoHostWait : mode; }
  Array make_array(DType dtype, std::int64_t cols);

  std::unique_ptr<verify::Queue> queue_;
  int rank_;
  bool pooled_;
  int trip_ = 0;
  Array x_, ids_, weights_, out_;
  std::map<Output, Memory> outputs_;
};

}  // namespace moeferry::testing
