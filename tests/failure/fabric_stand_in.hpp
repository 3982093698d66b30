#pragma once

// Host memory that ranks share by plain bytes, as GPUs do by fabric handle.

#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "memory/host_space.hpp"
#include "system/os.hpp"

namespace moeferry::testing {

/// One rank's hardware, and what is wrong with it.
struct Fabric {
  std::string domain = "rack";  ///< Empty: none.
  bool has_channel = true;      ///< Without it, no memory can be allocated for the fabric.
  bool imports = true;
  bool drops_stores = false;
  std::int64_t most_bytes = INT64_MAX;  ///< Of an allocation for the fabric.
};

/// A handle names the exporter's descriptor under /proc, so it lasts only while the exporter holds the
/// memory.
class FabricSpace final : public AddressSpace {
 public:
  FabricSpace(Fabric fabric, int ranks, std::int64_t bytes)
      : fabric_(std::move(fabric)), host_(make_host_space(ranks, bytes)) {}

  std::string fabric_domain() override {
    if (fabric_.domain.empty()) throw SystemError("it has no domain");
    return fabric_.domain;
  }

  std::shared_ptr<Physical> allocate_shared(Sharing sharing) override {
    std::shared_ptr<Physical> memory = host_->allocate_shared(sharing);
    paths_.erase(memory.get());
    if (sharing == Sharing::kByDescriptor) return memory;
    if (!fabric_.has_channel) throw SystemError("it has no channel");
    if (place_bytes() > fabric_.most_bytes) throw SystemError("the fabric is full");
    const auto held = std::make_shared<std::pair<std::shared_ptr<Physical>, MemoryHandle>>(
        memory, host_->export_handle(*memory));
    paths_[memory.get()] = text("/proc/", getpid(), "/fd/", held->second.descriptor.get());
    return {held, memory.get()};
  }

  MemoryHandle export_handle(const Physical& memory) override {
    if (!paths_.contains(&memory)) return host_->export_handle(memory);
    return {.fabric = fabric_.domain + paths_.at(&memory)};
  }

  std::shared_ptr<Physical> import_handle(MemoryHandle handle, int owner) override {
    has_imported_ = !handle.descriptor;
    if (handle.descriptor) return host_->import_handle(std::move(handle), owner);
    if (!handle.fabric.starts_with(fabric_.domain + "/")) std::abort();
    if (!fabric_.imports) throw SystemError("the import is refused");
    UniqueFd file(open(handle.fabric.substr(fabric_.domain.size()).c_str(), O_RDWR | O_CLOEXEC));
    if (!file) throw_errno("import a fabric handle");
    return host_->import_handle({.descriptor = std::move(file)}, owner);
  }

  void store_as_worker(std::uint64_t* word, std::uint64_t value) override {
    if (!has_imported_ || !fabric_.drops_stores) host_->store_as_worker(word, value);
  }

  std::int64_t place_bytes() const noexcept override { return host_->place_bytes(); }
  std::int64_t granule() const noexcept override { return host_->granule(); }
  std::byte* place_of(int rank) const noexcept override { return host_->place_of(rank); }
  std::shared_ptr<Physical> allocate_private(std::int64_t bytes) override {
    return host_->allocate_private(bytes);
  }
  void fill(const Piece& piece, int rank, std::span<const ByteRange> copied) override {
    host_->fill(piece, rank, copied);
  }
  void map(int rank, std::span<const Piece> pieces) override { host_->map(rank, pieces); }
  void unmap(int rank) override { host_->unmap(rank); }
  void copy(void* to, const void* from, std::size_t bytes) override { host_->copy(to, from, bytes); }

 private:
  Fabric fabric_;
  std::shared_ptr<AddressSpace> host_;
  std::map<const Physical*, std::string> paths_;
  bool has_imported_ = false;  ///< The latest import was by fabric.
};

}  // namespace moeferry::testing
