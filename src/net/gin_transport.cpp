// The transport between GPU nodes on NCCL's GPU-initiated networking: a kernel puts the chunks itself.

#include "core/text.hpp"
#include "net/gin_connection.hpp"
#include "net/gin_launch.hpp"
#include "net/gin_trips.hpp"
#include "net/transfer_stream.hpp"
#include "net/transports.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// Construct it while its device is selected.
class GinTransport final : public NetTransport {
 public:
  GinTransport(const TransportSetup& setup, GinLinks links, std::shared_ptr<gin::Connection> connection)
      : rank_(setup.mesh.rank()),
        links_(std::move(links)),
        connection_(std::move(connection)),
        transfer_stream_(setup.device.index),
        trips_(setup.device.index, connection_->port(), links_),
        outlives_peers_(setup.maskable && !connection_->has_proxy()) {
    gin::load_kernel();
  }

  /// A graph may replay the kernel while NCCL's memory is freed. So halt, then drain: each kernel either sees
  /// the halt or has ended by then.
  ~GinTransport() override {
    halt();
    error_of([this] { transfer_stream_.drain(); });
  }

  void start(const ChunkBatch& batch, Stream on) override {
    transfer_stream_.start(batch, on, [&](cudaStream_t stream) {
      gin::launch(connection_->port(), links_, batch, stream, chunks_per_launch_);
    });
  }

  void finish(int parity, Stream stream) override { transfer_stream_.finish(parity, stream); }

  bool idle() override { return transfer_stream_.idle(); }
  bool steered_by_device() const noexcept override { return true; }
  Puts puts() const noexcept override { return links_.has_trips() ? trips_.puts() : Puts{}; }
  void flush_puts() override { trips_.flush(); }
  void halt() noexcept override { store_release(&connection_->port().monitor->halt, 1); }

  std::optional<Error> failure() override {
    const std::optional<Error> error = connection_->failure();
    if (!error || outlives_peers_) return std::nullopt;
    return SystemError(text("rank ", rank_, ": ", error->what()), {rank_});
  }

 private:
  int rank_;
  int chunks_per_launch_ = gin::chunks_per_launch();
  GinLinks links_;
  std::shared_ptr<gin::Connection> connection_;
  TransferStream transfer_stream_;
  gin::TripPort trips_;
  /// An error then concerns only the link to a rank that will be masked. NCCL's proxy stops at its first.
  bool outlives_peers_;
};

}  // namespace

void require_gin(const NetSetup& setup, NcclCommunicator* plain) {
  gin::Connection::require_offer(setup, plain);
}

std::shared_ptr<NetTransport> make_gin_transport(const TransportSetup& setup) {
  const GinLinks links(setup.topology, setup.mesh.rank(), setup.maskable);
  const std::shared_ptr<gin::Connection> connection = gin::Connection::open(setup, links);
  std::shared_ptr<NetTransport> net;
  setup.mesh.together([&] {
    const OnDevice on_device(setup.device.index);
    net = std::make_shared<GinTransport>(setup, links, connection);
  });
  return net;
}

}  // namespace moeferry
