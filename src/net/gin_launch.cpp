#include "net/gin_launch.hpp"

#include <algorithm>
#include <cstdlib>

#include "memory/cuda_scopes.hpp"
#include "system/os.hpp"

namespace moeferry::gin {
namespace {

using Parcels = std::span<const Parcel>;

/// Both ends know a parcel's bound, so they agree on its stripes.
Route route_of(const Parcel& parcel, const GinLinks& links) {
  constexpr std::int64_t kStripeFromBytes = 64 << 10;
  const GinLinks::Link& link = links.to(parcel.peer);
  const auto narrow = [](int value) { return static_cast<std::int16_t>(value); };
  return {narrow(link.peer), narrow(link.here), narrow(link.there),
          narrow(parcel.bytes >= kStripeFromBytes ? links.stripes() : 1)};
}

template <class Use>
void in_batches(Parcels parcels, std::size_t size, const Use& use) {
  for (std::size_t first = 0; first < parcels.size(); first += size) {
    use(parcels.subspan(first, std::min(size, parcels.size() - first)));
  }
}

}  // namespace

void load_kernel() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel()), "load the GIN kernel");
}

int batch_size() {
  const std::string setting = environment("MOEFERRY_GIN_BATCH");
  if (setting.empty()) return kThreads;
  char* end = nullptr;
  const long size = std::strtol(setting.c_str(), &end, 10);
  if (*end != 0 || size < 1 || size > kThreads) {
    throw InvalidArgument(text("MOEFERRY_GIN_BATCH is \"", setting, "\"; it must be 1 to ", kThreads));
  }
  return static_cast<int>(size);
}

void launch(const Port& port, const GinLinks& links, const Shipment& shipment, cudaStream_t stream,
            int per_kernel) {
  // If a kernel both invites and awaits, they are the same parcels.
  const auto run = [&](Parcels invite, Parcels put, Parcels await) {
    Step step{.port = port,
              .first_context = shipment.lane * links.stripes(),
              .contexts = links.stripes(),
              .invitations = static_cast<int>(invite.size()),
              .puts = static_cast<int>(put.size()),
              .arrivals = static_cast<int>(await.size())};
    std::ranges::transform(invite.empty() ? await : invite, step.receives,
                           [&](const Parcel& parcel) { return route_of(parcel, links); });
    std::ranges::transform(put, step.sends, [&](const Parcel& parcel) {
      return Send{route_of(parcel, links), parcel.offset, parcel.peer_offset, parcel.bytes};
    });
    void* argument = &step;
    check_cuda(cudaLaunchKernel(kernel(), dim3(1), dim3(kThreads), &argument, 0, stream),
               "launch the GIN kernel");
  };
  if (std::max(std::ssize(shipment.sends), std::ssize(shipment.receives)) <= per_kernel) {
    run(shipment.receives, shipment.sends, shipment.receives);
    return;
  }
  // In this order no kernel waits for one that a peer has queued behind a waiting one.
  in_batches(shipment.receives, per_kernel, [&](Parcels batch) { run(batch, {}, {}); });
  in_batches(shipment.sends, per_kernel, [&](Parcels batch) { run({}, batch, {}); });
  in_batches(shipment.receives, per_kernel, [&](Parcels batch) { run({}, {}, batch); });
}

}  // namespace moeferry::gin
