#include "core/disagreement.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace moeferry {

Mismatch disagreement(std::string_view field, const std::vector<std::string>& values) {
  std::vector<std::vector<int>> camps;
  for (int rank = 0; rank < static_cast<int>(values.size()); ++rank) {
    const auto camp = std::find_if(camps.begin(), camps.end(),
                                   [&](const auto& ranks) { return values[ranks.front()] == values[rank]; });
    if (camp == camps.end()) {
      camps.push_back({rank});
    } else {
      camp->push_back(rank);
    }
  }

  std::string message = text("ranks disagree about ", field, ":");
  std::size_t largest = 0;
  for (const auto& camp : camps) {
    message += text(largest == 0 ? " " : "; ", values[camp.front()], " on ", name_ranks(camp));
    largest = std::max(largest, camp.size());
  }
  const auto is_largest = [largest](const auto& camp) { return camp.size() == largest; };
  const bool tie = std::count_if(camps.begin(), camps.end(), is_largest) > 1;

  std::vector<int> blamed;
  for (const auto& camp : camps) {
    if (tie || !is_largest(camp)) blamed.insert(blamed.end(), camp.begin(), camp.end());
  }
  std::sort(blamed.begin(), blamed.end());
  return Mismatch(message, blamed);
}

}  // namespace moeferry
