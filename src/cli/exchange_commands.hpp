#pragma once

// The commands that run dispatch and combine.

#include "cli/command.hpp"

namespace moeferry::cli {

void add_selftest_command(CLI::App& parent, Commands& commands);
void add_bench_command(CLI::App& parent, Commands& commands);

}  // namespace moeferry::cli
