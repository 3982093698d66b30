#pragma once

#include <sstream>
#include <string>

namespace moeferry::verify {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

}  // namespace moeferry::verify
