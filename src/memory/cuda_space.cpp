#include "memory/cuda_space.hpp"

#include <utility>

#include "memory/cuda_domain.hpp"
#include "memory/cuda_mapping.hpp"
#include "memory/cuda_probe_kernel.hpp"
#include "memory/cuda_scopes.hpp"

namespace moeferry {
namespace {

const Allocation& allocation_of(const Physical& memory) { return dynamic_cast<const Allocation&>(memory); }

/// Constructed under an InContext of its device.
class CudaSpace final : public AddressSpace {
 public:
  CudaSpace(int device, int ranks, std::int64_t place_bytes, bool for_network)
      : device_(device),
        bytes_(place_bytes),
        granule_(static_cast<std::int64_t>(granule_of(device))),
        for_network_(for_network),
        mappings_(device, place_bytes, ranks) {}

  std::int64_t place_bytes() const noexcept override { return bytes_; }
  std::int64_t granule() const noexcept override { return granule_; }
  std::byte* place_of(int rank) const noexcept override { return mappings_.place_of(rank); }

  std::string fabric_domain() override { return nvlink_domain_of(device_); }

  std::shared_ptr<Physical> allocate_shared(Sharing sharing) override {
    return make(device_, bytes_, sharing, for_network_);
  }

  MemoryHandle export_handle(const Physical& memory) override {
    const InContext in_context(device_);
    return allocation_of(memory).exported();
  }

  std::shared_ptr<Physical> import_handle(MemoryHandle handle, int /*owner*/) override {
    return make(handle);
  }

  std::shared_ptr<Physical> allocate_private(std::int64_t bytes) override {
    // Old drivers, and containers without access to NUMA, offer no host memory through this API.
    return first_that_works(bytes, Allocation::Where::kHost, Allocation::Where::kDevice);
  }

  void fill(const Piece& piece, int rank, std::span<const ByteRange> copied) override {
    const InContext in_context(device_);
    const auto bytes = static_cast<std::size_t>(piece.range.size());
    Mappings window(device_, bytes, 1);
    std::byte* to = window.map(0, allocation_of(*piece.memory));
    const SideStream stream;
    cudaError_t status = cudaSuccess;
    // Nothing that lies in private memory is read before it has been written.
    if (!allocation_of(*piece.memory).is_private()) status = cudaMemsetAsync(to, 0, bytes, stream.get());
    for (const ByteRange& range : copied) {
      if (status != cudaSuccess) break;
      status = cudaMemcpyAsync(to + (range.begin - piece.range.begin), place_of(rank) + range.begin,
                               range.size(), cudaMemcpyDefault, stream.get());
    }
    // The window must outlast all that was queued, so an error is thrown only after the wait.
    stream.wait("fill an arena");
    check_cuda(status, "fill an arena");
  }

  void map(int rank, std::span<const Piece> pieces) override {
    const InContext in_context(device_);
    mappings_.unmap(rank);
    std::int64_t end = 0;
    for (const Piece& piece : pieces) {
      map_scratch(rank, {end, piece.range.begin});
      mappings_.map(rank, piece.range, allocation_of(*piece.memory));
      end = piece.range.end;
    }
    map_scratch(rank, {end, bytes_});
  }

  void unmap(int rank) override {
    const InContext in_context(device_);
    mappings_.unmap(rank);
  }

  void reserve_scratch() override {
    if (!scratch_)
      scratch_ = first_that_works(granule_, Allocation::Where::kDevice, Allocation::Where::kHost);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const InContext in_context(device_);
    const SideStream stream;
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), "copy a word");
    stream.wait("copy a word");
  }

  void store_as_worker(std::uint64_t* word, std::uint64_t value) override {
    const InContext in_context(device_);
    const SideStream stream;
    check_cuda(queue_flag_store(word, value, stream.get()), "store to a peer");
    stream.wait("store to a peer");
  }

  void await_users() override {
    const InContext in_context(device_);
    check_cuda(wait_for_device(), "finish its work");
  }

 private:
  template <class... Arguments>
  std::shared_ptr<Allocation> make(const Arguments&... arguments) const {
    const InContext in_context(device_);
    return owned_on(device_, new Allocation(arguments...));
  }

  std::shared_ptr<Allocation> first_that_works(std::int64_t bytes, Allocation::Where best,
                                               Allocation::Where other) const {
    try {
      const InContext in_context(device_);
      const std::shared_ptr<Allocation> memory = make(device_, bytes, best);
      Mappings(device_, bytes, 1).map(0, *memory);
      return memory;
    } catch (const SystemError&) {
      return make(device_, bytes, other);
    }
  }

  /// Every granule of scratch is the same physical page.
  void map_scratch(int rank, ByteRange range) {
    for (std::int64_t at = range.begin; at < range.end; at += granule_) {
      reserve_scratch();
      mappings_.map(rank, {at, at + granule_}, *scratch_);
    }
  }

  int device_;
  std::int64_t bytes_;
  std::int64_t granule_;
  bool for_network_;
  std::shared_ptr<Allocation> scratch_;
  Mappings mappings_;
};

/// Unlike cudaFree, unmapping does not wait for kernels that still read a view. So wait for the device first.
void unmap_when_idle(const CudaSpace* space) {
  const cudaError_t status = wait_for_device();
  log_cuda(status, "finish its work, so an arena stays mapped");
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) delete space;
}

}  // namespace

std::shared_ptr<AddressSpace> make_cuda_space(int device, int ranks, std::int64_t place_bytes, SpaceUse use) {
  const InContext in_context(device);
  auto* space = new CudaSpace(device, ranks, place_bytes, use == SpaceUse::kNetwork);
  return use == SpaceUse::kProbe ? owned_on(device, space) : owned_on(device, space, unmap_when_idle);
}

}  // namespace moeferry
