#include "exchange/sizing.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <numeric>

#include "core/fp8.hpp"
#include "core/routing.hpp"
#include "exchange/checks.hpp"
#include "protocol/internode/step.hpp"
#include "protocol/intranode/paths.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

constexpr std::int64_t kMiB = 1 << 20;
/// Rounds of this size already hide their two barriers.
constexpr std::int64_t kLargestStage = 256 * kMiB;
/// Combines of up to this many tokens push at once, without waiting for their peers to enter the call.
constexpr std::int64_t kMailedTokens = 128;
constexpr int kUsualTopK = 8;
/// Across nodes, a limit of up to this many tokens is taken for that of a decode step.
constexpr std::int64_t kMostDecodeTokens = 512;
/// The most that an arena spends on making that step one round.
constexpr std::int64_t kLargestDecodeRoom = 2048 * kMiB;
/// The boxes of trips may take this much even if that step needs less.
constexpr std::int64_t kSpareTripRoom = 288 * kMiB;
/// A year. Longer ones would overflow a count of nanoseconds, and are no different in practice.
constexpr double kLongestTimeout = 365.0 * 24 * 3600;

/// Saturates just past the limit of an arena, so that absurd sizes are refused and do not wrap.
std::int64_t product(std::initializer_list<std::int64_t> factors) {
  std::int64_t result = 1;
  for (const std::int64_t factor : factors) {
    if (__builtin_mul_overflow(result, factor, &result) || result > kMaxArenaBytes) return kMaxArenaBytes + 1;
  }
  return result;
}

/// The longest form that a row of the sizing shape takes. Rows that go out quantised come back in 16 bits.
std::int64_t sizing_row_bytes(const Options& options) {
  const std::int64_t plain = options.hidden * std::max(2, size_of(options.dtype));
  const std::int64_t scaled = round_up(options.hidden, 16) + round_up(ceil_div(options.hidden, 16), 4);
  const std::int64_t wire = ceil_div(options.hidden, kWireBlock) * kWireBlockBytes;
  return staged_stride(std::max({plain, scaled, wire}), 0);
}

template <class Integer>
void default_from_environment(std::optional<Integer>& option, const char* variable, const char* unit) {
  const std::string setting = environment(variable);
  if (option || setting.empty()) return;
  const char* end = setting.data() + setting.size();
  const auto [rest, error] = std::from_chars(setting.data(), end, option.emplace());
  require(rest == end && error == std::errc{} && option >= 0, variable, " is \"", setting,
          "\"; it must be a whole number of ", unit, ", or 0");
}

void check_placement(const Options& options, int ranks) {
  const auto experts = static_cast<std::int64_t>(options.placement.size());
  require(experts == options.num_experts, "placement has ", experts, " entries, but num_experts is ",
          options.num_experts);
  for (int expert = 0; expert < experts; ++expert) {
    require_within(text("placement[", expert, "]"), options.placement[expert], 0, ranks - 1);
  }
}

