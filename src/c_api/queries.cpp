// What a caller can ask without involving other ranks.

#include <algorithm>
#include <vector>

#include "c_api/boundary.hpp"
#include "c_api/convert.hpp"
#include "exchange/checks.hpp"

using namespace moeferry;
using namespace moeferry::c_api;

namespace {

template <class T>
void copy_padded(const std::vector<T>& from, T* to, std::size_t length, const char* name) {
  if (length == 0) return;
  std::fill_n(&required(to, name), length, T{});
  std::copy_n(from.begin(), std::min(from.size(), length), to);
}

}  // namespace

const char* moeferry_version(void) { return version(); }

int32_t moeferry_built_with_cuda(void) { return built_with_cuda() ? 1 : 0; }

int32_t moeferry_cuda_device_count(void) { return cuda_device_count(); }

const char* moeferry_transport_name(int32_t transport) { return name_of(static_cast<Transport>(transport)); }

moeferry_status moeferry_arena_bytes_for(const moeferry_options* options, int32_t ranks, const int32_t* nodes,
                                         int64_t* bytes, moeferry_error** error) {
  return guarded(error, [&] {
    require_within("the number of ranks", ranks, 1, kMaxRanks);
    const Options converted = from_c(options);
    const std::vector<int> labels =
        nodes != nullptr ? std::vector<int>(nodes, nodes + ranks) : std::vector<int>(ranks);
    required(bytes, "bytes") = arena_bytes_for(converted, Topology(labels, converted.transport));
  });
}

moeferry_status moeferry_exchange_info(const moeferry_exchange* exchange, moeferry_info* info,
                                       moeferry_error** error) {
  return guarded(error, [&] {
    const Exchange& from = unwrap(exchange);
    write_struct(info,
                 {.rank = from.rank(),
                  .ranks = from.size(),
                  .original_ranks = from.original_ranks().data(),
                  .num_experts = from.options().num_experts,
                  .arena_bytes = from.arena_bytes(),
                  .id = from.id(),
                  .timeout_seconds = from.options().timeout.count(),
                  .nodes = from.topology().nodes(),
                  .network = static_cast<int32_t>(from.topology().network()),
                  .why_not_gin = from.topology().why_not_gin().c_str(),
                  .host_wait_network = static_cast<int32_t>(from.topology().host_wait_network())},
                 "info");
  });
}

moeferry_status moeferry_experts_of(const moeferry_exchange* exchange, int32_t rank, int32_t num_experts,
                                    int32_t* experts, int32_t capacity, int32_t* count,
                                    moeferry_error** error) {
  return guarded(error, [&] {
    if (capacity < 0) throw InvalidArgument(text("capacity is ", capacity, ", but must not be negative"));
    const std::vector<int> ids = unwrap(exchange).experts_of(rank, num_experts);
    required(count, "count") = static_cast<int32_t>(ids.size());
    copy_padded(ids, experts, std::min(capacity, *count), "experts");
  });
}

moeferry_status moeferry_path_between(const moeferry_exchange* exchange, int32_t from, int32_t to,
                                      moeferry_path* path, moeferry_error** error) {
  return guarded(error, [&] {
    const Topology& topology = unwrap(exchange).topology();
    require_within("from", from, 0, topology.ranks() - 1);
    require_within("to", to, 0, topology.ranks() - 1);
    write_struct(path,
                 {.from_node = topology.node_of(from),
                  .from_rail = topology.rail_of(from),
                  .to_node = topology.node_of(to),
                  .to_rail = topology.rail_of(to),
                  .transport = static_cast<int32_t>(topology.path(from, to)),
                  .carrier = topology.carrier(from, topology.node_of(to))},
                 "path");
  });
}

moeferry_status moeferry_plan_shape(const moeferry_exchange* exchange, const moeferry_dispatch_args* args,
                                    moeferry_shape* shape, moeferry_error** error) {
  return guarded(error,
                 [&] { write_struct(shape, to_c(unwrap(exchange).plan_shape(from_c(args))), "shape"); });
}

moeferry_status moeferry_dispatched_outputs(const moeferry_dispatched* dispatched, moeferry_outputs* outputs,
                                            moeferry_error** error) {
  return guarded(
      error, [&] { write_struct(outputs, to_c(required(dispatched, "dispatched").dispatched), "outputs"); });
}

moeferry_status moeferry_dispatched_shape(const moeferry_dispatched* dispatched, moeferry_shape* shape,
                                          moeferry_error** error) {
  return guarded(error, [&] {
    write_struct(shape, to_c(required(dispatched, "dispatched").dispatched.handle.shape), "shape");
  });
}

moeferry_status moeferry_read_stats(moeferry_exchange* exchange, moeferry_stats* stats,
                                    moeferry_error** error) {
  return guarded(error, [&] {
    moeferry_stats filled = sized(stats, "stats");
    const Stats read = unwrap(exchange).stats();
    filled.calls = read.calls;
    filled.network_bytes = read.network_bytes;
    filled.pooled_calls = read.pooled_calls;
    filled.pool_misses = read.pool_misses;
    copy_padded(read.tokens_per_expert, filled.tokens_per_expert, filled.experts, "stats->tokens_per_expert");
    copy_padded(read.wait_seconds, filled.wait_seconds, filled.ranks, "stats->wait_seconds");
    write_struct(stats, filled, "stats");
  });
}
