#include "bench/benchmark.hpp"

#include <algorithm>
#include <chrono>
#include <optional>

#include "bench/floor.hpp"
#include "bench/machine.hpp"
#include "bench/measure.hpp"
#include "bench/workload.hpp"
#include "verify/failure.hpp"
#include "verify/launch.hpp"

namespace moeferry::bench {
namespace {

using verify::text;

constexpr std::int64_t kLargestSmallBatch = 128;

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

int ranks_per_gpu(const Settings& s, const Machine& machine) {
  return (s.ranks + machine.gpus - 1) / machine.gpus;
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

void fill_defaults(Settings& s, const Machine& machine) {
  const bool gpu = machine.gpus > 0;
  const Preset* preset = std::ranges::find(kPresets, s.preset, &Preset::name);
  refuse_if(preset == std::end(kPresets), "there is no preset ", s.preset);
  if (s.experts == 0) s.experts = preset->experts;
  if (s.top_k == 0) s.top_k = preset->top_k;
  if (s.hidden.empty()) s.hidden = {preset->hidden};
  if (s.tokens.empty())
    s.tokens = gpu ? std::vector<std::int64_t>{1, 128, 4096} : std::vector<std::int64_t>{1, 16, 1024};
  if (s.sms.empty()) s.sms = {gpu ? std::clamp(machine.processors / ranks_per_gpu(s, machine), 1, 16) : 1};
  if (s.payloads.empty()) s.payloads = {gpu ? "fp8" : "bf16"};
}

void validate(const Settings& s, const Machine& machine) {
  refuse_if(s.routing_file.empty() && s.top_k > s.experts, "--top-k is ", s.top_k, ", but there are only ",
            s.experts, " experts");
  for (const double skew : s.skew) {
    refuse_if(!(skew <= s.ranks), "--skew is ", skew, ", but one of ", s.ranks, " ranks can get at most ",
              s.ranks, " times its share");
  }
  refuse_if(machine.gpus == 0 && std::ranges::count(s.timings, "graph") != 0, "--timing graph needs a GPU");
  const int sms = std::ranges::max(s.sms);
  refuse_if(machine.gpus > 0 && sms * ranks_per_gpu(s, machine) > machine.processors, "--sms is ", sms,
            ", but all ranks of a GPU must fit on its ", machine.processors, " SMs together");
  // A lower bound: the tokens themselves, in and out, and their routing.
  const double bytes =
      4.0 * s.ranks * std::ranges::max(s.tokens) * std::ranges::max(s.hidden) / std::max(machine.gpus, 1) +
      64.0 * s.ranks * std::ranges::max(s.tokens) * s.top_k;
  const auto free_bytes = static_cast<double>(verify::make_queue({machine.device, 0})->free_bytes());
  refuse_if(bytes > free_bytes, "--tokens ", std::ranges::max(s.tokens), " needs more than ", bytes * 1e-9,
            " GB, and ", free_bytes * 1e-9, " GB are free");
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

std::vector<Row> plan_rows(const Settings& s, const Machine& machine) {
  const bool gpu = machine.gpus > 0;
  std::vector<Row> ours = {{.name = kOurName, .shape = {gpu ? "cuda" : "cpu", s.ranks, s.experts, s.top_k}}};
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
    const bool has_floor = s.ranks <= kFloorMaxRanks && row.sms <= (gpu ? kFloorMaxBlocks : 1);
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

// The median over the samples of the slowest rank's time.
double microseconds(const std::vector<Timings>& ranks, std::vector<double> Timings::* call) {
  std::vector<double> slowest = ranks.front().*call;
  for (const Timings& rank : ranks) {
    for (std::size_t i = 0; i < slowest.size(); ++i) slowest[i] = std::max(slowest[i], (rank.*call)[i]);
  }
  std::ranges::sort(slowest);
  return 0.5e6 * (slowest[slowest.size() / 2] + slowest[(slowest.size() - 1) / 2]);
}

void measure(Row& row, const RoutingTable& routing, const Machine& machine, int samples) {
  const verify::Reference reference(scenario_for(row, routing), row.shape.ranks);
  count_traffic(row, reference);
  // Starting and ending a sample costs some 25 microseconds, which must vanish beside its calls.
  const bool graph = row.timing == "graph";
  const int calls = row.shape.tokens > kLargestSmallBatch ? 4 : graph ? 200 : 20;
  const Stopwatch stopwatch{samples, calls, graph};
  const auto run = [&](FloorPeers peers) {
    std::vector<Timings> timings(row.shape.ranks);
    row.failure = verify::run_on_threads(row.shape.ranks, machine.device, [&](verify::Rank& rank) {
      timings[rank.index()] = row.name == kFloorName ? measure_floor(rank, reference, stopwatch, peers)
                                                     : measure_exchange(rank, reference, stopwatch);
    });
    const auto keep_least = [&](double& least, std::vector<double> Timings::* call) {
      const double time = row.failure.empty() ? microseconds(timings, call) : 0;
      least = least > 0 ? std::min(least, time) : time;
    };
    keep_least(row.dispatch_us, &Timings::dispatch);
    keep_least(row.combine_us, &Timings::combine);
    keep_least(row.alternating_us, &Timings::alternating);
    row.arena_bytes = timings.front().arena_bytes;
  };
  run({});
  // The floor is a limit, so each of its calls counts with the faster of its two kernels.
  if (row.name == kFloorName && machine.gpus > 0 && row.failure.empty()) run({.bulk_copies = false});
}

std::string caveat(const Settings& s, const Machine& machine) {
  if (machine.gpus > 0 && s.ranks > machine.gpus) {
    return "Ranks share a GPU, so its memory bounds them and no link does. Gains are smaller between GPUs.";
  }
  if (machine.gpus == 0 && s.ranks * std::ranges::max(s.sms) > machine.processors) {
    return "There are more threads than the CPU runs at once, so the times include waiting for a turn.";
  }
  return {};
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

Report run_benchmark(Settings settings, const Progress& progress) {
  const Machine machine = find_machine(settings.device);
  if (settings.ranks == 0) settings.ranks = machine.gpus == 0 ? 2 : machine.gpus == 1 ? 8 : machine.gpus;
  std::optional<RoutingTable> recording;
  if (!settings.routing_file.empty()) {
    recording = read_routing(settings.routing_file, settings.ranks);
    adopt_recording(settings, *recording);
  }
  fill_defaults(settings, machine);
  validate(settings, machine);

  Report report{machine.description, caveat(settings, machine), plan_rows(settings, machine)};
  for (std::size_t done = 0; done < report.rows.size(); ++done) {
    Row& row = report.rows[done];
    progress(done, report.rows.size(), row);
    const auto start = std::chrono::steady_clock::now();
    measure(row, recording ? *recording : random_routing(row.shape), machine, settings.samples);
    // After a timeout, the rest would most likely wait just as long.
    if (!row.failure.empty() && std::chrono::steady_clock::now() - start > verify::kGpuTimeout)
      report.rows.resize(done + 1);
  }
  return report;
}

}  // namespace moeferry::bench
