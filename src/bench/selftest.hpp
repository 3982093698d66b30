#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "moeferry/types.hpp"

namespace moeferry::bench {

struct SelftestCheck {
  std::string name;
  std::string ranks_are;  ///< threads or processes.
  double seconds = 0;
  std::string failure;
};

struct SelftestReport {
  std::string hardware;
  DeviceKind device;
  int ranks;
  std::vector<SelftestCheck> checks;

  bool passed() const {
    return std::ranges::all_of(checks, [](const SelftestCheck& check) { return check.failure.empty(); });
  }
};

/// `device` is as for find_machine(). `ranks` 0 takes one for each GPU, and at least 4 where they must share.
/// It stops at the first check that fails.
SelftestReport run_selftest(const std::string& device, int ranks,
                            const std::function<void(const SelftestCheck&)>& on_done);

/// The selftest runs this program again for each rank. True if this is such a process, and its work is done.
bool serve_selftest(int argc, char** argv);

std::string render_json(const SelftestReport& report);

}  // namespace moeferry::bench
