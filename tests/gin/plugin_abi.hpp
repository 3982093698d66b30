#pragma once

// The memory layout of version 13 of NCCL's GIN plugin interface, which NCCL 2.30.3 to 2.32 accept.

#include <cstddef>
#include <cstdint>

namespace loopback::abi {

enum Result : int { kSuccess = 0, kSystemError = 2, kRemoteError = 6 };

inline constexpr std::size_t kHandleBytes = 128;
inline constexpr int kHostMemory = 1;
inline constexpr int kDeviceMemory = 2;
inline constexpr int kProxyBackEnd = 2;
inline constexpr std::uint32_t kSignalIncrement = 1;

struct Properties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int memory_kinds;
  int registration_is_global;
  int needs_flush;
  int megabits_per_second;
  int port;
  float latency;
  int most_connections;
  int most_grouped_receives;
  int back_end;
  int back_end_version;
  int merged_count;
  int merged[8];
  std::size_t most_bytes_to_one;
  std::size_t most_bytes_to_all;
  int most_grouped_requests;
  std::int16_t rail;
  std::int16_t plane;
};

struct Plugin {
  const char* name;
  Result (*init)(void** instance, std::uint64_t communicator, void* logger);
  Result (*count_devices)(int* count);
  Result (*describe)(int device, Properties* properties);
  Result (*listen)(void* instance, int device, void* handle, void** listener);
  Result (*connect)(void* instance, void** handles, int ranks, int rank, void* listener, void** group);
  Result (*create_context)(void* group, void* config, void** context, void** device_handle);
  Result (*add_region)(void* group, void* data, std::size_t bytes, int kind, std::uint64_t flags,
                       void** region, void** region_on_device);
  void* add_dmabuf_region;
  Result (*remove_region)(void* group, void* region);
  Result (*destroy_context)(void* context);
  Result (*close_group)(void* group);
  Result (*close_listener)(void* listener);
  Result (*put)(void* context, int queue, std::uint64_t from_offset, void* from, std::size_t bytes,
                std::uint64_t to_offset, void* to, std::uint32_t rank, void** request);
  Result (*put_and_signal)(void* context, int queue, std::uint64_t from_offset, void* from, std::size_t bytes,
                           std::uint64_t to_offset, void* to, std::uint32_t rank, std::uint64_t signal_offset,
                           void* signals, std::uint64_t value, std::uint32_t operation, void** request);
  void* get;
  void* flush_gets;
  Result (*test)(void* group, void* request, int* done);
  Result (*progress)(void* context);
  Result (*last_error)(void* context, bool* failed);
  Result (*finalize)(void* instance);
};

}  // namespace loopback::abi
