#include "memory/host_space.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "system/close_on_fork.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// These seals keep a peer from truncating an arena, which would kill its readers with SIGBUS.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct MemoryFile final : Physical {
  explicit MemoryFile(UniqueFd file) : fd(std::move(file)) {}

  UniqueFd fd;
};

int descriptor_of(const Physical& memory) { return dynamic_cast<const MemoryFile&>(memory).fd.get(); }

std::shared_ptr<Physical> create_file(std::int64_t bytes) {
  UniqueFd fd([] { return memfd_create("moeferry-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!fd) throw_errno("create shared memory");
  if (ftruncate(fd.get(), bytes) != 0) throw_errno(text("size an arena of ", bytes, " bytes"));
  if (fcntl(fd.get(), F_ADD_SEALS, kSeals) != 0) throw_errno("seal an arena");
  return std::make_shared<MemoryFile>(std::move(fd));
}

std::span<std::byte> reserve_place(std::size_t bytes) {
  CloseOnFork list;
  void* base = mmap(nullptr, bytes, PROT_NONE, kAnonymous, -1, 0);
  if (base == MAP_FAILED) throw_errno(text("map an arena of ", bytes, " bytes"));
  const std::span place(static_cast<std::byte*>(base), bytes);
  list.add(place);
  return place;
}

void release_place(std::span<std::byte> place) {
  {
    // Unmapping a large arena takes too long to do while fork() is held up. So MADV_DONTFORK keeps the
    // mapping from any child that is forked between here and munmap().
    CloseOnFork list;
    list.remove(place);
    madvise(place.data(), place.size(), MADV_DONTFORK);
  }
  munmap(place.data(), place.size());
}

class HostSpace final : public AddressSpace {
 public:
  HostSpace(int ranks, std::int64_t place_bytes) : bytes_(place_bytes), places_(ranks) {}
  HostSpace(const HostSpace&) = delete;
  HostSpace& operator=(const HostSpace&) = delete;
  ~HostSpace() override {
    for (const std::span<std::byte> place : places_) {
      if (!place.empty()) release_place(place);
    }
  }

  std::int64_t place_bytes() const noexcept override { return bytes_; }
  /// A piece takes a descriptor, but only the pages that are used. So a coarse granule is the cheaper.
  std::int64_t granule() const noexcept override { return 2 << 20; }
  std::byte* place_of(int rank) const noexcept override { return places_[rank].data(); }

  std::string fabric_domain() override { throw SystemError("the host's memory has no fabric handles"); }

  std::shared_ptr<Physical> allocate_shared(Sharing /*sharing*/) override { return create_file(bytes_); }
  std::shared_ptr<Physical> allocate_private(std::int64_t bytes) override { return create_file(bytes); }

  MemoryHandle export_handle(const Physical& memory) override {
    UniqueFd duplicate([&] { return fcntl(descriptor_of(memory), F_DUPFD_CLOEXEC, 0); });
    if (!duplicate) throw_errno("duplicate a descriptor");
    return {.descriptor = std::move(duplicate)};
  }

  std::shared_ptr<Physical> import_handle(MemoryHandle handle, int owner) override {
    UniqueFd descriptor = std::move(handle.descriptor);
    const int seals = fcntl(descriptor.get(), F_GET_SEALS);
    if (seals < 0 || (seals & kSeals) != kSeals) {
      throw SystemError(text("the arena of rank ", owner, " is not sealed shared memory"));
    }
    struct stat file = {};
    if (fstat(descriptor.get(), &file) != 0) throw_errno("read the size of an arena");
    if (file.st_size != bytes_) {
      throw Mismatch(text("the arena of rank ", owner, " has ", file.st_size, " bytes, not ", bytes_));
    }
    return std::make_shared<MemoryFile>(std::move(descriptor));
  }

  void fill(const Piece& piece, int rank, std::span<const ByteRange> copied) override {
    for (ByteRange left : copied) {
      while (left.size() > 0) {
        const ssize_t written = pwrite(descriptor_of(*piece.memory), place_of(rank) + left.begin, left.size(),
                                       left.begin - piece.range.begin);
        if (written < 0 && errno != EINTR) throw_errno("copy a part of an arena");
        if (written > 0) left.begin += written;
      }
    }
  }

  // A place is never without a mapping, since other threads ring the doorbell in it at any time.
  void map(int rank, std::span<const Piece> pieces) override {
    if (places_[rank].empty()) places_[rank] = reserve_place(bytes_);
    constexpr int kAccess = PROT_READ | PROT_WRITE;
    std::int64_t end = 0;
    for (const Piece& piece : pieces) {
      replace(rank, {end, piece.range.begin}, kAccess, kAnonymous);
      replace(rank, piece.range, kAccess, MAP_SHARED, descriptor_of(*piece.memory));
      end = piece.range.end;
    }
    replace(rank, {end, bytes_}, kAccess, kAnonymous);
  }

  void unmap(int rank) override { replace(rank, {0, bytes_}, PROT_NONE, kAnonymous); }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  void store_as_worker(std::uint64_t* word, std::uint64_t value) override {
    std::atomic_ref(*word).store(value, std::memory_order_release);
  }

 private:
  void replace(int rank, ByteRange range, int access, int kind, int fd = -1) const {
    if (range.size() == 0) return;
    if (mmap(place_of(rank) + range.begin, range.size(), access, kind | MAP_FIXED, fd, 0) == MAP_FAILED)
      throw_errno(text("map an arena of ", bytes_, " bytes"));
  }

  std::int64_t bytes_;
  std::vector<std::span<std::byte>> places_;
};

}  // namespace

std::shared_ptr<AddressSpace> make_host_space(int ranks, std::int64_t place_bytes) {
  return std::make_shared<HostSpace>(ranks, place_bytes);
}

}  // namespace moeferry
