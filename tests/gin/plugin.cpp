// A network for NCCL's proxy back end of GIN, between processes of one machine. For tests only.
// LOOPBACK_FAULT makes this process "corrupt" or "lose" its puts, or "refuse" to register memory.

#include <cstdio>
#include <cstdlib>
#include <list>
#include <memory>
#include <string>

#include "plugin_abi.hpp"
#include "wire.hpp"

namespace loopback {
namespace {

using abi::Result;

static_assert(sizeof(Address) <= abi::kHandleBytes);

std::atomic<std::uint64_t> bytes_put = 0;
std::atomic<bool> completes_puts = true;
std::atomic<int> instances_made = 0;
std::atomic<int> groups_open = 0;

std::string fault_of_environment() {
  const char* fault = std::getenv("LOOPBACK_FAULT");
  return fault ? fault : "";
}

/// It serves as NCCL's context too: all queues to a rank share one socket.
class Group {
  // First, because the senders must stop before those in flight are freed.
  std::list<Request> requests_;
  std::mutex mutex_;

 public:
  Group() { ++groups_open; }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { --groups_open; }

  Damage damage_to(std::size_t bytes) const {
    if (bytes > 0 && fault == "corrupt") return Damage::kLastBitFlipped;
    return bytes > 0 && fault == "lose" ? Damage::kLost : Damage::kNone;
  }

  Request& open_request(const Put& put) {
    const std::lock_guard lock(mutex_);
    return requests_.emplace_back(put);
  }

  void close_request(const Request& request) {
    const std::lock_guard lock(mutex_);
    requests_.remove_if([&](const Request& other) { return &other == &request; });
  }

  const std::string fault = fault_of_environment();
  Regions regions;
  std::deque<Sender> senders;
  std::deque<Receiver> receivers;
};

Group& group_of(void* group) { return *static_cast<Group*>(group); }
Place place_of(void* region, std::uint64_t offset) {
  return {reinterpret_cast<std::uint64_t>(region), offset};
}

template <class Work>
Result guarded(const Work& work) {
  try {
    work();
    return abi::kSuccess;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "loopback plugin: %s\n", error.what());
    return abi::kSystemError;
  }
}

Result describe(int /*device*/, abi::Properties* properties) {
  *properties = {.name = "loopback",
                 .memory_kinds = abi::kHostMemory | abi::kDeviceMemory,
                 .megabits_per_second = 10'000,
                 .most_connections = 1024,
                 .most_grouped_receives = 1,
                 .back_end = abi::kProxyBackEnd,
                 .most_bytes_to_one = std::size_t{1} << 30,
                 .most_bytes_to_all = std::size_t{1} << 30,
                 .most_grouped_requests = 1,
                 .rail = -1,
                 .plane = -1};
  return abi::kSuccess;
}

Result open_listener(void* /*instance*/, int /*device*/, void* handle, void** listener) {
  return guarded([&] {
    auto made = std::make_unique<Listener>();
    std::memcpy(handle, &made->address(), sizeof(Address));
    *listener = made.release();
  });
}

Result open_group(void* /*instance*/, void** handles, int ranks, int /*rank*/, void* listener, void** group) {
  return guarded([&] {
    start_copy_engine();
    auto made = std::make_unique<Group>();
    for (int peer = 0; peer < ranks; ++peer) {
      Address address{};
      std::memcpy(&address, handles[peer], sizeof(address));
      made->senders.emplace_back(address, made->regions);
    }
    for (int peer = 0; peer < ranks; ++peer) {
      made->receivers.emplace_back(static_cast<Listener*>(listener)->accept(), made->regions);
    }
    *group = made.release();
  });
}

Result add_region(void* group, void* data, std::size_t bytes, int kind, std::uint64_t /*flags*/,
                  void** region, void** region_on_device) {
  return guarded([&] {
    if (group_of(group).fault == "refuse") throw std::runtime_error("told to refuse memory");
    const std::uint64_t number = group_of(group).regions.add(data, bytes, kind == abi::kDeviceMemory);
    *region = *region_on_device = reinterpret_cast<void*>(number);
  });
}

Result put_and_signal(void* context, int /*queue*/, std::uint64_t from_offset, void* from, std::size_t bytes,
                      std::uint64_t to_offset, void* to, std::uint32_t rank, std::uint64_t signal_offset,
                      void* signals, std::uint64_t value, std::uint32_t operation, void** request) {
  return guarded([&] {
    const Put put{place_of(from, from_offset),
                  place_of(to, to_offset),
                  bytes,
                  place_of(signals, signal_offset),
                  operation == abi::kSignalIncrement ? 1 : value,
                  group_of(context).damage_to(bytes)};
    Request& made = group_of(context).open_request(put);
    group_of(context).senders.at(rank).post(made);
    bytes_put += bytes;
    *request = &made;
  });
}

Result put(void* context, int queue, std::uint64_t from_offset, void* from, std::size_t bytes,
           std::uint64_t to_offset, void* to, std::uint32_t rank, void** request) {
  return put_and_signal(context, queue, from_offset, from, bytes, to_offset, to, rank, 0, nullptr, 0, 0,
                        request);
}

Result test(void* group, void* request, int* done) {
  const Request& asked = *static_cast<Request*>(request);
  const Request::State state = completes_puts ? asked.state.load() : Request::kPending;
  *done = state == Request::kDone ? 1 : 0;
  if (state == Request::kDone) group_of(group).close_request(asked);
  return state == Request::kFailed ? abi::kRemoteError : abi::kSuccess;
}

template <class Object>
Result destroy(void* object) {
  delete static_cast<Object*>(object);
  return abi::kSuccess;
}

Result do_nothing(void* /*object*/) { return abi::kSuccess; }

}  // namespace
}  // namespace loopback

