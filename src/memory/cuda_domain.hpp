#pragma once

#include <string>

namespace moeferry {

/// Bytes that are equal for GPUs that NVLink joins, also across machines. Throws SystemError if `device` is
/// in no such domain, or has no fabric handles.
std::string nvlink_domain_of(int device);

}  // namespace moeferry
