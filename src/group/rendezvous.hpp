#pragma once

#include <memory>
#include <string>
#include <vector>

#include "group/endpoint.hpp"
#include "group/mesh.hpp"
#include "moeferry/group.hpp"

namespace moeferry {

/// The first message on a link, in both directions.
struct Hello {
  Token receivers_secret;
  std::uint64_t mesh_id;
  std::int64_t sender;
};

/// Collective. Calls the group's all-gather once, then links every pair of ranks. `node` is Options::node.
std::unique_ptr<Mesh> connect_mesh(const Group& group, const WaitLimits& limits,
                                   const std::string& node = {});

/// Links ranks that have each other's cards already. `cards[rank]` is `endpoint`'s.
std::unique_ptr<Mesh> connect_mesh(int rank, Endpoint& endpoint, const std::vector<Card>& cards,
                                   const WaitLimits& limits, std::shared_ptr<ThreadHub> hub);

std::uint64_t mesh_id_of(const std::vector<Card>& cards);

}  // namespace moeferry
