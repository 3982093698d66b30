// Takes the place of gin_transport.cpp in a build that lacks NCCL's headers.

#include "net/transports.hpp"

namespace moeferry {

std::shared_ptr<NetTransport> make_gin_transport(const TransportSetup& setup) {
  // This pairs with the first step of a rank whose build has GIN.
  setup.mesh.together([] {
    throw InvalidArgument(
        "transport gin is missing, since moeferry was built without the headers of NCCL 2.30.4 or later; "
        "name "
        "their folder in the CMake variable MOEFERRY_NCCL_INCLUDE_DIR");
  });
  return nullptr;
}

}  // namespace moeferry
