#include "bench/plan.hpp"

#include <algorithm>

#include "bench/floor.hpp"
#include "core/sm_limits.hpp"
#include "core/text.hpp"

namespace moeferry::bench {
namespace {

struct Preset {
  const char* name;
  int experts;
  int top_k;
  std::int64_t hidden;
};

constexpr Preset kPresets[] = {{"deepseek-v3", 256, 8, 7168},
                               {"qwen3-moe", 128, 8, 4096},
                               {"gpt-oss", 32, 4, 2880},
                               {"mixtral", 8, 2, 4096}};

template <typename... Parts>
void refuse_if(bool condition, const Parts&... complaint) {
  if (condition) throw InvalidArgument(text(complaint...));
}

void adopt_recording(Settings& s, const RoutingTable& recording) {
  int highest = 0;
  for (const std::vector<int>& ids : recording.ids) {
    for (const int id : ids) highest = std::max(highest, id);
  }
  refuse_if(s.experts != 0 && highest >= s.experts, s.routing_file, " has id ", highest,
            ", but --experts is ", s.experts);
  if (s.experts == 0) s.experts = highest + 1;
  s.top_k = recording.top_k;
  s.tokens = {recording.most_tokens()};
}

void fill_defaults(Settings& s, const Ranks& ranks) {
  const bool gpu = ranks.on_gpu();
  const Preset* preset = std::ranges::find(kPresets, s.preset, &Preset::name);
  refuse_if(preset == std::end(kPresets), "there is no preset ", s.preset);
  if (s.experts == 0) s.experts = preset->experts;
  if (s.top_k == 0) s.top_k = preset->top_k;
  if (s.hidden.empty()) s.hidden = {preset->hidden};
  if (s.tokens.empty())
    s.tokens = gpu ? std::vector<std::int64_t>{1, 128, 4096} : std::vector<std::int64_t>{1, 16, 1024};
  if (s.sms.empty()) s.sms = {gpu ? std::clamp(ranks.processors() / ranks.crowd(), 1, 16) : 1};
  if (s.payloads.empty()) s.payloads = {gpu ? "fp8" : "bf16"};
}

void validate(const Settings& s, const Ranks& ranks) {
  refuse_if(s.routing_file.empty() && s.top_k > s.experts, "--top-k is ", s.top_k, ", but there are only ",
            s.experts, " experts");
  for (const double skew : s.skew) {
    refuse_if(!(skew <= ranks.size()), "--skew is ", skew, ", but one of ", ranks.size(),
              " ranks can get at most ", ranks.size(), " times its share");
  }
  refuse_if(!ranks.on_gpu() && std::ranges::count(s.timings, "graph") != 0, "--timing graph needs a GPU");
  const int sms = std::ranges::max(s.sms);
  refuse_if(ranks.on_gpu() && sms * ranks.crowd() > ranks.processors(), "--sms is ", sms,
            ", but all ranks of a GPU must fit on its ", ranks.processors(), " SMs together");
  const int most = most_waiting_sms(ranks.processors(), ranks.crowd());
  refuse_if(ranks.on_gpu() && sms > most, "--sms is ", sms, ", but a call would be cut down to ", most);
  // A lower bound: the tokens themselves, in and out, and their routing.
  const std::int64_t tokens = std::ranges::max(s.tokens);
  const double bytes = 4.0 * tokens * std::ranges::max(s.hidden) + 64.0 * tokens * s.top_k;
  const double free_bytes = ranks.free_bytes();
  refuse_if(bytes > free_bytes, "--tokens ", tokens, " needs more than ", bytes * 1e-9,
            " GB on each rank, and ", free_bytes * 1e-9, " GB are free");
}

// Replaces each row by one copy for each of `values`.
template <typename Values, typename Set>
void vary(std::vector<Row>& rows, const Values& values, Set set) {
  std::vector<Row> varied;
  for (const Row& row : rows) {
    for (const auto& value : values) set(varied.emplace_back(row), value);
  }
  rows = std::move(varied);
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

std::optional<RoutingTable> settle(Settings& settings, const Ranks& ranks) {
  std::optional<RoutingTable> recording;
  if (!settings.routing_file.empty()) {
    recording = read_routing(settings.routing_file, settings.routing_array, ranks.size());
    adopt_recording(settings, *recording);
  }
  fill_defaults(settings, ranks);
  validate(settings, ranks);
  return recording;
}

std::vector<Row> plan_rows(const Settings& s, const Ranks& ranks) {
  const bool gpu = ranks.on_gpu();
  const int nodes = ranks.setting().topology.nodes();
  std::vector<Row> ours = {{.name = kOurName,
                            .shape = {.device = gpu ? "cuda" : "cpu",
                                      .ranks = ranks.size(),
                                      .experts = s.experts,
                                      .top_k = s.top_k,
                                      .nodes = std::max(nodes, 1)}}};
  vary(ours, s.hidden, [](Row& row, std::int64_t value) { row.shape.hidden = value; });
  vary(ours, s.skew, [](Row& row, double value) { row.shape.skew = value; });
  vary(ours, s.tokens, [](Row& row, std::int64_t value) { row.shape.tokens = value; });
  vary(ours, s.sms, [](Row& row, int value) { row.sms = value; });
  vary(ours, s.payloads, [](Row& row, const std::string& value) { row.payload = value; });
  vary(ours, s.layouts, [](Row& row, const std::string& value) { row.layout = value; });
  vary(ours, s.outputs, [](Row& row, const std::string& value) { row.output = value; });
  vary(ours, s.combine_wires, [](Row& row, const std::string& value) { row.combine_wire = value; });
  vary(ours, s.timings, [&](Row& row, const std::string& value) {
    row.timing = value != "auto"                                 ? value
                 : gpu && row.shape.tokens <= kLargestSmallBatch ? "graph"
                                                                 : "host-wait";
  });

  Report planned;
  for (const Row& row : ours) {
    const bool has_floor = ranks.are_threads() && nodes == 1 && ranks.size() <= kFloorMaxRanks &&
                           row.sms <= (gpu ? kFloorMaxBlocks : 1);
    if (has_floor && planned.floor_of(row) == nullptr) {
      planned.rows.push_back({.name = kFloorName,
                              .shape = row.shape,
                              .payload = row.wire(),
                              .timing = gpu && row.shape.tokens <= kLargestSmallBatch ? "graph" : "no-wait",
                              .sms = row.sms});
    }
    planned.rows.push_back(row);
  }
  return planned.rows;
}

}  // namespace moeferry::bench
