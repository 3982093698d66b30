#include "bench/selftest.hpp"

#include <CLI/CLI.hpp>
#include <cstdio>

#include "cli/exchange_commands.hpp"

namespace moeferry::cli {
namespace {

// Each rank is a thread and then a process, with kernels that must fit on their GPU together.
constexpr int kMostRanks = 16;

struct SelftestOptions {
  std::string device = "auto";
  int ranks = 0;
};

ExitStatus run(const SelftestOptions& options, bool json) {
  const auto report =
      bench::run_selftest(options.device, options.ranks, [&](const bench::SelftestCheck& check) {
        if (json) return;
        std::printf("%-6s %-14s ranks as %-9s %5.1f s\n%s", check.failure.empty() ? "ok" : "FAILED",
                    check.name.c_str(), check.ranks_are.c_str(), check.seconds, check.failure.c_str());
        std::fflush(stdout);
      });
  if (json) {
    std::fputs(bench::render_json(report).c_str(), stdout);
  } else {
    std::printf("%s with %d ranks on %s\n",
                report.passed() ? "Dispatch and combine match the reference" : "The selftest FAILED",
                report.ranks, report.hardware.c_str());
  }
  return report.passed() ? ExitStatus::kOk : ExitStatus::kCheckFailed;
}

}  // namespace

void add_selftest_command(CLI::App& parent, Commands& commands) {
  auto options = std::make_shared<SelftestOptions>();
  CLI::App& command =
      commands.add(parent, "selftest", "Check round trips between local ranks against a reference",
                   [options](bool json) { return run(*options, json); });
  command.add_option("--device", options->device, "auto: every GPU, else the CPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--ranks", options->ranks, "Default: one per GPU, or 4 on a single GPU or the CPU")
      ->check(CLI::Range(1, kMostRanks));
}

}  // namespace moeferry::cli
