#pragma once

#include <string>

#include "doctor/base/findings.hpp"
#include "doctor/log/analyzer.hpp"

namespace moeferry::doctor {

/// Reads a file, plain or gzip, every file under a folder, or standard input for "-".
/// What cannot be read is reported, and whatever could be still counts.
void read_logs(const std::string& path, LogAnalyzer& analyzer, Findings& findings);

}  // namespace moeferry::doctor
