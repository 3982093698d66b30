#include "bound_exchange.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace moeferry::python {

std::unique_ptr<BoundExchange> BoundExchange::open(const Group& group, Options options) {
  options.interrupted = Interruption::poller();
  return std::make_unique<BoundExchange>(Interruption::during([&] { return Exchange(group, options); }));
}

BoundExchange::BoundExchange(Exchange exchange)
    : core_(std::move(exchange)),
      device_(core_->options().device),
      pool_(device_.kind == DeviceKind::kCpu ? std::make_shared<BlockPool>() : nullptr) {}

BoundExchange::~BoundExchange() {
  const WithoutGil released;
  core_.reset();
}

std::int64_t BoundExchange::sleep(const std::vector<std::pair<std::uintptr_t, std::size_t>>& unused,
                                  std::uintptr_t stream) {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(unused.size());
  for (const auto& [address, bytes] : unused)
    ranges.emplace_back(reinterpret_cast<std::byte*>(address), bytes);
  const std::int64_t freed = waiting([&] { return core_->sleep(reinterpret_cast<Stream>(stream), ranges); });
  unfinished_.clear();
  if (pool_) pool_ = std::make_shared<BlockPool>();
  return freed;
}

std::unique_ptr<BoundExchange> BoundExchange::shrink(nb::handle place) {
  const auto ask = [place](const std::vector<int>& survivors) {
    std::vector<int> placement;
    if (place.is_none()) return placement;
    Interruption::call_back_or_abort([&] { placement = nb::cast<std::vector<int>>(place(survivors)); });
    return placement;
  };
  Exchange survivor = waiting([&] { return core_->shrink(ask); });
  drop_pool();
  return std::make_unique<BoundExchange>(std::move(survivor));
}

void BoundExchange::attach(std::uintptr_t resource, nb::object finalize) {
  const auto step = [function = share(std::move(finalize))] {
    Interruption::call_back([&] { nb::handle(function.get())(); });
  };
  waiting([&] { core_->attach(reinterpret_cast<void*>(resource), step); });
}

void BoundExchange::remember(Ticket ticket, CallArrays& arrays) {
  if (ticket != 0) unfinished_.emplace_back(ticket, arrays.release());
  const std::size_t still_unfinished = ticket != 0 ? 2 : 0;
  while (unfinished_.size() > still_unfinished) unfinished_.pop_front();
}

void BoundExchange::finish(Ticket ticket, std::uintptr_t stream) {
  waiting([&] { core_->finish(ticket, reinterpret_cast<Stream>(stream)); });
  while (!unfinished_.empty() && unfinished_.front().first <= ticket) unfinished_.pop_front();
}

nb::object BoundExchange::lend(const Framework& framework, const Array& array) {
  // Bounds `lent_`. A zero-copy slot needs two entries; the rest are for buffers that move with the shape.
  const std::size_t limit = 8 * static_cast<std::size_t>(core_->options().zero_copy_slots);
  std::erase(lent_, array.data);
  if (!lent_.empty() && lent_.size() >= limit) lent_.erase(lent_.begin());
  lent_.push_back(array.data);
  return framework.view(array);
}

bool BoundExchange::is_lent(const Framework& framework, nb::handle array, Matrix& matrix) const {
  if (lent_.empty()) return false;
  void* address = matrix.rows == 0 ? framework.address_of_empty(array) : matrix.data;
  if (std::ranges::find(lent_, address) == lent_.end()) return false;
  matrix.data = address;
  return true;
}

nb::object BoundExchange::combine_buffer(const Framework& framework, nb::handle x, int dtype,
                                         std::int64_t hidden, std::uintptr_t stream) {
  CallArrays arrays(framework, device_, nullptr);
  Matrix dispatched = arrays.borrow("got.x", x, Form::kRowsOrSlabs);
  if (!is_lent(framework, x, dispatched)) {
    throw InvalidArgument("got.x is not in this exchange's arena; dispatch with zero_copy=True",
                          {core_->rank()});
  }
  const Array buffer = waiting([&] {
    return core_->combine_buffer(dispatched, static_cast<DType>(dtype), hidden,
                                 reinterpret_cast<Stream>(stream));
  });
  combine_buffer_cols_[buffer.data] = buffer.cols;
  return lend(framework, buffer);
}

nb::object BoundExchange::view_in_pool(const Framework& framework, int dtype, std::int64_t rows,
                                       std::int64_t cols) {
  const auto type = static_cast<DType>(dtype);
  const Memory block =
      core_->allocate_in_pool(rows * cols * size_of(type), framework.current_stream(device_));
  return block ? framework.view({Matrix::dense(block.get(), type, device_, rows, cols), block}) : nb::none();
}

bool BoundExchange::is_combine_buffer(const Matrix& matrix) const {
  const auto found = combine_buffer_cols_.find(matrix.data);
  return found != combine_buffer_cols_.end() && found->second == matrix.cols;
}

void BoundExchange::copy_mask(const Framework& framework, nb::handle out, std::uintptr_t stream) {
  CallArrays arrays(framework, device_, nullptr);
  const auto words = arrays.borrow_words("out", out, core_->size());
  std::vector<nb::object> kept;
  if (framework.describe("out", out, kept).read_only) throw InvalidArgument("out is read-only");
  waiting([&] { core_->copy_mask(words.data(), reinterpret_cast<Stream>(stream)); });
}

}  // namespace moeferry::python
