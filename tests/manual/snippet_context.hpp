#pragma once

// What the manual's C++ fragments take for granted.

#include <moeferry/exchange.hpp>
#include <vector>

extern moeferry::Exchange exchange;
extern moeferry::Options options;
extern void* tensor_comm;
extern void* data_comm;

void step(moeferry::Exchange& on);
void load_experts(const std::vector<int>& experts);