ArenaSizes sizes_on_one_node(const Options& options, int ranks) {
  const std::int64_t row = sizing_row_bytes(options);
  const std::int64_t fan_out = std::min(options.top_k, ranks);
  const auto record = static_cast<std::int64_t>(sizeof(Slot)) * options.top_k;

  ArenaSizes sizes;
  if (options.arena_bytes > 0) {
    sizes.stage = options.arena_bytes;
    sizes.mailbox = std::min(options.arena_bytes / 16, 16 * kMiB);
    sizes.record_share = std::min(options.arena_bytes / 32, 8 * kMiB) / ranks;
  } else {
    sizes.stage = std::clamp(product({options.max_tokens, fan_out, row}), kMiB, kLargestStage);
    sizes.stage = std::max(sizes.stage, product({options.top_k, row}));
    sizes.mailbox = std::min(product({std::min(options.max_tokens, kMailedTokens), fan_out, row}), 32 * kMiB);
    // Even routing gives each rank top_k / ranks of the tokens. A busier pair takes another round.
    const std::int64_t pair_tokens = std::min(options.max_tokens, 2 * options.max_tokens * fan_out / ranks);
    sizes.record_share = std::min(product({pair_tokens, record}), 32 * kMiB / ranks);
  }
  // Only among a few ranks does a token have several rows on each.
  const int top_k = options.arena_bytes > 0 ? std::max(options.top_k, kUsualTopK) : options.top_k;
  if (has_many_rows_on_a_rank(top_k, ranks)) sizes.sums = sizes.mailbox;
  // Any top-k fits, if only one token at a time.
  sizes.record_share = std::max<std::int64_t>(sizes.record_share, sizeof(Slot) * kMaxTopK);

  sizes.mailbox =
      std::max(sizes.mailbox, product({options.split_tokens, std::max(options.top_k, ranks), row}));
  sizes.record_share =
      std::max(sizes.record_share,
               product({options.split_tokens, 2 * std::max<std::int64_t>(record, 16 * sizeof(Slot))}));
  // A rank that froze while it was sending, and was masked, may wake during any later call and go on writing.
  // So where ranks can be masked, each has a whole part of every mailbox to itself.
  if (options.maskable) sizes.mailbox = product({ranks, round_up(sizes.mailbox, 1024)});
  sizes.kept = product({options.split_tokens, 2 * row + record});
  return sizes;
}

/// The tokens of the decode step that the options announce.
std::int64_t decode_tokens(const Options& options) {
  if (options.arena_bytes > 0) return options.split_tokens;
  const auto step_of = [](std::int64_t limit) { return limit <= kMostDecodeTokens ? limit : kMailedTokens; };
  return std::max(step_of(options.max_tokens), step_of(options.split_tokens));
}

/// Chunks lie in the mailboxes, and combine's terms wait for their carrier in the stage.
ArenaSizes sizes_across_nodes(const Options& options, const Topology& topology) {
  const std::int64_t row = sizing_row_bytes(options);
  const std::int64_t labelled_row = row + label_bytes(options.top_k);
  const std::int64_t token_at_home = product({options.top_k, row});
  const int boxes = most_carried(topology);

  // Of one box.
  std::int64_t chunk = 0;
  std::int64_t landing = 0;
  if (options.arena_bytes > 0) {
    // A token that would fit on one node fits here too, up to the usual least size.
    const std::int64_t least = std::min(options.arena_bytes, kMiB);
    chunk = std::max(options.arena_bytes / (8 * boxes), least + label_bytes(std::max(options.top_k, 64)));
    landing = std::max(options.arena_bytes / (2 * boxes), least);
  } else {
    const std::int64_t tokens = std::max(options.max_tokens, options.split_tokens);
    const std::int64_t round = std::min(tokens, round_bytes(options.device.kind) / row);
    // Among a few nodes, a decode step then takes one round even with the reduction at home.
    const std::int64_t at_home = product({std::min(tokens, kMailedTokens), token_at_home});
    const std::int64_t terms = round * std::min(options.top_k, largest_node(topology)) * row;
    chunk = std::min(std::max({round * labelled_row, at_home, kMiB}), kLargestStage / (4 * boxes));
    chunk = std::max({chunk, labelled_row, token_at_home});
    landing = std::max(std::min(std::max({terms, at_home, kMiB}), kLargestStage / boxes), token_at_home);
  }

  // A decode step that sums on each node is one round among any number of nodes. The stage also keeps the two
  // biases of a split combine, so a landing has at least two rows for a token.
  const std::int64_t token_terms = std::max(std::min(options.top_k, largest_node(topology)), 2) * row;
  // Where ranks can be masked, a split call that does not fit is refused, so there the room has no bound.
  const std::int64_t room = options.maskable ? kMaxArenaBytes : kLargestDecodeRoom;
  const std::int64_t step = std::min({decode_tokens(options), kSplitRoundBytes / labelled_row,
                                      room / (boxes * (4 * labelled_row + token_terms))});
  const bool has_trips = topology.network() == Transport::kGin;
  // With the reduction at home, a token has a row for each slot in its landing, and in every box.
  const std::int64_t home_rows = product({options.at_home_top_k, row});
  const int copies = 5 + (has_trips ? 2 * TripLayout::kSets : 0);
  const std::int64_t home_step = std::min(product({step, home_rows}), room / (boxes * copies));
  const std::int64_t decode = std::max(step * labelled_row, home_step);
  chunk = std::max(chunk, decode);
  landing = std::max({landing, step * token_terms, home_step});
  constexpr auto kHead = static_cast<std::int64_t>(sizeof(ChunkHead));
  const int notify = notify_bytes(topology.ranks(), options.num_experts);
  ArenaSizes sizes{.mailbox = ChunkLayout::mailbox_for(boxes, notify, kHead + chunk),
                   .stage = boxes * landing};
  if (!has_trips) return sizes;

  // A trip holds that step, and among a few nodes as much as a round.
  const std::int64_t trip =
      std::max(decode, std::min(chunk, kSpareTripRoom / (2 * TripLayout::kSets * boxes)));
  sizes.trips = TripLayout::bytes_for(boxes, notify, kHead + trip);
  sizes.kept = std::max(2 * step * labelled_row, kMiB);
  return sizes;
}

}  // namespace

