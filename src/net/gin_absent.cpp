// Takes the place of gin_transport.cpp in a build that lacks NCCL's headers.

#include "net/transports.hpp"

namespace moeferry {

void require_gin(const NetSetup& setup, NcclCommunicator* /*plain*/) {
  setup.mesh.together([] {
    throw InvalidArgument(
        "transport gin is missing, since moeferry was built without the headers of NCCL 2.30.4 or later; "
        "name their folder in the CMake variable MOEFERRY_NCCL_INCLUDE_DIR");
  });
}

std::shared_ptr<NetTransport> make_gin_transport(const TransportSetup& setup) {
  require_gin(setup, nullptr);
  return nullptr;
}

}  // namespace moeferry
