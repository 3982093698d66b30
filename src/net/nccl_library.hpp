#pragma once

#include <string>

namespace moeferry {

/// The functions of an NCCL or RCCL that this process has loaded. It then stays loaded for good.
struct NcclLibrary {
  /// Values of `ncclResult_t`.
  static constexpr int kSuccess = 0;
  static constexpr int kInProgress = 7;

  /// `path` empty: whichever is loaded. Throws InvalidArgument if none is, or if it is too old.
  explicit NcclLibrary(const std::string& path);

  /// Throws SystemError for a result that is neither of the two above.
  void check(int result, const char* call) const;

  int (*group_start)();
  int (*group_end)();
  int (*finalize)(void* communicator);
  int (*destroy)(void* communicator);
  int (*abort)(void* communicator);
  int (*async_error)(void* communicator, int* result);
  const char* (*error_string)(int result);
};

}  // namespace moeferry
