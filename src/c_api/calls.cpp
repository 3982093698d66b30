// What an open exchange does.

#include <algorithm>
#include <memory>
#include <vector>

#include "c_api/boundary.hpp"
#include "group/system.hpp"

using namespace moeferry;
using namespace moeferry::c_api;

namespace {

const Handle* handle_of(const moeferry_dispatched* routing) {
  return routing != nullptr ? &routing->dispatched.handle : nullptr;
}

Allocator allocator_of(const moeferry_dispatch_args& args) {
  if (args.allocate == nullptr) return {};
  return [&args](Output output, DType dtype, std::int64_t rows, std::int64_t cols) {
    void* data = args.allocate(args.allocate_context, static_cast<int32_t>(output),
                               static_cast<int32_t>(dtype), rows, cols);
    if (data == nullptr && rows != 0 && cols != 0) {
      throw SystemError(text("the allocate callback returned null for ", rows, " x ", cols, " ", dtype));
    }
    return Memory(Memory(), data);
  };
}

DispatchArgs args_from_c(const moeferry_dispatch_args& args) {
  return {.x = from_c(args.x),
          .scales = from_c(args.scales),
          .topk_idx = from_c(args.topk_idx),
          .topk_weights = from_c(args.topk_weights),
          .handle = handle_of(args.routing),
          .layout = static_cast<Layout>(args.layout),
          .num_experts = args.num_experts,
          .alignment = args.alignment == 0 ? 1 : args.alignment,
          .zero_padding = args.no_zero_padding == 0,
          .quantize = static_cast<Quantize>(args.quantize),
          .column_major_scales = args.column_major_scales != 0,
          .host_wait = args.no_host_wait == 0,
          .max_tokens = args.max_tokens,
          .capacity = args.capacity,
          .zero_copy = args.zero_copy != 0,
          .allocator = allocator_of(args),
          .options = {args.stream, args.num_sms, args.split != 0}};
}

CombineArgs args_from_c(const moeferry_combine_args& args) {
  return {.x = from_c(args.x),
          .out = from_c(args.out),
          .bias = {from_c(args.bias[0]), from_c(args.bias[1])},
          .handle = handle_of(args.routing),
          .rank_layout = args.rank_layout != 0,
          .weighted = args.unweighted == 0,
          .topk_weights = from_c(args.topk_weights),
          .reduction = static_cast<Reduction>(args.reduction),
          .fp8_wire = args.fp8_wire != 0,
          .zero_copy = args.zero_copy != 0,
          .options = {args.stream, args.num_sms, args.split != 0}};
}

/// A call that is refused here must still take its turn, or its peers would wait for it.
void check_or_reject(Exchange& exchange, const std::function<void()>& check) {
  const std::optional<Error> refusal = error_of(check);
  if (!refusal) return;
  exchange.reject();
  throw InvalidArgument(refusal->what(), {exchange.rank()});
}

template <class Word>
const Word* words_at(const Memory& memory, std::int64_t offset) {
  return memory ? static_cast<const Word*>(memory.get()) + offset : nullptr;
}

template <class T>
void copy_padded(const std::vector<T>& from, T* to, std::size_t length, const char* name) {
  if (length == 0) return;
  std::fill_n(&required(to, name), length, T{});
  std::copy_n(from.begin(), std::min(from.size(), length), to);
}

}  // namespace

moeferry_status moeferry_exchange_info(const moeferry_exchange* exchange, moeferry_info* info,
                                       moeferry_error** error) {
  return guarded(error, [&] {
    const Exchange& from = required(exchange, "exchange").exchange;
    write_struct(info,
                 {.rank = from.rank(),
                  .ranks = from.size(),
                  .original_ranks = from.original_ranks().data(),
                  .num_experts = from.options().num_experts,
                  .arena_bytes = from.arena_bytes(),
                  .id = from.id(),
                  .timeout_seconds = from.options().timeout.count()},
                 "info");
  });
}

moeferry_status moeferry_experts_of(const moeferry_exchange* exchange, int32_t rank, int32_t num_experts,
                                    int32_t* experts, int32_t capacity, int32_t* count,
                                    moeferry_error** error) {
  return guarded(error, [&] {
    if (capacity < 0) throw InvalidArgument(text("capacity is ", capacity, ", but must not be negative"));
    const std::vector<int> ids = required(exchange, "exchange").exchange.experts_of(rank, num_experts);
    required(count, "count") = static_cast<int32_t>(ids.size());
    copy_padded(ids, experts, std::min(capacity, *count), "experts");
  });
}

