// MOEFERRY_TEST_NCCL is the path of an NCCL 2.31 or later.

#include <dlfcn.h>

#include <cstdlib>

#include "job.hpp"
#include "moeferry/nccl.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

const char* library_path() { return std::getenv("MOEFERRY_TEST_NCCL"); }

struct UniqueId {
  char bytes[128];
};

class Nccl {
 public:
  Nccl() {
    // Both ranks may have to share a GPU, and no network is needed.
    for (const auto& [name, value] : {std::pair{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                      {"NCCL_NVLS_ENABLE", "0"},
                                      {"NCCL_MAX_CTAS", "4"},
                                      {"NCCL_IB_DISABLE", "1"},
                                      {"NCCL_SOCKET_IFNAME", "lo"}}) {
      setenv(name, value, 0);
    }
    library_ = dlopen(library_path(), RTLD_NOW);
    if (library_ == nullptr) throw std::runtime_error(dlerror());
    int version = 0;
    call("ncclGetVersion", &version);
    EXPECT_GE(version, 23100);
  }

  void* connect(const Member& me) const {
    UniqueId id = {};
    if (me.rank == 0) call("ncclGetUniqueId", &id);
    me.gather({}, std::string(id.bytes, sizeof(id)))[0].copy(id.bytes, sizeof(id));
    void* communicator = nullptr;
    call("ncclCommInitRank", &communicator, me.size, id, me.rank);
    return communicator;
  }

  void abort(void* communicator) const { call("ncclCommAbort", communicator); }

 private:
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int result = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name))(arguments...);
    if (result != 0) throw std::runtime_error(std::string(name) + " returned " + std::to_string(result));
  }

  void* library_;
};

TEST(RealNcclOnGpu, OppositeOrdersFinishAndAnAbsentRankTimesOut) {
  if (!has_gpu()) GTEST_SKIP() << "there is no CUDA device, or moeferry was built without CUDA";
  if (library_path() == nullptr) GTEST_SKIP() << "MOEFERRY_TEST_NCCL does not name an NCCL library";
  run_job(2, [](const Member& me) {
    Traffic traffic(DeviceKind::kCuda, me.rank);
    const Nccl nccl;
    std::vector<void*> pair = {nccl.connect(me), nccl.connect(me)};
    const std::vector<void*> last = {nccl.connect(me)};
    if (me.rank == 1) std::swap(pair[0], pair[1]);

    Exchange exchanges[] = {{me.group(), traffic.options()}, {me.group(), traffic.options()}};
    EXPECT_LT(seconds_taken([&] {
                exchanges[me.rank].close();
                exchanges[1 - me.rank].close();
              }),
              1.0);
    me.meet();
    finalize_communicators(pair, {std::chrono::seconds(8)});

    me.meet();
    if (me.rank == 0) {
      const FinalizeOptions options{std::chrono::seconds(1), library_path()};
      EXPECT_TRUE(
          fails([&] { finalize_communicators(last, options); }, Status::kPeerTimeout, {}, {"aborted"}));
    }
    me.meet();
    if (me.rank == 1) nccl.abort(last[0]);

    Exchange exchange(me.group(), traffic.options());
    traffic.round_trip(exchange);
  });
}

}  // namespace
}  // namespace moeferry::testing
