#pragma once

// The sockets of the control channel between nodes. None of them blocks.

#include <cstdint>
#include <optional>

#include "group/addresses.hpp"
#include "system/unique_fd.hpp"

namespace moeferry {

struct TcpListener {
  UniqueFd socket;
  std::uint16_t port = 0;
};

/// On a free port of every interface, for IPv4 and, where the kernel has it, IPv6.
TcpListener listen_on_tcp(int backlog);
/// Makes small messages leave at once, and keeps firewalls from forgetting a connection that idles for days.
void tune_tcp(const UniqueFd& socket);

/// A connection in the making. Its socket becomes writable when there is an outcome.
class TcpAttempt {
 public:
  TcpAttempt(const IpAddress& address, std::uint16_t port);

  /// 0 if connected, else the errno of the failure.
  std::optional<int> outcome();

  UniqueFd socket;

 private:
  std::optional<int> outcome_;
};

}  // namespace moeferry