// NOLINTNEXTLINE(readability-identifier-naming): NCCL looks for this name.
extern "C" __attribute__((visibility("default"))) const loopback::abi::Plugin ncclGinPlugin_v13 = [] {
  using namespace loopback;
  return abi::Plugin{
      .name = "Loopback",
      .init =
          [](void** instance, std::uint64_t, void*) {
            return guarded([&] {
              *instance = &bytes_put;
              ++instances_made;
            });
          },
      .count_devices = [](int* count) { return guarded([&] { *count = 1; }); },
      .describe = describe,
      .listen = open_listener,
      .connect = open_group,
      .create_context = [](void* group, void*, void** context,
                           void**) { return guarded([&] { *context = group; }); },
      .add_region = add_region,
      .remove_region =
          [](void* group, void* region) {
            return guarded([&] { group_of(group).regions.remove(place_of(region, 0).region); });
          },
      .destroy_context = do_nothing,
      .close_group = destroy<Group>,
      .close_listener = destroy<Listener>,
      .put = put,
      .put_and_signal = put_and_signal,
      .test = test,
      .progress = do_nothing,
      .last_error = [](void*, bool* failed) { return guarded([&] { *failed = false; }); },
      .finalize = do_nothing};
}();

/// The bytes of all the puts that NCCL has handed to the plugin in this process.
extern "C" __attribute__((visibility("default"))) std::uint64_t loopback_bytes_put() {
  return loopback::bytes_put;
}

/// It grows with every communicator that this process makes.
extern "C" __attribute__((visibility("default"))) int loopback_instances_made() {
  return loopback::instances_made;
}

/// NCCL closes a group after it has ended the thread that drives it.
extern "C" __attribute__((visibility("default"))) int loopback_groups_open() { return loopback::groups_open; }

/// From now on puts arrive, but this process never learns of it.
extern "C" __attribute__((visibility("default"))) void loopback_lose_completions() {
  loopback::completes_puts = false;
}
