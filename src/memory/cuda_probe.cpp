#include "memory/cuda_probe.hpp"

#include <algorithm>

#include "memory/cuda_mapping.hpp"
#include "memory/cuda_scopes.hpp"
#include "memory/cuda_space.hpp"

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

}  // namespace

std::shared_ptr<AddressSpace> make_cuda_probe_space(Mesh& mesh, int device) {
  std::int64_t page_bytes = 0;
  mesh.together([&] {
    check_device(device);
    const InContext in_context(device);
    page_bytes = static_cast<std::int64_t>(granule_of(device));
  });
  page_bytes = std::ranges::max(mesh.all_gather(page_bytes));
  std::shared_ptr<AddressSpace> space;
  mesh.together([&] { space = make_cuda_space(device, mesh.size(), page_bytes, SpaceUse::kProbe); });
  return space;
}

}  // namespace moeferry
