#include "doctor/launch/check.hpp"

#include "doctor/env/rules.hpp"
#include "doctor/libs/provenance.hpp"

namespace moeferry::doctor {

LaunchFacts check_launch(const LaunchOptions& options, Findings& findings) {
  const Root root(options.root);
  const Geometry& geometry = options.geometry;
  JobSettings job{gather_environment(root, options.environment), geometry.nodes, geometry.gpus_per_node};
  // A manifest describes a job that runs elsewhere, so this machine's files have no say in it.
  if (!root.is_host() || options.environment.files.empty()) {
    job.environment = job.environment.with_nccl_files(root);
    job.rccl_replaced = signs_of_replaced_rccl(root, {});
  }
  if (options.replaced_rccl) job.rccl_replaced.emplace_back("--replaced-rccl was given");

  LaunchFacts facts;
  if (geometry.nodes != 0 && geometry.gpus_per_node != 0) facts.plan = check_geometry(geometry, findings);
  check_settings(job, findings);
  for (const auto& setting : job.environment.all()) {
    if (affects_communication(setting.first)) facts.settings.insert(setting);
  }
  return facts;
}

}  // namespace moeferry::doctor
