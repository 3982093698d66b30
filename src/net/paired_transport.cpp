#include "net/paired_transport.hpp"

#include <array>
#include <utility>

namespace moeferry {
namespace {

class PairedTransport final : public NetTransport {
 public:
  PairedTransport(std::shared_ptr<NetTransport> gin, std::shared_ptr<NetTransport> nccl)
      : gin_(std::move(gin)), nccl_(std::move(nccl)) {}

  void start(const ChunkBatch& batch, Stream stream) override {
    counted_[batch.parity] = batch.counted;
    path_of(batch.parity).start(batch, stream);
  }

  void finish(int parity, Stream stream) override { path_of(parity).finish(parity, stream); }

  bool idle() override { return gin_->idle() && nccl_->idle(); }
  /// So the host waits only where the caller needs the counts, and not again in that routing's combines.
  bool steered_by_device() const noexcept override { return true; }

  Puts puts() const noexcept override { return gin_->puts(); }
  void flush_puts() override { gin_->flush_puts(); }

  void halt() noexcept override {
    gin_->halt();
    nccl_->halt();
  }

  std::optional<Error> failure() override {
    const std::optional<Error> error = gin_->failure();
    return error ? error : nccl_->failure();
  }

 private:
  NetTransport& path_of(int parity) const { return counted_[parity] ? *nccl_ : *gin_; }

  std::shared_ptr<NetTransport> gin_;
  /// Destroyed first: GIN's teardown may wait for the device, and so for a transfer that only NCCL's can end.
  std::shared_ptr<NetTransport> nccl_;
  std::array<bool, 2> counted_{};
};

}  // namespace

std::shared_ptr<NetTransport> pair_transports(std::shared_ptr<NetTransport> gin,
                                              std::shared_ptr<NetTransport> nccl) {
  return std::make_shared<PairedTransport>(std::move(gin), std::move(nccl));
}

}  // namespace moeferry
