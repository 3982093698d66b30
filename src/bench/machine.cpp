#include "bench/machine.hpp"

#include "moeferry/exchange.hpp"
#include "verify/failure.hpp"
#include "verify/queue.hpp"

namespace moeferry::bench {

Machine find_machine(const std::string& device) {
  verify::prepare_cuda_environment();
  const int gpus = device == "cpu" ? 0 : cuda_device_count();
  if (device == "cuda" && gpus == 0) {
    throw InvalidArgument(built_with_cuda() ? "--device cuda: no GPU or no CUDA driver was found"
                                            : "--device cuda: this program was built without CUDA");
  }
  const DeviceKind kind = gpus > 0 ? DeviceKind::kCuda : DeviceKind::kCpu;
  const auto queue = verify::make_queue({kind, 0});
  return {kind, gpus, queue->processors(),
          gpus > 0 ? verify::text(gpus, " x ", queue->name(), ", ", queue->processors(), " SMs")
                   : verify::text(queue->name(), ", ", queue->processors(), " hardware threads")};
}

}  // namespace moeferry::bench
