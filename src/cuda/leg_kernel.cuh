#pragma once

#include "cuda/team.cuh"
#include "relay/run.hpp"

namespace moeferry::gpu {

template <class Number, class Body>
MOEFERRY_DEVICE void run_leg_kernel(const Launch& launch, const Leg& leg, Body&& body) {
  const auto whole = [&](auto& block) { return run_leg(block, leg, [&] { return body(block); }); };
  run_kernel<Number, Scope::kLegs>(launch, launch.call, whole, &leg);
}

}  // namespace moeferry::gpu
