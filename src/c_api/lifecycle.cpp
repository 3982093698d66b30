// Making and ending groups and exchanges.

#include <memory>
#include <vector>

#include "c_api/boundary.hpp"
#include "exchange/construct.hpp"
#include "group/system.hpp"
#include "moeferry/nccl.hpp"

using namespace moeferry;
using namespace moeferry::c_api;

namespace {

void check_callback(int result, const char* name) {
  if (result != 0) throw SystemError(text("the ", name, " callback returned ", result));
}

Options options_from_c(const moeferry_options* pointer) {
  const moeferry_options& given = read_struct(pointer, "options");
  Options options{.device = from_c(given.device),
                  .num_experts = given.num_experts,
                  .hidden = given.hidden,
                  .top_k = given.top_k,
                  .max_tokens = given.max_tokens,
                  .dtype = static_cast<DType>(given.dtype),
                  .arena_bytes = given.arena_bytes,
                  .split_tokens = given.split_tokens,
                  .zero_copy_slots = given.zero_copy_slots,
                  .zero_copy_rows = given.zero_copy_rows,
                  .maskable = given.maskable != 0,
                  .timeout = Seconds{given.timeout_seconds},
                  .num_sms = given.num_sms};
  if (given.placement != nullptr) {
    if (given.num_experts < 1 || given.num_experts > kMaxExperts) {
      throw InvalidArgument(
          text("num_experts is ", given.num_experts, ", but a placement needs from 1 to ", kMaxExperts));
    }
    options.placement.assign(given.placement, given.placement + given.num_experts);
  }
  if (given.interrupted != nullptr) {
    options.interrupted = [poll = given.interrupted, context = given.interrupted_context] {
      return poll(context) != 0;
    };
  }
  return options;
}

}  // namespace

const char* moeferry_version(void) { return version(); }

int32_t moeferry_cuda_device_count(void) { return cuda_device_count(); }

moeferry_status moeferry_group_create(int32_t rank, int32_t ranks, moeferry_all_gather all_gather,
                                      void* context, moeferry_group** group, moeferry_error** error) {
  return guarded(error, [&] {
    moeferry_group*& result = result_slot(group, "group");
    if (all_gather == nullptr) throw InvalidArgument("all_gather is null");
    result =
        new moeferry_group{Group(rank, ranks, [=](std::span<const std::byte> mine, std::span<std::byte> all) {
          check_callback(all_gather(context, mine.data(), all.data(), mine.size()), "all_gather");
        })};
  });
}

moeferry_status moeferry_group_create_threads(int32_t ranks, moeferry_group** groups,
                                              moeferry_error** error) {
  return guarded(error, [&] {
    required(groups, "groups");
    std::vector<std::unique_ptr<moeferry_group>> made;
    for (const Group& group : Group::threads(ranks)) made.push_back(std::make_unique<moeferry_group>(group));
    for (int rank = 0; rank < ranks; ++rank) groups[rank] = made[rank].release();
  });
}

void moeferry_group_abort(const moeferry_group* group) {
  if (group != nullptr) group->group.abort();
}

void moeferry_group_free(moeferry_group* group) { delete group; }

moeferry_status moeferry_arena_bytes_for(const moeferry_options* options, int32_t ranks, int64_t* bytes,
                                         moeferry_error** error) {
  return guarded(error, [&] { required(bytes, "bytes") = arena_bytes_for(options_from_c(options), ranks); });
}

moeferry_status moeferry_exchange_create(const moeferry_group* group, const moeferry_options* options,
                                         moeferry_exchange** exchange, moeferry_error** error) {
  return guarded(error, [&] {
    Options converted;
    const std::optional<Error> refusal = error_of([&] {
      result_slot(exchange, "exchange");
      converted = options_from_c(options);
    });
    const Group& ranks = required(group, "group").group;
    if (refusal) refuse_construction(ranks, *refusal);
    *exchange = new moeferry_exchange{Exchange(ranks, converted)};
  });
}

moeferry_status moeferry_attach(moeferry_exchange* exchange, void* resource, int (*finalize)(void* resource),
                                moeferry_error** error) {
  return guarded(error, [&] {
    if (finalize == nullptr) throw InvalidArgument("finalize is null");
    unwrap(exchange).attach(resource, [=] { check_callback(finalize(resource), "finalize"); });
  });
}

moeferry_status moeferry_shrink(moeferry_exchange* exchange, moeferry_place place, void* context,
                                moeferry_exchange** smaller, moeferry_error** error) {
  return guarded(error, [&] {
    moeferry_exchange*& result = result_slot(smaller, "smaller");
    const int experts = unwrap(exchange).options().num_experts;
    result = new moeferry_exchange{unwrap(exchange).shrink([&](const std::vector<int>& survivors) {
      if (place == nullptr) return std::vector<int>();
      std::vector<int> placement(experts, -1);
      const auto ranks = static_cast<int32_t>(survivors.size());
      check_callback(place(context, survivors.data(), ranks, placement.data(), experts), "place");
      return placement;
    })};
  });
}

void moeferry_abort(moeferry_exchange* exchange) {
  if (exchange != nullptr) exchange->exchange.abort();
}

void moeferry_abort_all(moeferry_exchange* const* exchanges, size_t count) {
  std::vector<Exchange*> all;
  for (size_t i = 0; exchanges != nullptr && i < count; ++i) {
    if (exchanges[i] != nullptr) all.push_back(&exchanges[i]->exchange);
  }
  abort_all(all);
}

moeferry_status moeferry_close(moeferry_exchange* exchange, moeferry_error** error) {
  return guarded(error, [&] { unwrap(exchange).close(); });
}

void moeferry_exchange_free(moeferry_exchange* exchange) { delete exchange; }

moeferry_status moeferry_finalize_communicators(void* const* communicators, size_t count,
                                                double timeout_seconds, const char* library,
                                                moeferry_error** error) {
  return guarded(error, [&] {
    if (count != 0) required(communicators, "communicators");
    FinalizeOptions options;
    if (timeout_seconds != 0) options.timeout = Seconds{timeout_seconds};
    if (library != nullptr) options.library = library;
    finalize_communicators({communicators, count}, options);
  });
}
