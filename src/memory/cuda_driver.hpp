#pragma once

#include <cuda.h>

namespace moeferry {

/// The parts of the driver API that the runtime lacks. They are looked up, not linked, so that the library
/// loads on a machine without a driver.
struct CudaDriver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuDevicePrimaryCtxGetState) context_state;
  decltype(&cuDeviceGetAttribute) attribute;
  decltype(&cuMemGetAllocationGranularity) granularity;
  decltype(&cuMemCreate) create;
  decltype(&cuMemRelease) release;
  decltype(&cuMemExportToShareableHandle) export_handle;
  decltype(&cuMemImportFromShareableHandle) import_handle;
  decltype(&cuMemAddressReserve) reserve;
  decltype(&cuMemAddressFree) unreserve;
  decltype(&cuMemMap) map;
  decltype(&cuMemUnmap) unmap;
  decltype(&cuMemSetAccess) set_access;

  /// Throws SystemError if there is no driver.
  static const CudaDriver& get();
  void check(CUresult status, const char* doing) const;
};

}  // namespace moeferry
