#include "core/placement.hpp"

#include <algorithm>
#include <numeric>

namespace moeferry {

PlacementTable::PlacementTable(const std::vector<int>& placement, int ranks) : ranks_(ranks) {
  if (placement.empty()) return;
  std::vector<std::int32_t> first(ranks + 1, 0);
  for (const int rank : placement) ++first[rank + 1];
  most_local_experts_ = *std::max_element(first.begin(), first.end());
  std::partial_sum(first.begin(), first.end(), first.begin());

  std::vector<std::int32_t> next = first;
  for (const int rank : placement) words_.push_back(next[rank]++);
  words_.insert(words_.end(), placement.begin(), placement.end());
  words_.insert(words_.end(), first.begin(), first.end());
}

Placement PlacementTable::view(int experts) const {
  const int per_rank = experts / ranks_;
  return {experts,
          ranks_,
          per_rank,
          experts % ranks_,
          Divisor(per_rank),
          Divisor(per_rank + 1),
          words_.empty() ? nullptr : words_.data()};
}

int PlacementTable::most_local_experts(int experts) const {
  return words_.empty() ? ceil_div(experts, ranks_) : most_local_experts_;
}

}  // namespace moeferry
