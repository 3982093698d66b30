#pragma once

#include "job.hpp"
#include "traffic.hpp"

namespace moeferry::testing {

/// Tests that run on both back ends. `--gtest_filter='*Gpu*'` selects all that need a GPU.
class OnEachDevice : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (on_gpu() && !has_gpu()) GTEST_SKIP() << "there is no CUDA device, or moeferry was built without CUDA";
  }

  static bool on_gpu() { return GetParam() == DeviceKind::kCuda; }

  static void run(int ranks, const std::function<void(const Member&, Traffic&)>& body) {
    run_job(ranks, [&](const Member& me) {
      Traffic traffic(GetParam(), me.rank);
      body(me, traffic);
    });
  }
};

}  // namespace moeferry::testing

#define MOEFERRY_ON_EACH_DEVICE(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), \
                           [](const auto& test) { return test.param == DeviceKind::kCpu ? "Cpu" : "Gpu"; })
