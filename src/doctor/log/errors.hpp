#pragma once

#include <optional>
#include <string_view>

#include "doctor/log/facts.hpp"

namespace moeferry::doctor {

/// The kind, weight and advice for a WARN message. Nothing if it is only advice, or about an optional
/// feature.
std::optional<LoggedError> classify_warning(std::string_view message);

/// The same for a line from the framework or the scheduler. Nothing for any line but a known error.
std::optional<LoggedError> classify_foreign_line(std::string_view line);

/// "file.cc:12 -> 3", which marks a call that returned an error.
bool is_return_trace(std::string_view message);

/// Keeps the earliest error of each kind.
void keep_earliest(std::vector<LoggedError>& errors, LoggedError error);
/// Causes before consequences, and then by time.
void sort_by_blame(std::vector<LoggedError>& errors);

}  // namespace moeferry::doctor
