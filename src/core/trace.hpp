#pragma once

#if MOEFERRY_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace moeferry {

/// An NVTX range, which costs a branch unless a profiler is attached.
class TraceRange {
 public:
#if MOEFERRY_WITH_CUDA
  explicit TraceRange(const char* name) { nvtxRangePushA(name); }
  ~TraceRange() { nvtxRangePop(); }
#else
  explicit TraceRange(const char* /*name*/) {}
#endif
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

}  // namespace moeferry
