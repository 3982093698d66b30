#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "call_arrays.hpp"
#include "interruption.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry::python {

/// An Exchange, and what Python adds to it. Its own members are guarded by the GIL.
class BoundExchange {
 public:
  static std::unique_ptr<BoundExchange> open(const Group& group, Options options);
  explicit BoundExchange(Exchange exchange);
  BoundExchange(const BoundExchange&) = delete;
  BoundExchange& operator=(const BoundExchange&) = delete;
  ~BoundExchange();

  Exchange& core() { return *core_; }

  /// Runs `work` so that signals can interrupt its waits.
  template <typename Work>
  auto waiting(Work&& work) {
    return Interruption::during(std::forward<Work>(work));
  }

  // The tuples of options are those that moeferry._exchange builds. `pool` is a moeferry._pool.Pool or None.
  nb::tuple dispatch(const Framework& framework, nb::handle x, nb::handle topk_idx, nb::handle topk_weights,
                     nb::handle scales, nb::handle handle, const nb::tuple& sizing, const nb::tuple& delivery,
                     nb::handle pool);
  /// A repeat with DispatchArgs::row_factors. Returns its rows, and their dot products or None.
  nb::tuple dispatch_weighted(const Framework& framework, nb::handle x, nb::handle handle,
                              nb::handle row_factors, nb::handle dot_with, int num_sms);
  nb::object combine(const Framework& framework, nb::handle x, nb::handle handle, nb::handle out,
                     nb::handle bias, nb::handle topk_weights, nb::handle slot_weights,
                     const nb::tuple& options);
  nb::object combine_buffer(const Framework& framework, nb::handle x, int dtype, std::int64_t hidden,
                            std::uintptr_t stream);
  /// An array in the pool, or None if that has no room.
  nb::object view_in_pool(const Framework& framework, int dtype, std::int64_t rows, std::int64_t cols);
  nb::tuple plan_shape(std::int64_t tokens, std::int64_t top_k, const nb::tuple& sizing);
  void copy_mask(const Framework& framework, nb::handle out, std::uintptr_t stream);
  void finish(Ticket ticket, std::uintptr_t stream);
  Ticket last_ticket() const { return unfinished_.empty() ? 0 : unfinished_.back().first; }

  /// `unused` holds an address and a size for each range.
  std::int64_t sleep(const std::vector<std::pair<std::uintptr_t, std::size_t>>& unused,
                     std::uintptr_t stream);
  std::unique_ptr<BoundExchange> shrink(nb::handle place);
  void attach(std::uintptr_t resource, nb::object finalize);
  /// Frees the recycled blocks, for when the exchange ends.
  void drop_pool() { pool_.reset(); }

 private:
  /// Runs `parse`. If it fails, rejects the call, so that it fails on the peers too.
  template <typename Parse>
  void parse_or_reject(Stream stream, Parse&& parse);
  /// Keeps the arrays of a split call until it has been finished, by finish() or by later calls.
  void remember(Ticket ticket, CallArrays& arrays);
  /// Returns a view of `array`, which lies in the arena, and remembers its address for is_lent().
  nb::object lend(const Framework& framework, const Array& array);
  /// Whether `matrix` is all of a combine buffer, as it was last asked for.
  bool is_combine_buffer(const Matrix& matrix) const;
  /// Whether `matrix` starts where a view from lend() does. If so and it is empty, restores its address.
  bool is_lent(const Framework& framework, nb::handle array, Matrix& matrix) const;

  std::optional<Exchange> core_;
  Device device_;
  std::shared_ptr<BlockPool> pool_;
  std::deque<std::pair<Ticket, std::vector<nb::object>>> unfinished_;
  std::vector<const void*> lent_;  ///< The addresses of views from lend(), oldest first.
  std::map<const void*, std::int64_t> combine_buffer_cols_;
};

}  // namespace moeferry::python
