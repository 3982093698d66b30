#include "bench/selftest.hpp"

#include <chrono>

#include "bench/machine.hpp"
#include "verify/launch.hpp"
#include "verify/round_trip.hpp"

namespace moeferry::bench {
namespace {

using verify::Rank;
using verify::Scenario;

constexpr std::chrono::seconds kCheckLimit{120};

void every_layout(Rank& rank) {
  std::vector<Scenario> all = verify::in_every_mode({.tokens = {19, 0, 33, 7},
                                                     .experts = 32,
                                                     .top_k = 4,
                                                     .hidden = 2880,
                                                     .routing = verify::Routing::kSparse,
                                                     .tight_capacity = true});
  if (rank.time_sliced()) std::erase_if(all, [](const Scenario& s) { return s.seed % 3 != 0; });
  verify::run_scenarios(rank, all);
}

void random_shapes(Rank& rank) {
  std::vector<Scenario> all(rank.time_sliced() ? 8 : 60);
  for (int seed = 0; seed < std::ssize(all); ++seed) all[seed] = verify::random_scenario(seed, rank.size());
  verify::run_scenarios(rank, all);
}

// Large enough to keep the links busy, in both the pushing and the pulling paths.
void large_batches(Rank& rank) {
  const Scenario owned{.tokens = {rank.on_gpu() ? 512 : 48},
                       .experts = 256,
                       .top_k = 8,
                       .hidden = 7168,
                       .quantize = Quantize::kFp8,
                       .sms = {rank.on_gpu() ? 16 : 1}};
  Scenario zero_copy = owned;
  zero_copy.layout = Layout::kRank;
  zero_copy.zero_copy = zero_copy.zero_copy_combine = true;
  verify::run_scenarios(rank, std::vector{owned, zero_copy});
}

void replays(Rank& rank) {
  const Scenario scenario{.tokens = {16}, .experts = 32, .top_k = 4, .hidden = 512, .host_wait = false};
  rank.with_exchange(verify::options_for({&scenario, 1}, rank.size()), [&](Exchange& exchange) {
    verify::RoundTrip trip(rank, exchange, scenario);
    rank.with_graph([&] { trip.dispatch(), trip.combine(); },
                    [&](const std::function<void()>& replay) {
                      for (int seed = 0; seed < 12; ++seed) {
                        trip.reseed(seed);
                        replay();
                        rank.queue().synchronize();
                        trip.check_dispatch();
                        trip.check_combine();
                      }
                    });
  });
}

struct Check {
  const char* name;
  void (*body)(Rank&);
  bool as_processes;
};

constexpr Check kChecks[] = {{"layouts", every_layout, false},        {"random-shapes", random_shapes, false},
                             {"large-batches", large_batches, false}, {"replays", replays, false},
                             {"layouts", every_layout, true},         {"random-shapes", random_shapes, true}};

}  // namespace

SelftestReport run_selftest(const std::string& device, int ranks,
                            const std::function<void(const SelftestCheck&)>& on_done) {
  const Machine machine = find_machine(device);
  if (ranks == 0) ranks = machine.gpus > 1 ? machine.gpus : 4;
  SelftestReport report{machine.description, machine.device, ranks};
  verify::ProcessPool pool;
  for (const Check& check : kChecks) {
    const auto start = std::chrono::steady_clock::now();
    std::string failure = check.as_processes ? pool.run(check.name, ranks, machine.device, kCheckLimit)
                                             : verify::run_on_threads(ranks, machine.device, check.body);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    report.checks.push_back(
        {check.name, check.as_processes ? "processes" : "threads", elapsed.count(), std::move(failure)});
    on_done(report.checks.back());
    if (!report.passed()) break;
  }
  return report;
}

bool serve_selftest(int argc, char** argv) {
  return verify::serve_if_worker(argc, argv, [](const std::string& name, verify::Seat seat) -> std::string {
    const Check* check = std::ranges::find(kChecks, name, &Check::name);
    return check != std::end(kChecks) ? verify::run_seat(std::move(seat), check->body) : "no such check\n";
  });
}

}  // namespace moeferry::bench
