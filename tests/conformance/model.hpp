#pragma once

// The formulas of "Memory and traffic" in docs/nodes.md. They use none of the library's code but Topology.

#include <algorithm>
#include <cstdint>
#include <limits>

#include "moeferry/exchange.hpp"

namespace moeferry::verify::model {

inline constexpr std::int64_t kMiB = 1 << 20;
inline constexpr std::int64_t kChunkHead = 32;
inline constexpr std::int64_t kSplitRound = 24 * kMiB;

// The rounds of a call whose chunks hold only the rows that are due. Later ones have room for every token.
inline constexpr std::int64_t kExactIfBlind = 0;
inline constexpr std::int64_t kExactIfHostWaits = 256;
inline constexpr std::int64_t kExactOverGin = std::numeric_limits<std::int64_t>::max();

constexpr std::int64_t up(std::int64_t value, std::int64_t step) { return (value + step - 1) / step * step; }
constexpr std::int64_t label(int top_k) { return 16 * (top_k + std::int64_t{1}); }
constexpr std::int64_t fp8_wire_row(std::int64_t hidden) { return up(hidden, 256) / 256 * 272; }
constexpr std::int64_t arena_row(std::int64_t bytes) { return up(bytes, bytes >= 1024 ? 128 : 16); }

/// What a call moves for one token on one link.
struct Load {
  std::int64_t row;          ///< With its scales, label and padding.
  int most_rows = 1;         ///< More with the reduction at home.
  std::int64_t landing = 0;  ///< Bytes that a carrier gathers from its node.
  bool split = false;
  std::int64_t kept = 0;  ///< The most bytes of biases and weights.
};

class Model {
 public:
  Model(Options options, Topology topology) : options_(std::move(options)), topology_(std::move(topology)) {
    std::int64_t smallest = topology_.ranks();
    for (int node = 0; node < topology_.nodes(); ++node) {
      smallest = std::min(smallest, size_of_node(node));
      largest_node_ = std::max(largest_node_, size_of_node(node));
    }
    for (int node = 0; node < topology_.nodes(); ++node)
      boxes_ += up(size_of_node(node), smallest) / smallest;
    options_.arena_bytes > 0 ? divide_arena_bytes() : size_for_shape();
    make_room_for_decode();
  }

  std::int64_t notify_bytes() const {
    return up(4 * (std::int64_t{296} + topology_.ranks() + std::max(1024, options_.num_experts)), 16);
  }

  /// Over GIN and with no host wait. Only a dispatch has `counts`, and `tokens` are the sender's.
  static std::int64_t short_notify_bytes(std::int64_t counts, std::int64_t tokens) {
    return 160 + up(counts * (tokens < 256 ? 1 : tokens < 65536 ? 2 : 4), 16);
  }

  /// Whether a call with no host wait and that limit on tokens is one trip.
  bool is_one_trip(const Load& load, std::int64_t tokens) const {
    return rounds(load, tokens) == 1 && tokens * load.most_rows * load.row <= trip_ &&
           (!load.split || tokens * load.kept <= kept_);
  }

