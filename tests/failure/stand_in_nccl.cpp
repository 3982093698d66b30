#include "stand_in_nccl.hpp"

#include <algorithm>
#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kSuccess = 0;
constexpr int kInternalError = 3;
constexpr int kInProgress = 7;

thread_local int group_depth = 0;
thread_local std::vector<std::function<int()>> group_jobs;

int submit(std::function<int()> job) {
  ncclGroupStart();
  group_jobs.push_back(std::move(job));
  return ncclGroupEnd();
}

int wait_at_barrier(StandInComm& comm) {
  while (*comm.missing > 0 && !comm.aborted) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const int result = comm.aborted ? kInternalError : comm.result;
  comm.finalizing = false;
  return result;
}

int free_communicator(StandInComm& comm) {
  if (comm.finalizing || (comm.async_state == kInProgress && !comm.aborted)) comm.misused = true;
  ++comm.times_freed;
  return kSuccess;
}

}  // namespace

int ncclGroupStart() {
  ++group_depth;
  return kSuccess;
}

int ncclGroupEnd() {
  if (--group_depth > 0) return kSuccess;
  std::vector<std::future<int>> running;
  for (std::function<int()>& job : std::exchange(group_jobs, {})) {
    running.push_back(std::async(std::launch::async, std::move(job)));
  }
  int result = kSuccess;
  for (std::future<int>& job : running) result = std::max(result, job.get());
  return result;
}

int ncclCommFinalize(StandInComm* comm) {
  if (comm->finalize_called.exchange(true)) comm->misused = true;
  return submit([comm] {
    comm->finalizing = comm->blocking;
    comm->async_state = comm->blocking ? kSuccess : kInProgress;
    --*comm->missing;
    return comm->blocking ? wait_at_barrier(*comm) : kInProgress;
  });
}

int ncclCommDestroy(StandInComm* comm) {
  if (!comm->finalize_called) comm->misused = true;
  return submit([comm] { return free_communicator(*comm); });
}

int ncclCommAbort(StandInComm* comm) {
  comm->aborted = true;
  return submit([comm] { return free_communicator(*comm); });
}

int ncclCommGetAsyncError(StandInComm* comm, int* state) {
  if (comm->times_freed > 0) comm->misused = true;
  if (comm->async_state == kInProgress && *comm->missing == 0) comm->async_state = comm->result;
  *state = comm->async_state;
  return kSuccess;
}

const char* ncclGetErrorString(int) { return "the stand-in's error"; }
