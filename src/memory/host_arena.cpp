#include "memory/host_arena.hpp"

#include <memory>
#include <vector>

#include "group/mesh.hpp"
#include "memory/host_space.hpp"
#include "memory/region.hpp"

namespace moeferry {

Arenas map_host_arenas(Mesh& mesh, const Topology& topology, std::int64_t bytes, const SpaceMaker& stand_in) {
  const std::vector<int>& node = topology.ranks_of(topology.node_of(mesh.rank()));
  // Threads use the owner's mapping of each arena. That saves page tables, and lets ThreadSanitizer see races
  // between ranks.
  const auto region =
      std::make_shared<Region>(stand_in ? stand_in(mesh.size(), bytes) : make_host_space(mesh.size(), bytes),
                               mesh.rank(), mesh.hub() ? std::vector{mesh.rank()} : node);
  region->share(mesh);
  using Regions = std::vector<std::shared_ptr<void>>;
  const auto regions =
      std::make_shared<Regions>(mesh.hub() ? mesh.share_object(region, node) : Regions(mesh.size(), region));
  Arenas arenas{.base = std::vector<std::byte*>(mesh.size()), .mappings = regions, .region = region.get()};
  for (const int rank : node)
    arenas.base[rank] = static_cast<const Region*>((*regions)[rank].get())->space().place_of(rank);
  return arenas;
}

}  // namespace moeferry