  /// Of one rank, without zero-copy slots.
  std::int64_t memory() const {
    const std::int64_t ranks = topology_.ranks();
    const std::int64_t control = ranks * (133'680 + 16 * ranks);
    const std::int64_t trips = trip_ == 0 ? 0 : 10 * boxes_ * (notify_bytes() + trip_) + 2 * kept_;
    return up(control + boxes_ * (2 * notify_bytes() + 4 * chunk_ + landing_) + trips, 2 * kMiB);
  }

  static Load repeat(std::int64_t row, std::int64_t scales) { return {up(row, 16) + up(scales, 16)}; }
  static Load dispatch(std::int64_t row, std::int64_t scales, int top_k) {
    return {repeat(row, scales).row + label(top_k)};
  }
  /// `wire` is `row` unless it goes as FP8. With `by_slot`, ranks do not add up their own rows. `by_rank`
  /// says that the dispatch had a row for each token and rank.
  Load combine(std::int64_t row, std::int64_t wire, int top_k, bool at_home = false, bool by_slot = false,
               bool by_rank = false) const {
    const int holders = std::min(top_k, static_cast<int>(largest_node_));
    return {.row = up(wire, 16),
            .most_rows = !at_home  ? 1
                         : by_rank ? holders
                                   : top_k,
            .landing = arena_row(row) * (by_slot ? top_k : holders),
            .kept = 2 * up(row, 16) + 4 * top_k};
  }

  std::int64_t round_tokens(const Load& load) const {
    const std::int64_t round = load.split ? kSplitRound : round_bytes();
    const std::int64_t fit =
        std::min(std::max<std::int64_t>(round / load.row, 1), chunk_ / (load.row * load.most_rows));
    return load.landing == 0 ? fit : std::min(fit, landing_ / load.landing);
  }
  /// `tokens` are those of the rank that has the most.
  std::int64_t rounds(const Load& load, std::int64_t tokens) const {
    return up(std::max<std::int64_t>(tokens, 1), round_tokens(load)) / round_tokens(load);
  }
  /// All chunks of one link in one call.
  template <typename Rows>
  Rows chunks(const Load& load, std::int64_t tokens, Rows rows) const {
    return kChunkHead * rounds(load, tokens) + rows * load.row;
  }

  /// The chance that a token with `top_k` distinct, uniformly drawn experts has one on a given node of equal
  /// ones.
  double chance_of_node() const {
    const int elsewhere = options_.num_experts - options_.num_experts / topology_.nodes();
    double none = 1;
    for (int slot = 0; slot < options_.top_k; ++slot)
      none *= static_cast<double>(elsewhere - slot) / (options_.num_experts - slot);
    return 1 - none;
  }

 private:
  std::int64_t size_of_node(int node) const { return std::ssize(topology_.ranks_of(node)); }
  std::int64_t round_bytes() const { return options_.device.kind == DeviceKind::kCuda ? 8 * kMiB : 2 * kMiB; }

  void divide_arena_bytes() {
    const std::int64_t least = std::min(options_.arena_bytes, kMiB);
    chunk_ = std::max(options_.arena_bytes / (8 * boxes_), least + label(std::max(options_.top_k, 64)));
    landing_ = std::max(options_.arena_bytes / (2 * boxes_), least);
  }

  // For rows of at least 256 channels, whose longest form is the plain one.
  std::int64_t sizing_row() const {
    return arena_row(options_.hidden * std::max(2, size_of(options_.dtype)));
  }

  void size_for_shape() {
    const std::int64_t top_k = options_.top_k;
    const std::int64_t row = sizing_row();
    const std::int64_t tokens = std::max(options_.max_tokens, options_.split_tokens);
    const std::int64_t round = std::min(tokens, round_bytes() / row);
    const std::int64_t decode = std::max(std::min<std::int64_t>(tokens, 128) * top_k * row, kMiB);
    const auto within = [&](std::int64_t wanted, std::int64_t most) {
      return std::max({std::min(std::max(wanted, decode), most), top_k * row, row + label(options_.top_k)});
    };
    chunk_ = within(round * (row + label(options_.top_k)), 64 * kMiB / boxes_);
    landing_ = within(round * std::min(top_k, largest_node_) * row, 256 * kMiB / boxes_);
  }

  void make_room_for_decode() {
    std::int64_t tokens = options_.split_tokens;
    if (options_.arena_bytes == 0)
      tokens = std::max(tokens > 512 ? 128 : tokens, options_.max_tokens > 512 ? 128 : options_.max_tokens);
    const std::int64_t row = sizing_row() + label(options_.top_k);
    const std::int64_t terms =
        sizing_row() * std::max<std::int64_t>(std::min<std::int64_t>(options_.top_k, largest_node_), 2);
    tokens = std::min({tokens, kSplitRound / row, 2048 * kMiB / boxes_ / (4 * row + terms)});
    const bool over_gin = topology_.network() == Transport::kGin;
    const std::int64_t at_home =
        std::min(tokens * options_.at_home_top_k * sizing_row(), 2048 * kMiB / boxes_ / (over_gin ? 15 : 5));
    chunk_ = std::max({chunk_, tokens * row, at_home});
    landing_ = std::max({landing_, tokens * terms, at_home});
    if (!over_gin) return;
    trip_ = std::max({tokens * row, at_home, std::min(chunk_, 288 * kMiB / 10 / boxes_)});
    kept_ = std::max(2 * tokens * row, kMiB);
  }

  Options options_;
  Topology topology_;
  std::int64_t largest_node_ = 0;
  std::int64_t boxes_ = 0;
  std::int64_t chunk_ = 0;
  std::int64_t landing_ = 0;
  std::int64_t trip_ = 0;
  std::int64_t kept_ = 0;
};

}  // namespace moeferry::verify::model
