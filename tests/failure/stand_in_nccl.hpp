#pragma once

// A library with NCCL's teardown calls and its barrier: finalizing a communicator waits for all its ranks,
// which here are threads. A call inside a group is only queued, and the group's end runs each on its own
// thread.

#include <atomic>

struct StandInComm {
  /// Shared by the communicator's ranks: how many have yet to reach the barrier.
  std::atomic<int>* missing;
  bool blocking = true;
  /// What its finalize ends with.
  int result = 0;

  std::atomic<bool> finalizing{false};
  std::atomic<int> async_state{0};
  std::atomic<bool> aborted{false};
  std::atomic<int> times_freed{0};
  /// It was finalized twice, or used or freed at a time when real NCCL would have crashed.
  std::atomic<bool> misused{false};
  std::atomic<bool> finalize_called{false};
};

extern "C" {
int ncclGroupStart();
int ncclGroupEnd();
int ncclCommFinalize(StandInComm* comm);
int ncclCommDestroy(StandInComm* comm);
int ncclCommAbort(StandInComm* comm);
int ncclCommGetAsyncError(StandInComm* comm, int* state);
const char* ncclGetErrorString(int result);
}
