// The hop between GPU nodes on NCCL's GPU-initiated networking: a kernel puts the parcels itself.

#include "core/text.hpp"
#include "net/gin_connection.hpp"
#include "net/gin_launch.hpp"
#include "net/hops.hpp"
#include "net/lanes.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// Made while its device is selected.
class GinHop final : public Hop {
 public:
  GinHop(const HopSetup& setup, GinLinks links, std::shared_ptr<gin::Connection> connection)
      : rank_(setup.mesh.rank()),
        device_(setup.device.index),
        links_(std::move(links)),
        connection_(std::move(connection)) {
    gin::load_kernel();
  }

  /// A graph may be replayed at any time. Its kernel either sees the halt, or has ended before NCCL's memory
  /// goes.
  ~GinHop() override {
    halt();
    error_of([this] { lanes_.drain(); });
  }

  void start(const Shipment& shipment, Stream on) override {
    const OnDevice on_device(device_);
    lanes_.start(shipment, on, [&](cudaStream_t stream) {
      gin::launch(connection_->port(), links_, shipment, stream, batch_size_);
    });
  }

  void finish(int lane, Stream stream) override {
    const OnDevice on_device(device_);
    lanes_.finish(lane, stream);
  }

  bool idle() override { return lanes_.idle(); }
  bool steered_by_device() const noexcept override { return true; }
  void halt() noexcept override { store_release(&connection_->port().monitor->halt, 1); }

  std::optional<Error> failure() override {
    const std::optional<Error> error = connection_->failure();
    if (!error) return std::nullopt;
    return SystemError(text("rank ", rank_, ": ", error->what()), {rank_});
  }

 private:
  int rank_;
  int device_;
  int batch_size_ = gin::batch_size();
  GinLinks links_;
  std::shared_ptr<gin::Connection> connection_;
  Lanes lanes_;
};

}  // namespace

std::shared_ptr<Hop> make_gin_hop(const HopSetup& setup) {
  const GinLinks links(setup.topology, setup.mesh.rank());
  const std::shared_ptr<gin::Connection> connection = gin::Connection::open(setup, links);
  std::shared_ptr<Hop> hop;
  setup.mesh.together([&] {
    const OnDevice on_device(setup.device.index);
    hop = std::make_shared<GinHop>(setup, links, connection);
  });
  return hop;
}

}  // namespace moeferry
