#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <optional>

#include "moeferry/types.hpp"

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "the C exchange API needs DLPack 1.3");

namespace moeferry::python {

/// Indexed by DType.
inline constexpr auto kDlpackTypes = std::to_array<DLDataType>({
    {kDLBfloat, 16, 1},
    {kDLFloat, 16, 1},
    {kDLFloat, 32, 1},
    {kDLFloat8_e4m3fn, 8, 1},
    {kDLFloat8_e5m2, 8, 1},
    {kDLFloat8_e8m0fnu, 8, 1},
    {kDLFloat4_e2m1fn, 4, 2},
    {kDLUInt, 8, 1},
    {kDLInt, 8, 1},
    {kDLInt, 32, 1},
    {kDLInt, 64, 1},
});

inline std::optional<DType> from_dlpack(DLDataType type) {
  for (std::size_t i = 0; i < kDlpackTypes.size(); ++i) {
    const DLDataType& known = kDlpackTypes[i];
    if (known.code == type.code && known.bits == type.bits && known.lanes == type.lanes) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

inline std::optional<Device> from_dlpack(DLDevice device) {
  if (device.device_type == kDLCUDA) return Device{DeviceKind::kCuda, device.device_id};
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device{};
  return std::nullopt;
}

inline DLDevice to_dlpack(Device device) {
  return device.kind == DeviceKind::kCuda ? DLDevice{kDLCUDA, device.index} : DLDevice{kDLCPU, 0};
}

}  // namespace moeferry::python
