#pragma once

#include <string>

#include "moeferry/types.hpp"

namespace moeferry::bench {

/// What the ranks of a command run on.
struct Machine {
  DeviceKind device;
  int gpus;        ///< 0 on the CPU.
  int processors;  ///< SMs of a GPU, or hardware threads.
  std::string description;
};

/// `device` is cpu, cuda, or auto for every GPU there is, else the CPU. Throws InvalidArgument.
Machine find_machine(const std::string& device);

}  // namespace moeferry::bench
