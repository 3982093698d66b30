#include "doctor/log/errors.hpp"

#include <algorithm>

namespace moeferry::doctor {
namespace {

using Weight = LoggedError::Weight;

struct Pattern {
  std::string_view text;
  const char* kind;
  Weight weight;
  const char* advice;
};

constexpr std::string_view kHarmless[] = {"NUMA auto balancing",         "iommu=pt",
                                          "lib wrapper not initialized", "rma_socket requires GDRCopy",
                                          "HSA_FORCE_FINE_GRAIN_PCIE",   "HSA_NO_SCRATCH_RECLAIM"};

constexpr const char* kRaiseLockedMemory =
    "The usual cause is a low locked-memory limit; `moeferry doctor node`, run inside the job, shows it.";
constexpr const char* kLookAtPeer =
    "This follows from a failure elsewhere: read the peer's log, and its kernel's.";
constexpr const char* kOneRankPerGpu =
    "Give each rank a GPU of its own; check how the local rank selects one.";

constexpr Pattern kWarnings[] = {
    {"Call to ibv_reg_", "memory-registration", Weight::kCause, kRaiseLockedMemory},
    {"Unable to register memory", "memory-registration", Weight::kCause, kRaiseLockedMemory},
    {"Call to ibv_create_", "queue-creation", Weight::kCause, kRaiseLockedMemory},
    {"Call to ibv_modify_qp", "queue-connection", Weight::kCause,
     "Check the route between the adapters, NCCL_IB_HCA and NCCL_IB_GID_INDEX."},
    {"Message truncated", "message-truncated", Weight::kCause,
     "The ranks disagree on what they exchange. Compare their versions, settings and order of calls."},
    {"Mismatched NCCL version", "version-mismatch", Weight::kCause, "Run the same build on every node."},
    {"Duplicate GPU detected", "duplicate-gpu", Weight::kCause, kOneRankPerGpu},
    {"Multiple Ranks are using the same GPU", "duplicate-gpu", Weight::kCause, kOneRankPerGpu},
    {"Failed to initialize any NET plugin", "network-not-found", Weight::kCause,
     "The network in NCCL_NET is not to be had; `moeferry doctor libs` says why its plugin does not load."},
    {"Error: network ", "network-not-found", Weight::kCause,
     "The network in NCCL_NET is not to be had; `moeferry doctor libs` says why its plugin does not load."},
    {"out of memory", "out-of-memory", Weight::kCause, "Leave GPU memory free for the library's buffers."},
    {"No space left on device", "shared-memory", Weight::kCause, "Enlarge /dev/shm, as with --shm-size."},
    {"closed by remote peer", "peer-closed", Weight::kConsequence, kLookAtPeer},
    {"Connection reset by peer", "peer-closed", Weight::kConsequence, kLookAtPeer}};

constexpr Pattern kForeignLines[] = {
    {"is not divisible by micro batch", "batch-indivisible", Weight::kCause,
     "`moeferry doctor launch` gives the nearest valid global batch."},
    {"Watchdog caught collective operation timeout", "collective-timeout", Weight::kConsequence,
     "Find the rank that did not join this collective, and read its log."},
    {"NCCL error in: ", "framework-error", Weight::kConsequence,
     "Run with NCCL_DEBUG=INFO to see the cause."}};

LoggedError error_from(const Pattern& pattern) { return {pattern.kind, pattern.weight, pattern.advice}; }

// "with error 12", "status=12" or "status=NAME(12)", by release.
LoggedError classify_completion(std::string_view message) {
  std::string_view status =
      contains(message, "status=") ? after(message, "status=") : after(message, "with error ");
  if (!leading_integer(status)) status = after(before(status, " "), "(");
  switch (leading_integer(status).value_or(0)) {
    case 12:
      return {
          "retries-exhausted", Weight::kCause,
          "The peer is gone, or the path to it drops packets. Check that peer, then the fabric's counters."};
    case 5:
      return {"work-flushed", Weight::kConsequence, kLookAtPeer};
    case 4:
      return {"local-protection", Weight::kCause,
              "Check GPUDirect: the peer-memory module, ACS and the IOMMU."};
    default:
      return {"completion-error", Weight::kCause,
              "Look the status up in ibv_wc_status, and check that link."};
  }
}

bool is_earlier(const LoggedError& left, const LoggedError& right) {
  const bool by_time =
      !left.timestamp.empty() && !right.timestamp.empty() && left.timestamp != right.timestamp;
  return by_time ? left.timestamp < right.timestamp : left.quote.location < right.quote.location;
}

}  // namespace

std::optional<LoggedError> classify_warning(std::string_view message) {
  for (const std::string_view text : kHarmless) {
    if (contains(message, text)) return std::nullopt;
  }
  if (contains(message, "Got completion ")) return classify_completion(message);
  for (const Pattern& pattern : kWarnings) {
    if (contains(message, pattern.text)) return error_from(pattern);
  }
  return LoggedError{"other", Weight::kUnknown,
                     "Start from this line; the \"->\" lines after it only trace it."};
}

std::optional<LoggedError> classify_foreign_line(std::string_view line) {
  for (const Pattern& pattern : kForeignLines) {
    if (contains(line, pattern.text)) return error_from(pattern);
  }
  return std::nullopt;
}

bool is_return_trace(std::string_view message) {
  return contains(before(message, " "), ":") && leading_integer(after(message, " -> ")).value_or(0) != 0;
}

void keep_earliest(std::vector<LoggedError>& errors, LoggedError error) {
  const auto same = std::ranges::find(errors, error.kind, &LoggedError::kind);
  if (same == errors.end()) {
    errors.push_back(std::move(error));
  } else if (is_earlier(error, *same)) {
    *same = std::move(error);
  }
}

void sort_by_blame(std::vector<LoggedError>& errors) {
  const auto goes_first = [](const LoggedError& left, const LoggedError& right) {
    const bool left_follows = left.weight == Weight::kConsequence;
    const bool right_follows = right.weight == Weight::kConsequence;
    return left_follows != right_follows ? right_follows : is_earlier(left, right);
  };
  // By selection: with timestamps on only some lines the order is not transitive, as std::sort requires.
  for (auto next = errors.begin(); next != errors.end(); ++next) {
    const auto first = std::min_element(next, errors.end(), goes_first);
    if (first != next) std::iter_swap(next, first);
  }
}

}  // namespace moeferry::doctor
