// CUDA cannot tell a GPU's NVLink domain, so this asks NVML. That comes with the driver, but its header does
// not come with every toolkit.

#include "memory/cuda_domain.hpp"

#include <dlfcn.h>

#include <array>

#include "memory/cuda_driver.hpp"
#include "memory/cuda_scopes.hpp"
#include "system/wire.hpp"

namespace moeferry {
namespace {

/// NVML's nvmlGpuFabricInfo_t.
struct FabricInfo {
  static constexpr unsigned char kRegistered = 3;

  std::array<unsigned char, 16> cluster;
  int status;
  unsigned clique;
  unsigned char state;
};

template <class... Arguments>
void call_nvml(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw SystemError(text("libnvidia-ml.so.1 is missing, or lacks ", name));
  if (const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...); status != 0)
    throw SystemError(text(name, " failed with NVML's error ", status));
}

FabricInfo fabric_info_of(int device) {
  char bus_id[32] = {};
  check_cuda(cudaDeviceGetPCIBusId(bus_id, sizeof(bus_id), device), "describe the GPU");
  // NVML counts its users, and stays initialised for the life of the process.
  [[maybe_unused]] static const bool kInitialised = (call_nvml("nvmlInit_v2"), true);
  void* gpu = nullptr;
  call_nvml("nvmlDeviceGetHandleByPciBusId_v2", static_cast<const char*>(bus_id), &gpu);
  FabricInfo info{};
  call_nvml("nvmlDeviceGetGpuFabricInfo", gpu, &info);
  return info;
}

}  // namespace

std::string nvlink_domain_of(int device) {
  int supported = 0;
  if (CudaDriver::get().attribute(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, device) !=
          CUDA_SUCCESS ||
      supported == 0) {
    throw SystemError("its GPU has no fabric handles");
  }
  const FabricInfo info = fabric_info_of(device);
  // A board whose NVLink ends at its own switches has no cluster.
  if (info.state != FabricInfo::kRegistered || info.status != 0 || info.cluster == FabricInfo{}.cluster)
    throw SystemError("its GPU is in no NVLink domain that spans machines");
  return bytes_of(info.cluster) + bytes_of(info.clique);
}

}  // namespace moeferry
