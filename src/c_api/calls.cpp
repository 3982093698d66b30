// The C functions for dispatch, combine and the other calls of an open exchange.

#include <optional>

#include "c_api/boundary.hpp"
#include "c_api/convert.hpp"
#include "system/os.hpp"

using namespace moeferry;
using namespace moeferry::c_api;

namespace {

/// Runs `check`. If it throws, this rejects the collective call, since the peers would otherwise wait for it.
template <class Args>
void check_or_reject(Exchange& exchange, const Args* args, const std::function<void()>& check) {
  const std::optional<Error> refusal = error_of(check);
  if (!refusal) return;
  // A struct of another size may have its stream elsewhere.
  exchange.reject(args != nullptr && args->size == sizeof(Args) ? args->stream : nullptr);
  throw InvalidArgument(refusal->what(), {exchange.rank()});
}

}  // namespace

moeferry_status moeferry_dispatch(moeferry_exchange* exchange, const moeferry_dispatch_args* args,
                                  moeferry_dispatched** dispatched, moeferry_error** error) {
  return guarded(error, [&] {
    DispatchArgs converted;
    check_or_reject(unwrap(exchange), args, [&] {
      result_slot(dispatched, "dispatched");
      converted = from_c(args);
    });
    *dispatched = new moeferry_dispatched{unwrap(exchange).dispatch(converted)};
  });
}

void moeferry_dispatched_free(moeferry_dispatched* dispatched) { delete dispatched; }

moeferry_status moeferry_combine(moeferry_exchange* exchange, const moeferry_combine_args* args,
                                 uint64_t* ticket, moeferry_error** error) {
  return guarded(error, [&] {
    CombineArgs converted;
    check_or_reject(unwrap(exchange), args, [&] { converted = from_c(args); });
    const Ticket made = unwrap(exchange).combine(converted);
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

moeferry_status moeferry_allocate(moeferry_exchange* exchange, int64_t bytes, void* stream, void** data,
                                  moeferry_memory** memory, moeferry_error** error) {
  return guarded(error, [&] {
    void*& address = required(data, "data");
    result_slot(memory, "memory");
    *memory = new moeferry_memory{unwrap(exchange).allocate(bytes, stream)};
    address = (*memory)->memory.get();
  });
}

void moeferry_memory_free(moeferry_memory* memory) { delete memory; }

moeferry_status moeferry_release_pool(moeferry_exchange* exchange, void* stream, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).release_pool(stream); });
}

moeferry_status moeferry_sleep(moeferry_exchange* exchange, void* stream, int64_t* freed_bytes,
                               moeferry_error** error) {
  return guarded(error, [&] {
    const std::int64_t freed = unwrap(exchange).sleep(stream);
    if (freed_bytes != nullptr) *freed_bytes = freed;
  });
}

moeferry_status moeferry_wake(moeferry_exchange* exchange, void* stream, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).wake(stream); });
}

int32_t moeferry_is_asleep(const moeferry_exchange* exchange) {
  return exchange != nullptr && exchange->exchange.is_asleep() ? 1 : 0;
}

moeferry_status moeferry_reject(moeferry_exchange* exchange, void* stream, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).reject(stream); });
}

moeferry_status moeferry_check(moeferry_exchange* exchange, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).check(); });
}

moeferry_status moeferry_set_masked(moeferry_exchange* exchange, int32_t rank, int32_t masked, void* stream,
                                    moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).set_masked(rank, masked != 0, stream); });
}

moeferry_status moeferry_copy_mask(moeferry_exchange* exchange, int32_t* mask, void* stream,
                                   moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).copy_mask(mask, stream); });
}
