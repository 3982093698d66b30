#pragma once

#include <map>
#include <optional>
#include <string>

#include "doctor/env/environment.hpp"
#include "doctor/launch/geometry.hpp"

namespace moeferry::doctor {

struct LaunchOptions {
  std::string root;
  EnvironmentOptions environment;
  Geometry geometry;
  bool replaced_rccl = false;
};

struct LaunchFacts {
  std::optional<BatchPlan> plan;
  std::map<std::string, Variable> settings;  ///< Only those that bear on communication.
};

LaunchFacts check_launch(const LaunchOptions& options, Findings& findings);

}  // namespace moeferry::doctor
