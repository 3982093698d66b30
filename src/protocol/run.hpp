#pragma once

#include "protocol/turn.hpp"

namespace moeferry {

/// Runs one block's share of a call, where `body` is dispatch(), combine() or control(). Unless the outcome
/// is kDone, the back end must see to spoil_outputs().
template <class Team, class Body>
MOEFERRY_HD Outcome run_block(Block<Team>& b, Body&& body) {
  const Outcome outcome = open_turn(b) ? body(b) : Outcome::kBroken;
  if (outcome == Outcome::kBroken) [[unlikely]] {
    report_breakdown(b);
  } else if (b.call.retires) {
    retire(b);
  }
  return outcome;
}

}  // namespace moeferry
