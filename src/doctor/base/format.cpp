#include "doctor/base/format.hpp"

namespace moeferry::doctor {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace moeferry::doctor
