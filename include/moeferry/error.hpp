#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace moeferry {

/// The values are those of `moeferry_status` in the C API.
enum class Status : int {
  kOk = 0,
  kInvalidArgument = 1,  ///< A rank passed a bad argument. The exchange stays usable.
  kMismatch = 2,         ///< Ranks disagree about a call. The exchange stays usable.
  kPeerTimeout = 3,      ///< A rank stayed silent past the deadline.
  kPeerLost = 4,         ///< A rank died or closed while it was still needed.
  kAborted = 5,          ///< A rank called abort(), or was interrupted.
  kSystem = 6,           ///< The operating system, CUDA or NCCL refused something.
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), status_(status), ranks_(std::move(ranks)) {}

  Status status() const noexcept { return status_; }
  /// The ranks at fault, ascending.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

  /// Throws this error as the class that belongs to its status.
  [[noreturn]] void raise() const;

 private:
  Status status_;
  std::vector<int> ranks_;
};

template <Status kStatus>
class ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& message, std::vector<int> ranks = {})
      : Error(kStatus, message, std::move(ranks)) {}
};

using InvalidArgument = ErrorOf<Status::kInvalidArgument>;
using Mismatch = ErrorOf<Status::kMismatch>;
using PeerTimeout = ErrorOf<Status::kPeerTimeout>;
using PeerLost = ErrorOf<Status::kPeerLost>;
using Aborted = ErrorOf<Status::kAborted>;
using SystemError = ErrorOf<Status::kSystem>;

}  // namespace moeferry
