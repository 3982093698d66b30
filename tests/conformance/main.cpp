#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <future>

#include "networks/gloo_network.hpp"
#include "networks/put_network.hpp"
#include "networks/thread_network.hpp"
#include "suites.hpp"

namespace moeferry::verify {
namespace {

struct Suite {
  const char* name;
  Suites bit;
  DeviceKind device;
  bool processes;
};

constexpr Suite kSuites[] = {{"CpuThreads", kCpuThreads, DeviceKind::kCpu, false},
                             {"CpuProcesses", kCpuProcesses, DeviceKind::kCpu, true},
                             {"ThreadNodes", kThreadNodes, DeviceKind::kCpu, false},
                             {"PutNodes", kPutNodes, DeviceKind::kCpu, false},
                             {"GlooNodes", kGlooNodes, DeviceKind::kCpu, true},
                             {"CudaThreads", kCudaThreads, DeviceKind::kCuda, false},
                             {"CudaProcesses", kCudaProcesses, DeviceKind::kCuda, true},
                             {"CudaNodes", kCudaNodes, DeviceKind::kCuda, true}};

class ScopedVariable {
 public:
  explicit ScopedVariable(const Needs& needs) : name_(needs.variable) {
    if (name_ == nullptr) return;
    if (const char* before = std::getenv(name_)) before_ = before;
    setenv(name_, needs.value, 1);
  }
  ~ScopedVariable() {
    if (name_ != nullptr) before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_);
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

struct SharedState {
  launch::ProcessPool pool;
  /// Suites of the GPU in which each further timeout would cost seconds and say the same.
  unsigned timed_out = 0;
};

class CaseTest : public testing::Test {
 public:
  CaseTest(SharedState& shared, Suite suite, Sitting sitting)
      : shared_(shared), suite_(suite), sitting_(std::move(sitting)) {}

  void TestBody() override {
    const Case& test = *sitting_.test;
    const bool on_gpu = suite_.device == DeviceKind::kCuda;
    if (on_gpu && !built_with_cuda()) GTEST_SKIP() << "built without CUDA";
    if (on_gpu && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
    if (suite_.bit == kCudaNodes && dlopen("libnccl.so.2", RTLD_LAZY) == nullptr) GTEST_SKIP() << dlerror();
    if ((shared_.timed_out & suite_.bit) != 0) GTEST_SKIP() << "an earlier test of this suite timed out";
    if (on_gpu && test.needs.free_gib > 0 &&
        make_queue({suite_.device, 0})->free_bytes() < test.needs.free_gib << 30) {
      GTEST_SKIP() << "needs " << test.needs.free_gib << " GiB of free memory";
    }
    // A run under the memory checker sets a timeout of its own, which this limit must outlast.
    const std::chrono::seconds limit(on_gpu && std::getenv("MOEFERRY_TIMEOUT") == nullptr ? 90 : 300);
    const auto start = std::chrono::steady_clock::now();
    const std::string failures = suite_.processes ? shared_.pool.run(text(suite_.name, '.', sitting_.name),
                                                                     sitting_.ranks, suite_.device, limit)
                                                  : on_threads(limit);
    if (failures.empty()) return;
    if (on_gpu && std::chrono::steady_clock::now() - start > (sitting_.nodes ? kTimeout : kGpuTimeout))
      shared_.timed_out |= suite_.bit;
    FAIL() << failures;
  }

 private:
  std::string on_threads(std::chrono::seconds limit) const {
    const ScopedVariable variable(sitting_.test->needs);
    std::optional<StandInForGin> gin;
    if (suite_.bit == kPutNodes) gin.emplace();
    const std::vector<Network> networks = thread_networks(sitting_.ranks);
    const auto place = [&](Seat& seat) {
      sitting_.place(seat);
      if (sitting_.nodes) seat.network = networks[seat.group.rank()];
    };
    auto result = std::async(std::launch::async, launch::run_on_threads, sitting_.ranks, suite_.device,
                             sitting_.test->body, place);
    if (result.wait_for(limit) == std::future_status::ready) return result.get();
    ADD_FAILURE() << "the ranks hang, and threads cannot be ended";
    std::_Exit(1);
  }

  SharedState& shared_;
  Suite suite_;
  Sitting sitting_;
};

std::string run_job(const std::string& job, Seat given) {
  const std::size_t dot = job.find('.');
  const Suite& suite = *std::ranges::find(kSuites, job.substr(0, dot), &Suite::name);
  const std::vector<Sitting> sittings = sittings_of(suite.bit);
  const Sitting& sitting = *std::ranges::find(sittings, job.substr(dot + 1), &Sitting::name);
  const ScopedVariable variable(sitting.test->needs);
  return launch::run_seat(std::move(given), sitting.test->body, [&](Seat& seat) {
    sitting.place(seat);
    if (suite.bit == kGlooNodes)
      seat.network = gloo_network(seat.group.rank(), sitting.ranks, seat.all_gather);
  });
}

}  // namespace
}  // namespace moeferry::verify

int main(int argc, char** argv) try {
  using namespace moeferry::verify;
  prepare_cuda_environment();
  setenv("MOEFERRY_LARGE_PATHS", "1", 0);
  if (moeferry::launch::serve_if_worker(argc, argv, run_job)) return 0;
  testing::InitGoogleTest(&argc, argv);
  SharedState shared;
  for (const Suite& suite : kSuites) {
    for (const Sitting& sitting : sittings_of(suite.bit)) {
      testing::RegisterTest(
          suite.name, sitting.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
          [&shared, suite, sitting]() -> CaseTest* { return new CaseTest(shared, suite, sitting); });
    }
  }
  const int status = RUN_ALL_TESTS();
  const std::string unclean_exits = shared.pool.stop();
  std::fputs(unclean_exits.c_str(), stderr);
  return unclean_exits.empty() ? status : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
