#pragma once

#include <csignal>
#include <cstdlib>
#include <functional>
#include <string>

#include "job.hpp"
#include "networks/gloo_network.hpp"

namespace moeferry::testing {

/// As Member::group(), with connections of real Gloo that this rank accepts on `address`.
inline Group group_with_gloo(const Member& me, const Ranks& ranks = {},
                             std::function<void()> after_posting = {},
                             const std::string& address = "127.0.0.1") {
  // Gloo writes to the sockets of dead peers without MSG_NOSIGNAL.
  std::signal(SIGPIPE, SIG_IGN);
  Group group = me.group(ranks, std::move(after_posting));
  group.set_network(verify::gloo_network(group.rank(), group.size(), me.all_gather(ranks), address));
  me.meet(ranks);
  return group;
}

/// Ranks of one GPU can share a communicator only if NCCL takes them for different hosts.
inline void pose_as_a_host(const Member& me) {
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(me.rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

}  // namespace moeferry::testing
