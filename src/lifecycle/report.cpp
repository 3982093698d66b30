#include "lifecycle/report.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/disagreement.hpp"
#include "core/text.hpp"
#include "lifecycle/watchdog.hpp"
#include "protocol/common/monitor.hpp"

namespace moeferry {
namespace {

constexpr std::array<const char*, kAgreedFields> kFieldNames{"the call",
                                                             "the handle",
                                                             "num_experts",
                                                             "top_k",
                                                             "hidden",
                                                             "dtype",
                                                             "quantize",
                                                             "the bytes of scales per row",
                                                             "layout",
                                                             "alignment",
                                                             "whether weights are used",
                                                             "zero_copy",
                                                             "column_major_scales",
                                                             "split",
                                                             "host_wait",
                                                             "max_tokens",
                                                             "capacity",
                                                             "reduction",
                                                             "fp8_wire"};

std::string pick(std::initializer_list<const char*> names, std::uint32_t value) {
  return value < names.size() ? names.begin()[value] : text(value);
}

std::string describe(int field, std::uint32_t value) {
  switch (field) {
    case kFieldOp:
      if (value == kSleepInHeaders) return "sleep";
      return pick({"dispatch", "dispatch with a handle", "combine", "barrier", "release_pool"}, value);
    case kFieldRouting:
      return text("that of call ", value);
    case kFieldDType:
      return text(static_cast<DType>(value));
    case kFieldQuantize:
      return pick({"none", "fp8", "fp8 with power-of-two scales", "fp8 with ue8m0 scales", "mxfp8", "nvfp4"},
                  value);
    case kFieldLayout:
      return text(static_cast<Layout>(value));
    case kFieldReduction:
      return pick({"per rank", "at home"}, value);
    case kFieldWeighted:
    case kFieldZeroCopy:
    case kFieldColumnMajor:
    case kFieldSplit:
    case kFieldHostWait:
    case kFieldFp8Wire:
      return pick({"false", "true"}, value);
    default:
      return text(value);
  }
}

std::string describe_fault(int rank, const std::uint32_t* header) {
  switch (header[kFieldFault]) {
    case kFaultBadExpert: {
      const std::uint32_t top_k = std::max(header[kFieldTopK], 1U);
      const auto id = static_cast<std::int64_t>(Word{header[kFieldBadIdHigh]} << 32 | header[kFieldBadIdLow]);
      return text("topk_idx[", header[kFieldBadSlot] / top_k, ", ", header[kFieldBadSlot] % top_k, "] is ",
                  id, " on rank ", rank, "; it must be -1 or below num_experts, which is ",
                  header[kFieldExperts]);
    }
    case kFaultFailedHandle:
      return text("the handle on rank ", rank, " comes from a dispatch that failed");
    case kFaultOutgrewMailbox:
      return text("the handle on rank ", rank, " routes more tokens of some rank than split_tokens allows");
    case kFaultStaleGraph:
      return text("rank ", rank,
                  " replayed a CUDA graph that was captured before an earlier call failed; capture it again");
    case kFaultMaskedRounds:
      return text(
          "rank ", rank,
          " has masked a rank, so across nodes a call can have no host wait, and must fit split_tokens");
    case kFaultForeignHandle:
      return text("the arrays of the handle on rank ", rank,
                  " belong to another rank or shape, or were overwritten");
    case kFaultDamagedHandle:
      return text("the handle on rank ", rank,
                  " was overwritten, or its two arrays come from different dispatches");
    case kFaultStaleView:
      return text("x on rank ", rank,
                  " lies in a zero-copy slot that another dispatch has taken since; "
                  "combine sooner, or raise zero_copy_slots");
    default:
      return text("rank ", rank, " rejected its own arguments to this call; its error says why");
  }
}

Error explain(const Monitor& monitor, int ranks) {
  std::vector<int> faulty;
  std::string faults;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!monitor.has_header[rank] || monitor.headers[rank][kFieldFault] == kNoFault) continue;
    if (faulty.size() < 4)
      faults += text(faulty.empty() ? "" : "; and ", describe_fault(rank, monitor.headers[rank]));
    faulty.push_back(rank);
  }
  if (!faulty.empty()) return InvalidArgument(faults, faulty);

  const int witness =
      static_cast<int>(std::find(monitor.has_header, monitor.has_header + ranks, 1U) - monitor.has_header);
  const std::uint32_t* header = monitor.headers[std::min(witness, ranks - 1)];
  for (int field = 0; field < kAgreedFields; ++field) {
    std::vector<std::string> values;
    values.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      values.push_back(
          describe(field, monitor.has_header[rank] ? monitor.headers[rank][field] : header[field]));
    }
    if (std::count(values.begin(), values.end(), values.front()) != ranks)
      return disagreement(kFieldNames[field], values);
  }

  const Overflow& overflow = monitor.overflow;
  if (overflow.rows == 0) return Mismatch("a rank sent a call header with sizes that are out of range");
  const std::string who =
      overflow.local_expert < 0 ? "" : text("local expert ", overflow.local_expert, " of ");
  return InvalidArgument(
      text(who, "rank ", overflow.rank, " would receive ", overflow.rows, " rows, but capacity is ",
           header[kFieldCapacity],
           header[kFieldZeroCopy] ? "; a zero-copy call is also limited by zero_copy_rows" : ""),
      {overflow.rank});
}

int ranks_of(const Backend& backend) { return static_cast<int>(backend.arenas().base.size()); }

}  // namespace

Error latched_error(Backend& backend) { return explain(backend.monitor(), ranks_of(backend)); }

Aborted replayed_asleep(int rank) {
  return Aborted(text("rank ", rank, " replayed a CUDA graph while the exchange was asleep"), {rank});
}

std::optional<Error> fatal_error(Backend& backend, int own_rank) {
  const Monitor& monitor = backend.monitor();
  const Word breakdown = load_acquire(&monitor.breakdown);
  if (breakdown != kIntact && backend.stopped_by_sleep) return replayed_asleep(own_rank);
  if (breakdown == kIntact || breakdown == kHalted) return std::nullopt;

  const int ranks = ranks_of(backend);
  const int worst = *std::max_element(monitor.blame, monitor.blame + ranks);
  std::vector<int> blamed;
  for (int rank = 0; rank < ranks; ++rank) {
    if (monitor.blame[rank] == worst) blamed.push_back(rank);
  }
  if (breakdown == kHandleChanged)
    return Aborted(
        text("the handle of a split call was overwritten on ", name_ranks(blamed), " before its finish"),
        blamed);
  if (breakdown == kLost) {
    return PeerLost(
        text(name_ranks(blamed), " exited or closed the exchange while a call was waiting for it"), blamed);
  }
  const Seconds timeout =
      std::chrono::nanoseconds(monitor.timeout_ns) - (backend.net ? kBackstopMargin : Seconds{0});
  if (breakdown == kUnsignalled) {
    return PeerTimeout(
        text("a combine on ", name_ranks(blamed), " waited for the signals of its own experts ",
             "longer than the timeout of ", timeout.count(), " s"),
        blamed);
  }
  return PeerTimeout(
      text("waited for ", name_ranks(blamed), " longer than the timeout of ", timeout.count(), " s"), blamed);
}

}  // namespace moeferry