std::chrono::duration<double> resolve_timeout(const Options& options) {
  double seconds = options.timeout.count();
  require(seconds >= 0, "timeout is ", seconds, " s; it must be positive");
  if (seconds == 0) {
    seconds = 30 * 60;
    if (const std::string setting = environment("MOEFERRY_TIMEOUT"); !setting.empty()) {
      char* end = nullptr;
      seconds = std::strtod(setting.c_str(), &end);
      require(*end == '\0' && seconds > 0, "MOEFERRY_TIMEOUT is \"", setting,
              "\"; it must be a positive number of seconds");
    }
  }
  return std::chrono::duration<double>(std::min(seconds, kLongestTimeout));
}

Options resolve(const Options& given, int ranks) {
  Options options = given;
  require_within("the number of ranks", ranks, 1, kMaxRanks);
  require_enum("the kind of device", options.device.kind, DeviceKind::kCuda);
  if (options.device.kind == DeviceKind::kCpu) options.device.index = 0;
  if (options.num_experts == 0) {
    options.num_experts = static_cast<int>(std::min<std::size_t>(options.placement.size(), INT32_MAX));
  }
  require_within("num_experts", options.num_experts, 0, kMaxExperts);
  if (!options.placement.empty()) check_placement(options, ranks);
  require_enum("dtype", options.dtype, DType::kInt64);
  require_within("arena_bytes", options.arena_bytes, 0, kMaxArenaBytes);
  require_within("hidden", options.hidden, 0, kMaxRowBytes / size_of(options.dtype));
  require_within("top_k", options.top_k, 0, kMaxTopK);
  require_within("max_tokens", options.max_tokens, 0, kMaxTokens);
  require_within("split_tokens", options.split_tokens, 0, kMaxTokens);
  require_within("at_home_top_k", options.at_home_top_k, 0, kMaxTopK);
  require_within("zero_copy_slots", options.zero_copy_slots, 0, kMaxZeroCopySlots);
  require_within("zero_copy_rows", options.zero_copy_rows, 0, kMaxRows);
  require_within("num_sms", options.num_sms, 0, INT32_MAX);

  default_from_environment(options.local_sms, "MOEFERRY_LOCAL_SMS", "SMs");
  default_from_environment(options.pool_bytes, "MOEFERRY_POOL_BYTES", "bytes");
  if (options.pool_bytes) require_within("pool_bytes", *options.pool_bytes, 0, kMaxPoolBytes);
  if (options.local_sms) require_within("local_sms", *options.local_sms, 0, INT32_MAX);

  const bool has_shape = options.hidden > 0 && options.top_k > 0;
  require(options.arena_bytes > 0 || (has_shape && options.max_tokens > 0), "hidden is ", options.hidden,
          ", top_k ", options.top_k, " and max_tokens ", options.max_tokens,
          "; all three must be positive unless arena_bytes is given");
  require(options.split_tokens == 0 || has_shape, "split_tokens needs hidden and top_k, which are ",
          options.hidden, " and ", options.top_k);
  if (options.zero_copy_slots > 0) {
    if (options.zero_copy_rows == 0) options.zero_copy_rows = std::min(ranks * options.max_tokens, kMaxRows);
    require(options.hidden > 0 && options.zero_copy_rows > 0,
            "zero_copy_slots needs hidden, and max_tokens or zero_copy_rows");
  }
  options.timeout = resolve_timeout(options);
  const double replay_seconds = options.replay_timeout.count();
  require(replay_seconds >= 0, "replay_timeout is ", replay_seconds, " s; it must be positive");
  options.replay_timeout = replay_seconds == 0
                               ? options.timeout
                               : std::chrono::duration<double>(std::min(replay_seconds, kLongestTimeout));
  return options;
}

