#include "memory/cuda_probe.hpp"

#include <algorithm>
#include <optional>

#include "memory/cuda_mapping.hpp"
#include "memory/cuda_scopes.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

void check_device(int device) {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "count the GPUs");
  if (device < 0 || device >= count) {
    throw InvalidArgument(text("the device is cuda:", device, ", but this process sees ", count, " GPUs"));
  }
  int major = 0;
  int minor = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "describe the GPU");
  check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "describe the GPU");
  if (major < 8) {
    throw InvalidArgument(
        text("cuda:", device, " has compute capability ", major, ".", minor, "; 8.0 or later is needed"));
  }
}

void copy_word(void* to, const void* from) {
  const SideStream stream;
  check_cuda(cudaMemcpyAsync(to, from, sizeof(std::uint64_t), cudaMemcpyDefault, stream.get()),
             "copy a word");
  stream.wait("copy a word");
}

/// A letter for each rank, then the obstacle.
std::string try_peers(const Mesh& mesh, Mappings& mappings, std::byte* own_page,
                      const std::vector<UniqueFd>& pages) {
  std::string found(mesh.size(), 'n');
  found[mesh.rank()] = 'y';
  for (int peer = 0; peer < mesh.size(); ++peer) {
    if (peer == mesh.rank() || !pages[peer]) continue;
    const std::optional<Error> error = error_of([&] {
      std::uint64_t mark = 0;
      // By way of this GPU, since the host could read the page without any peer access.
      copy_word(own_page + sizeof(mark), mappings.map(peer, Allocation(pages[peer])));
      copy_word(&mark, own_page + sizeof(mark));
      if (mark != mesh.id() + peer) throw SystemError("a peer's memory can be mapped, but reads back wrong");
      found[peer] = 'y';
    });
    if (error && std::ssize(found) == mesh.size()) found += error->what();
  }
  return found;
}

}  // namespace

std::vector<Reach> probe_gpus(Mesh& mesh, int device) {
  std::optional<InContext> in_context;
  std::size_t page_bytes = 0;
  mesh.together([&] {
    check_device(device);
    in_context.emplace(device);
    page_bytes = granule_of(device);
  });
  page_bytes = std::ranges::max(mesh.all_gather(page_bytes));

  std::optional<Mappings> mappings;
  std::byte* own_page = nullptr;
  UniqueFd mine;
  mesh.together([&] {
    const Allocation page(device, page_bytes, false);
    const std::uint64_t mark = mesh.id() + mesh.rank();
    own_page = mappings.emplace(device, page_bytes, mesh.size()).map(mesh.rank(), page);
    copy_word(own_page, &mark);
    mine = page.exported();
  });
  const Topology machines(mesh.machines());
  const std::vector<UniqueFd> pages =
      mesh.share(mine.get(), machines.ranks_of(machines.node_of(mesh.rank())));

  std::vector<Reach> all;
  for (const std::string& found : mesh.all_gather_bytes(try_peers(mesh, *mappings, own_page, pages))) {
    if (std::ssize(found) < mesh.size()) mesh.fail_malformed(static_cast<int>(all.size()));
    Reach& reach = all.emplace_back(Reach{{}, found.substr(mesh.size())});
    for (int peer = 0; peer < mesh.size(); ++peer) reach.maps.push_back(found[peer] == 'y');
  }
  return all;
}

}  // namespace moeferry
