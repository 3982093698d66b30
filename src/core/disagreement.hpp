#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "moeferry/error.hpp"

namespace moeferry {

/// Describes a field whose value differs between ranks, given each rank's value. It blames the ranks outside
/// the largest camp, or all of them if there is a tie.
Mismatch disagreement(std::string_view field, const std::vector<std::string>& values);

}  // namespace moeferry
