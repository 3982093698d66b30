#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace moeferry {

/// The ranks that make exchanges together. It is used only while an exchange is being constructed.
/// Copies refer to the same group.
class Group {
 public:
  /// Writes every rank's `mine`, in rank order, to `all`. Every rank passes the same size.
  /// An exchange's constructor calls it once, on its own thread, and lets its exceptions through. It cannot
  /// be interrupted from outside, so it needs a deadline of its own.
  using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

  Group(int rank, int size, AllGather all_gather);
  /// One group for each of `size` threads of this process.
  static std::vector<Group> threads(int size);

  int rank() const noexcept;
  int size() const noexcept;

  /// Aborts every open exchange that this rank made from the group, as abort_all() does, and any that
  /// it is constructing.
  void abort() const noexcept;

  struct State;
  State& state() const noexcept { return *state_; }

 private:
  explicit Group(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace moeferry
