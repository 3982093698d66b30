#include <gtest/gtest.h>

#include <cstdlib>
#include <future>

#include "case.hpp"

namespace moeferry::verify {

std::map<std::string, Case>& all_cases() {
  static std::map<std::string, Case> cases;
  return cases;
}

namespace {

struct Suite {
  const char* name;
  Suites bit;
  DeviceKind device;
  bool processes;
};

constexpr Suite kSuites[] = {{"CpuThreads", kCpuThreads, DeviceKind::kCpu, false},
                             {"CpuProcesses", kCpuProcesses, DeviceKind::kCpu, true},
                             {"CudaThreads", kCudaThreads, DeviceKind::kCuda, false},
                             {"CudaProcesses", kCudaProcesses, DeviceKind::kCuda, true}};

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
  ProcessPool pool;
  /// Suites of the GPU in which each further timeout would cost seconds and say the same.
  unsigned timed_out = 0;
};

class CaseTest : public testing::Test {
 public:
  CaseTest(SharedState& shared, Suite suite, std::string name)
      : shared_(shared), suite_(suite), name_(std::move(name)) {}

  void TestBody() override {
    const Case& test = all_cases().at(name_);
    const bool on_gpu = suite_.device == DeviceKind::kCuda;
    if (on_gpu && !built_with_cuda()) GTEST_SKIP() << "built without CUDA";
    if (on_gpu && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
    if ((shared_.timed_out & suite_.bit) != 0) GTEST_SKIP() << "an earlier test of this suite timed out";
    if (test.needs.free_gib > 0 && make_queue({suite_.device, 0})->free_bytes() < test.needs.free_gib << 30) {
      GTEST_SKIP() << "needs " << test.needs.free_gib << " GiB of free memory";
    }
    const std::chrono::seconds limit(on_gpu ? 90 : 300);
    const auto start = std::chrono::steady_clock::now();
    const std::string failures = suite_.processes
                                     ? shared_.pool.run(name_, test.needs.ranks, suite_.device, limit)
                                     : on_threads(test, limit);
    if (failures.empty()) return;
    if (on_gpu && std::chrono::steady_clock::now() - start > kGpuTimeout) shared_.timed_out |= suite_.bit;
    FAIL() << failures;
  }

 private:
  std::string on_threads(const Case& test, std::chrono::seconds limit) const {
    const ScopedVariable variable(test.needs);
    auto result = std::async(std::launch::async, run_on_threads, test.needs.ranks, suite_.device, test.body);
    if (result.wait_for(limit) == std::future_status::ready) return result.get();
    ADD_FAILURE() << "the ranks hang, and threads cannot be ended";
    std::_Exit(1);
  }

  SharedState& shared_;
  Suite suite_;
  std::string name_;
};

std::string run_job(const std::string& name, Seat seat) {
  const Case& test = all_cases().at(name);
  const ScopedVariable variable(test.needs);
  return run_seat(std::move(seat), test.body);
}

}  // namespace
}  // namespace moeferry::verify

int main(int argc, char** argv) try {
  using namespace moeferry::verify;
  prepare_cuda_environment();
  if (serve_if_worker(argc, argv, run_job)) return 0;
  testing::InitGoogleTest(&argc, argv);
  SharedState shared;
  for (const Suite& suite : kSuites) {
    for (const auto& [name, test] : all_cases()) {
      if ((test.needs.suites & suite.bit) == 0) continue;
      testing::RegisterTest(
          suite.name, name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
          [&shared, suite, job = name]() -> CaseTest* { return new CaseTest(shared, suite, job); });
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
