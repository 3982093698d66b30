#pragma once

#include <fmt/format.h>

#include <string>

namespace moeferry::doctor {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);

/// fmt::format, compiled once: header-only fmt would otherwise add seconds to every file that calls it.
template <typename... Arguments>
std::string formatted(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return format_packed(pattern, fmt::make_format_args(arguments...));
}

}  // namespace moeferry::doctor