moeferry_status moeferry_dispatch(moeferry_exchange* exchange, const moeferry_dispatch_args* args,
                                  moeferry_dispatched** dispatched, moeferry_error** error) {
  return guarded(error, [&] {
    check_or_reject(unwrap(exchange), [&] {
      result_slot(dispatched, "dispatched");
      read_struct(args, "args");
    });
    *dispatched = new moeferry_dispatched{unwrap(exchange).dispatch(args_from_c(*args))};
  });
}

moeferry_status moeferry_dispatched_outputs(const moeferry_dispatched* dispatched, moeferry_outputs* outputs,
                                            moeferry_error** error) {
  return guarded(error, [&] {
    const Dispatched& from = required(dispatched, "dispatched").dispatched;
    const Handle& handle = from.handle;
    const RoutingOffsets at = offsets_of(handle.shape);
    write_struct(outputs,
                 {.x = to_c(from.x),
                  .scales = to_c(from.scales),
                  .topk_idx = to_c(from.topk_idx),
                  .row_weights = to_c(from.row_weights),
                  .local_experts = handle.shape.local_experts,
                  .received = handle.shape.received,
                  .counts = words_at<int32_t>(handle.sent, at.counts),
                  .offsets = words_at<int32_t>(handle.sent, at.offsets),
                  .rank_starts = words_at<int32_t>(handle.sent, at.rank_starts),
                  .sources = words_at<int32_t>(handle.received, at.sources),
                  .slot_rows = words_at<int32_t>(handle.received, at.slot_rows),
                  .weights = words_at<float>(handle.received, at.weights),
                  .host_counts = from.host_counts.empty() ? nullptr : from.host_counts.data(),
                  .ticket = from.ticket},
                 "outputs");
  });
}

void moeferry_dispatched_free(moeferry_dispatched* dispatched) { delete dispatched; }

moeferry_status moeferry_combine(moeferry_exchange* exchange, const moeferry_combine_args* args,
                                 uint64_t* ticket, moeferry_error** error) {
  return guarded(error, [&] {
    check_or_reject(unwrap(exchange), [&] { read_struct(args, "args"); });
    const Ticket made = unwrap(exchange).combine(args_from_c(*args));
    if (ticket != nullptr) *ticket = made;
  });
}

moeferry_status moeferry_combine_buffer(moeferry_exchange* exchange, const moeferry_dispatched* dispatched,
                                        int32_t dtype, int64_t hidden, void* stream, moeferry_matrix* buffer,
                                        moeferry_error** error) {
  return guarded(error, [&] {
    moeferry_matrix& result = required(buffer, "buffer");
    const Matrix& x = required(dispatched, "dispatched").dispatched.x;
    result = to_c(unwrap(exchange).combine_buffer(x, static_cast<DType>(dtype), hidden, stream));
  });
}

moeferry_status moeferry_finish(moeferry_exchange* exchange, uint64_t ticket, void* stream,
                                moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).finish(ticket, stream); });
}

moeferry_status moeferry_barrier(moeferry_exchange* exchange, void* stream, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).barrier(stream); });
}

moeferry_status moeferry_reject(moeferry_exchange* exchange, void* stream, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).reject(stream); });
}

moeferry_status moeferry_check(moeferry_exchange* exchange, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).check(); });
}

moeferry_status moeferry_read_stats(moeferry_exchange* exchange, moeferry_stats* stats,
                                    moeferry_error** error) {
  return guarded(error, [&] {
    checked_size(stats, "stats");
    const Stats read = unwrap(exchange).stats();
    stats->calls = read.calls;
    copy_padded(read.tokens_per_expert, stats->tokens_per_expert, stats->experts, "stats->tokens_per_expert");
    copy_padded(read.wait_seconds, stats->wait_seconds, stats->ranks, "stats->wait_seconds");
  });
}

moeferry_status moeferry_set_masked(moeferry_exchange* exchange, int32_t rank, int32_t masked, void* stream,
                                    moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).set_masked(rank, masked != 0, stream); });
}

moeferry_status moeferry_copy_mask(moeferry_exchange* exchange, int32_t* mask, void* stream,
                                   moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).copy_mask(mask, stream); });
}
