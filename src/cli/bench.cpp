#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "bench/benchmark.hpp"
#include "cli/exchange_commands.hpp"
#include "moeferry/error.hpp"
#include "moeferry/types.hpp"

namespace moeferry::cli {
namespace {

struct BenchOptions {
  bench::Settings settings;
  std::vector<std::string> peer_files;
  std::string json_file;
  std::string html_file;
};

void show_progress(std::size_t done, std::size_t total, const bench::Row& next) {
  std::fprintf(
      stderr,
      isatty(STDERR_FILENO) != 0 ? "\r\033[K[%zu/%zu] %lld tokens: %s" : "[%zu/%zu] %lld tokens: %s\n",
      done + 1, total, static_cast<long long>(next.shape.tokens), bench::label(next).c_str());
}

[[noreturn]] void cannot_write(const std::string& path) {
  throw SystemError("cannot write " + path + ": " + std::strerror(errno));
}

// Found out before the run, and without touching an earlier report.
void require_writable(const std::string& path) {
  if (path.empty()) return;
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path));
  if (!std::ofstream(path, std::ios::app)) cannot_write(path);
  if (!existed) std::filesystem::remove(path);
}

void save(const std::string& path, const std::string& content) {
  if (!path.empty() && !(std::ofstream(path) << content << std::flush)) cannot_write(path);
}

ExitStatus run(const BenchOptions& options, bool json) {
  std::vector<bench::Row> peers;
  for (const std::string& path : options.peer_files) {
    for (bench::Row& row : bench::read_peers(path)) peers.push_back(std::move(row));
  }
  require_writable(options.json_file);
  require_writable(options.html_file);
  bench::Report report = bench::run_benchmark(options.settings, show_progress);
  if (isatty(STDERR_FILENO) != 0) std::fputs("\r\033[K", stderr);
  report.rows.insert(report.rows.end(), peers.begin(), peers.end());
  if (!json) std::fputs(bench::render_table(report).c_str(), stdout);
  save(options.json_file, bench::render_json(report));
  save(options.html_file, bench::render_html(report));
  if (json) std::fputs(bench::render_json(report).c_str(), stdout);
  return report.passed() ? ExitStatus::kOk : ExitStatus::kCheckFailed;
}

void add_shape_options(CLI::App& command, bench::Settings& s) {
  const auto up_to = [](std::int64_t most) { return CLI::Range(std::int64_t{1}, most); };
  command.add_option("--device", s.device, "auto: every GPU, else the CPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--ranks", s.ranks, "Default: one per GPU; 8 on a single GPU; 2 on the CPU")
      ->check(up_to(kMaxRanks));
  command.add_option("--preset", s.preset, "The experts, top-k and hidden size of a model")
      ->transform(CLI::IsMember(bench::preset_names(), CLI::ignore_case))
      ->capture_default_str();
  command.add_option("--experts", s.experts, "Default: the preset's, or what --routing names")
      ->check(up_to(kMaxExperts));
  CLI::Option* top_k =
      command.add_option("--top-k", s.top_k, "Default: the preset's")->check(up_to(kMaxTopK));
  command.add_option("--hidden", s.hidden, "List. Default: the preset's")
      ->delimiter(',')
      ->check(up_to(kMaxRowBytes / 2));
  CLI::Option* tokens =
      command.add_option("--tokens", s.tokens, "List, per rank. Default: 1,128,4096; on the CPU 1,16,1024")
          ->delimiter(',')
          ->check(up_to(kMaxTokens));
  CLI::Option* skew =
      command.add_option("--skew", s.skew, "List. Rank 0 gets this many times its share of the slots")
          ->delimiter(',')
          ->check(CLI::Range(1.0, double{kMaxRanks}));
  command
      .add_option("--routing", s.routing_file,
                  "Recorded expert ids (.npy): [tokens, top_k] for all ranks, or [ranks, tokens, top_k]")
      ->excludes(top_k, tokens, skew);
}

void add_call_options(CLI::App& command, bench::Settings& s) {
  const auto add_list = [&](const char* name, std::vector<std::string>& values,
                            const std::vector<std::string>& choices, const char* help) {
    command.add_option(name, values, help)->delimiter(',')->check(CLI::IsMember(choices));
  };
  add_list("--layout", s.layouts, {"rank", "expert"},
           "List. Default: both. The expert layout applies the weights");
  add_list("--output", s.outputs, {"zero-copy", "owned"}, "List. Default: both");
  add_list("--payload", s.payloads, {"fp8", "bf16", "quantize"},
           "List. FP8 with scales (default on GPUs), BF16 (on the CPU), or BF16 quantised inside dispatch");
  add_list("--combine-wire", s.combine_wires, {"bf16", "fp8"}, "List. Default: bf16");
  add_list("--timing", s.timings, {"auto", "graph", "host-wait", "no-wait"},
           "List. auto: CUDA graphs up to 128 tokens, else eager calls with a host wait");
  command.add_option("--sms", s.sms, "List. SMs (on the CPU: threads) per rank. Default: 16; on the CPU 1")
      ->delimiter(',')
      ->check(CLI::Range(1, 256));
  command.add_option("--samples", s.samples, "Timings of which the median is taken")
      ->check(CLI::Range(1, 10000))
      ->capture_default_str();
}

}  // namespace

void add_bench_command(CLI::App& parent, Commands& commands) {
  auto options = std::make_shared<BenchOptions>();
  CLI::App& command = commands.add(
      parent, "bench", "Time dispatch and combine beside the floor, for every combination of the lists",
      [options](bool json) { return run(*options, json); });
  add_shape_options(command, options->settings);
  add_call_options(command, options->settings);
  command.add_option("--peers", options->peer_files,
                     "Add the rows of a JSON file from `python -m moeferry.bench`");
  command.add_option("--save-json", options->json_file, "Also write the JSON to this file");
  command.add_option("--html", options->html_file, "Write a one-page report with a plot to this file");
}

}  // namespace moeferry::cli
