#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

#include "copy_engine.hpp"

namespace loopback {

/// A place in registered memory. All ranks register in the same order, so a region has one number on all.
struct Place {
  std::uint64_t region;  ///< From 1; 0 is none.
  std::uint64_t offset;
};

/// One rank's registered memory. Like a network card, it refuses any access outside: it throws.
class Regions {
 public:
  std::uint64_t add(void* data, std::size_t bytes, bool on_device) {
    const std::lock_guard lock(mutex_);
    regions_.push_back({static_cast<std::byte*>(data), bytes, on_device});
    return regions_.size();
  }

  void remove(std::uint64_t region) {
    const std::lock_guard lock(mutex_);
    regions_.at(region - 1) = {};
  }

  void read(Place from, std::span<std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    read_locked(from, bytes);
  }

  void write(Place to, std::span<const std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    write_locked(to, bytes);
  }

  void add_to(Place signal, std::uint64_t amount) {
    const std::lock_guard lock(mutex_);
    std::uint64_t value = 0;
    read_locked(signal, std::as_writable_bytes(std::span(&value, 1)));
    value += amount;
    write_locked(signal, std::as_bytes(std::span(&value, 1)));
  }

 private:
  struct Region {
    std::byte* data;
    std::size_t bytes;
    bool on_device;
  };

  Region find(Place place, std::size_t bytes) const {
    const Region& region = regions_.at(place.region - 1);
    if (place.offset > region.bytes || bytes > region.bytes - place.offset) {
      throw std::runtime_error("an access lies outside the registered memory");
    }
    return {region.data + place.offset, bytes, region.on_device};
  }

  void read_locked(Place from, std::span<std::byte> bytes) const {
    if (bytes.empty()) return;
    const Region source = find(from, bytes.size());
    if (source.on_device) {
      read_device(bytes.data(), source.data, bytes.size());
    } else {
      std::memcpy(bytes.data(), source.data, bytes.size());
    }
  }

  void write_locked(Place to, std::span<const std::byte> bytes) const {
    if (bytes.empty()) return;
    const Region target = find(to, bytes.size());
    if (target.on_device) {
      write_device(target.data, bytes.data(), bytes.size());
    } else {
      std::memcpy(target.data, bytes.data(), bytes.size());
    }
  }

  std::mutex mutex_;
  std::vector<Region> regions_;
};

}  // namespace loopback
