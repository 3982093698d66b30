#include "memory/cuda_arena.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "memory/cuda_mapping.hpp"
#include "memory/cuda_scopes.hpp"
#include "memory/cuda_space.hpp"
#include "memory/region.hpp"

namespace moeferry {
namespace {

struct Gpu {
  cudaUUID_t uuid;
  std::size_t granule;
  std::int64_t process;
};

Gpu describe(int device) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device), "describe the GPU");
  return {properties.uuid, granule_of(device), getpid()};
}

}  // namespace

Arenas map_cuda_arenas(Mesh& mesh, const Topology& topology, int device, std::int64_t bytes) {
  std::optional<InContext> in_context;
  Gpu own_gpu{};
  mesh.together([&] {
    in_context.emplace(device);
    own_gpu = describe(device);
  });
  const std::vector<Gpu> gpus = mesh.all_gather(own_gpu);
  const std::int64_t stride =
      round_up(bytes, static_cast<std::int64_t>(std::ranges::max(gpus, {}, &Gpu::granule).granule));

  const std::vector<int>& node = topology.ranks_of(topology.node_of(mesh.rank()));
  std::shared_ptr<Region> region;
  mesh.together([&] {
    region =
        std::make_shared<Region>(make_cuda_space(device, mesh.size(), stride,
                                                 topology.nodes() > 1 ? SpaceUse::kNetwork : SpaceUse::kNode),
                                 mesh.rank(), node);
  });
  region->share(mesh);

  Arenas arenas{std::vector<std::byte*>(mesh.size()), stride, region, region.get()};
  for (const int rank : node) arenas.base[rank] = region->space().place_of(rank);
  const auto is_own = [&](const Gpu& gpu) {
    return std::memcmp(&gpu.uuid, &own_gpu.uuid, sizeof(gpu.uuid)) == 0;
  };
  arenas.ranks_on_device = static_cast<int>(std::ranges::count_if(gpus, is_own));
  arenas.shares_context = std::ranges::count_if(gpus, [&](const Gpu& gpu) {
                            return is_own(gpu) && gpu.process == own_gpu.process;
                          }) > 1;
  return arenas;
}

}  // namespace moeferry
