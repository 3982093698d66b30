#pragma once

// A case is a function that every rank runs. suites.cpp makes it a test of each suite that it names. It fails
// by throwing, since its ranks may be other processes.

#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "launch/ranks.hpp"
#include "verify/failure.hpp"
#include "verify/nodes.hpp"
#include "verify/round_trip.hpp"

namespace moeferry::verify {

enum Suites : unsigned {
  kCpuThreads = 1,
  kCpuProcesses = 2,
  kCudaThreads = 4,
  kCudaProcesses = 8,
  kThreadNodes = 16,  ///< CPU threads on nodes, joined by a network inside the process.
  kGlooNodes = 32,    ///< CPU processes on nodes.
  kMpiNodes = 64,     ///< CPU processes on nodes, under mpirun.
  kCudaNodes = 128,   ///< Processes on nodes, joined by the engine that MOEFERRY_TRANSPORT names.
  kPutNodes = 256,    ///< As kThreadNodes, with a stand-in for transport gin.
  kThreads = kCpuThreads | kCudaThreads,
  kCpuNodes = kThreadNodes | kPutNodes | kGlooNodes | kMpiNodes,
  kNodes = kCpuNodes | kCudaNodes,
  kOneNode = kThreads | kCpuProcesses | kCudaProcesses,
  /// Processes that share a GPU take milliseconds for each wait, so only some cases run that way.
  kUsual = kThreads | kCpuProcesses | kNodes,
  kAll = kOneNode | kNodes,
};

constexpr Suites operator|(Suites a, Suites b) { return static_cast<Suites>(unsigned{a} | unsigned{b}); }

struct Needs {
  /// Across nodes a case gets at least four, so that a node has ranks to fan out to, unless it names `nodes`.
  int ranks = 2;
  Suites suites = kUsual;
  /// The case runs on each. If empty, cases take 2x2, 3+1 and interleaved nodes in turn, and GPUs 2x2.
  std::vector<Nodes> nodes;
  /// An environment variable that is set while the case runs.
  const char* variable = nullptr;
  const char* value = nullptr;
  std::int64_t free_gib = 0;  ///< On a GPU.
};

struct Case {
  Needs needs;
  void (*body)(Rank&);
};

std::map<std::string, Case>& all_cases();

#define CONFORMANCE_CASE(name, ...)                                                                        \
  void name(Rank& rank);                                                                                   \
  [[maybe_unused]] const bool added_##name = all_cases().emplace(#name, Case{{__VA_ARGS__}, name}).second; \
  void name(Rank& rank)

inline void append(std::vector<Scenario>& all, const std::vector<Scenario>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

/// Five of in_every_mode(), chosen by `turn`: each way of delivering, in varying layouts and reductions.
inline std::vector<Scenario> in_some_modes(const Scenario& base, std::int64_t turn) {
  const std::vector<Scenario> all = in_every_mode(base);
  std::vector<Scenario> some;
  some.reserve(5);
  for (int delivery = 0; delivery < 5; ++delivery) {
    some.push_back(all[(turn + delivery) % 3 * 10 + delivery * 2 + (turn / 3 + delivery) % 2]);
  }
  return some;
}

/// How often to repeat what a plain run on one node does `count` times. Across CPU nodes, and under
/// ThreadSanitizer, a call costs several times as much.
inline int repeats(const Rank& rank, int count) {
  int cost = rank.on_gpu() || rank.seat().node.empty() ? 1 : 4;
#ifdef __SANITIZE_THREAD__
  cost += 4;
#endif
  return (count + cost - 1) / cost;
}

inline void both_calls(RoundTrip& trip) {
  trip.dispatch();
  trip.finish();
  trip.combine();
  trip.finish();
}

inline void both_checks(RoundTrip& trip) {
  trip.check_dispatch();
  trip.check_combine();
}

/// After such an exchange's call has failed without a host wait, it connects anew, which takes a second.
inline bool restarts_after_failures(const Exchange& exchange) {
  return exchange.topology().network() == Transport::kNccl;
}

/// `call`, or the check() after it, must throw one of `allowed`. The message must hold each of `words`.
template <typename Call>
void require_error(Exchange& exchange, std::initializer_list<Status> allowed,
                   const std::vector<std::string>& words, Call call) {
  try {
    call();
    exchange.check();
  } catch (const Error& error) {
    const std::string message = error.what();
    require(std::ranges::count(allowed, error.status()) != 0, "unexpected status ",
            static_cast<int>(error.status()), ": ", message);
    for (const std::string& word : words) {
      require(message.find(word) != std::string::npos, "the message lacks \"", word, "\": ", message);
    }
    return;
  }
  throw Failure(text("no error was thrown", words.empty() ? "" : " about " + words.front()));
}

}  // namespace moeferry::verify
