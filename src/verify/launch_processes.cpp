// The pool talks to each worker over a socket, and is the hub of their all-gathers.

#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <optional>
#include <sstream>

#include "verify/failure.hpp"
#include "verify/launch.hpp"

namespace moeferry::verify {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kWorkerFlag = "--serve-rank";
constexpr int kWorkerSocket = 100;

enum class Kind : std::uint32_t { kJob, kGather, kCancel, kDone };

struct Message {
  Kind kind;
  std::string body;
};

struct Header {
  Kind kind;
  std::uint32_t size;
};

// A peer that has gone shows in the next receive.
void send_message(int socket, Kind kind, const std::string& body) {
  const Header header{kind, static_cast<std::uint32_t>(body.size())};
  const std::string bytes = std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t sent = send(socket, bytes.data() + done, bytes.size() - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    done += std::max<ssize_t>(sent, 0);
  }
}

bool receive_bytes(int socket, void* to, std::size_t size, Clock::time_point deadline) {
  for (std::size_t done = 0; done < size;) {
    pollfd waiting{socket, POLLIN, 0};
    if (poll(&waiting, 1, 100) <= 0) {
      if (Clock::now() > deadline) return false;
      continue;
    }
    const ssize_t got = recv(socket, static_cast<char*>(to) + done, size - done, 0);
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

std::optional<Message> receive_message(int socket, Clock::time_point deadline = Clock::time_point::max()) {
  Header header{};
  if (!receive_bytes(socket, &header, sizeof header, deadline)) return {};
  Message message{header.kind, std::string(header.size, '\0')};
  if (!receive_bytes(socket, message.body.data(), header.size, deadline)) return {};
  return message;
}

void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  send_message(kWorkerSocket, Kind::kGather, {reinterpret_cast<const char*>(mine.data()), mine.size()});
  const auto reply = receive_message(kWorkerSocket);
  if (!reply || reply->kind != Kind::kGather) throw Cancelled();
  require_equal(reply->body.size(), all.size(), "the size of an all-gather");
  std::ranges::copy(std::as_bytes(std::span(reply->body)), all.begin());
}

}  // namespace

void ProcessPool::start_worker() {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    throw SystemError(text("socketpair: ", std::strerror(errno)));
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, sockets[1], kWorkerSocket);
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string flag = kWorkerFlag;
  char* const arguments[] = {program.data(), flag.data(), nullptr};
  pid_t pid = 0;
  const int status = posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(sockets[1]);
  if (status != 0) {
    close(sockets[0]);
    throw SystemError(text("starting ", program, ": ", std::strerror(status)));
  }
  workers_.push_back({pid, sockets[0]});
}

std::string ProcessPool::run(const std::string& job, int ranks, DeviceKind device,
                             std::chrono::seconds limit) {
  while (std::ssize(workers_) < ranks) start_worker();
  const Clock::time_point deadline = Clock::now() + limit;
  std::vector<int> running;
  for (int rank = 0; rank < ranks; ++rank) {
    send_message(workers_[rank].socket, Kind::kJob,
                 text(job, ' ', rank, ' ', ranks, ' ', static_cast<int>(device)));
    running.push_back(rank);
  }
  std::string failures;
  while (!running.empty()) {
    std::vector<int> gathering;
    std::string gathered;
    for (const int rank : running) {
      const auto message = receive_message(workers_[rank].socket, deadline);
      if (!message) {
        failures += text("rank ", rank, Clock::now() > deadline ? ": timed out\n" : ": died\n");
        kill(workers_[rank].pid, SIGKILL);
      } else if (message->kind == Kind::kDone) {
        failures += message->body;
      } else {
        gathering.push_back(rank);
        gathered += message->body;
      }
    }
    const bool complete = std::ssize(gathering) == ranks;
    if (!complete && !gathering.empty() && failures.empty()) failures = "a rank left before the others\n";
    for (const int rank : gathering) {
      send_message(workers_[rank].socket, complete ? Kind::kGather : Kind::kCancel, gathered);
    }
    running = gathering;
  }
  return failures.empty() ? failures : failures + stop();
}

std::string ProcessPool::stop() {
  for (const Worker& worker : workers_) close(worker.socket);
  std::string failures;
  for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
    int status = 0;
    waitpid(workers_[rank].pid, &status, 0);
    if (WIFSIGNALED(status)) failures += text("rank ", rank, ": ended by signal ", WTERMSIG(status), '\n');
    if (WIFEXITED(status) && status != 0)
      failures += text("rank ", rank, ": exit status ", WEXITSTATUS(status), '\n');
  }
  workers_.clear();
  return failures;
}

bool serve_if_worker(int argc, char** argv,
                     const std::function<std::string(const std::string&, Seat)>& run_job) {
  if (argc != 2 || std::strcmp(argv[1], kWorkerFlag) != 0) return false;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // CUDA's defaults. MPS has too few queues for what ranks as threads need in every process.
  unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
  unsetenv("CUDA_MODULE_LOADING");
  while (const auto message = receive_message(kWorkerSocket)) {
    std::string job;
    int rank = 0;
    int ranks = 0;
    int device = 0;
    std::istringstream(message->body) >> job >> rank >> ranks >> device;
    Seat seat{Group(rank, ranks, all_gather), static_cast<DeviceKind>(device), true,
              [] { all_gather({}, {}); }};
    seat.all_gather = all_gather;
    send_message(kWorkerSocket, Kind::kDone, run_job(job, std::move(seat)));
  }
  return true;
}

}  // namespace moeferry::verify
