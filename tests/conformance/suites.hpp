#pragma once

// Which cases run in each suite, and on which nodes.

#include <optional>
#include <string>
#include <vector>

#include "case.hpp"

namespace moeferry::verify {

/// One test: a case, and where its ranks sit.
struct Sitting {
  std::string name;
  const Case* test;
  int ranks;
  std::optional<Nodes> nodes;

  /// Gives `seat` its node, if any.
  void place(Seat& seat) const;
};

/// With MOEFERRY_TEST_ALL_NODES set, a case that names no nodes runs on every kind, not just on one.
std::vector<Sitting> sittings_of(Suites suite);

}  // namespace moeferry::verify