Topology topology_for(const Options& options, const Topology& found) {
  if (!options.maskable || found.nodes() == 1) return found;
  // No rank may carry another's rows; see protocol/internode/trip_masks.hpp.
  std::vector<int> each_alone(found.ranks());
  std::iota(each_alone.begin(), each_alone.end(), 0);
  return Topology(each_alone, Transport::kGin);
}

ArenaLayout layout_for(const Options& options, const Topology& topology) {
  const int ranks = topology.ranks();
  ArenaSizes sizes =
      topology.nodes() == 1 ? sizes_on_one_node(options, ranks) : sizes_across_nodes(options, topology);
  if (options.zero_copy_slots > 0) {
    sizes.zero_copy_buffers = 2 * options.zero_copy_slots;
    sizes.zero_copy_buffer = product({round_up(options.zero_copy_rows, 4), sizing_row_bytes(options)}) + 256;
  }
  const ArenaLayout layout(ranks, sizes);
  require(layout.bytes <= kMaxArenaBytes, "these options need an arena of at least ", layout.bytes,
          " bytes; the limit is ", kMaxArenaBytes);
  return layout;
}

std::int64_t pool_bytes_for(const Options& options, const Topology& topology) {
  // A masked rank that wakes would write into blocks that have long had other owners.
  if (topology.nodes() > 1 || options.maskable) return 0;
  if (options.pool_bytes) return round_up(*options.pool_bytes, 2 * kMiB);
  // On the CPU a forked child could not read the outputs, since it must not keep its parent's memory mapped.
  if (options.device.kind == DeviceKind::kCpu || topology.ranks() == 1) return 0;
  // The experts' input and output under even routing, with a quarter to spare. The stage holds about one.
  const std::int64_t rows = options.arena_bytes > 0
                                ? options.arena_bytes
                                : product({options.max_tokens, options.top_k, sizing_row_bytes(options)});
  constexpr std::int64_t kLargestDefault = 1024 * kMiB;
  return std::min(round_up(rows * 5 / 2, 2 * kMiB), kLargestDefault);
}

ChunkLayout chunks_for(const Options& options, const Topology& topology, const ArenaLayout& layout) {
  if (topology.nodes() == 1) return {};
  return {layout, most_carried(topology), notify_bytes(topology.ranks(), options.num_experts)};
}

std::int64_t arena_bytes_for(const Options& options, int ranks) {
  require_within("the number of ranks", ranks, 1, kMaxRanks);
  return arena_bytes_for(options, Topology(std::vector<int>(ranks)));
}

std::int64_t arena_bytes_for(const Options& options, const Topology& topology) {
  const Options resolved = resolve(options, topology.ranks());
  const Topology nodes = topology_for(resolved, topology);
  return layout_for(resolved, nodes).bytes + pool_bytes_for(resolved, nodes);
}

}  // namespace moeferry
