// One MoE layer over two ranks, which are threads here. Each rank has one expert, and expert e multiplies by
// e + 2.

#include <cstdio>
#include <moeferry/exchange.hpp>
#include <span>
#include <thread>
#include <vector>

namespace {

using moeferry::DType;
using moeferry::Matrix;

constexpr int kRanks = 2, kTokens = 2, kHidden = 3, kTopK = 2;

void run_rank(const moeferry::Group& group) {
  moeferry::Exchange exchange(group, {.num_experts = kRanks,
                                      .hidden = kHidden,
                                      .top_k = kTopK,
                                      .max_tokens = kTokens,
                                      .dtype = DType::kFloat32});

  const float x[kTokens][kHidden] = {{1, 2, 3}, {4, 5, 6}};
  const std::int32_t experts[kTokens][kTopK] = {{0, 1}, {1, -1}};
  const float weights[kTokens][kTopK] = {{0.5F, 0.5F}, {1, 0}};
  const moeferry::Device cpu;
  const moeferry::Dispatched got =
      exchange.dispatch({.x = Matrix::dense(x, DType::kFloat32, cpu, kTokens, kHidden),
                         .topk_idx = Matrix::dense(experts, DType::kInt32, cpu, kTokens, kTopK),
                         .topk_weights = Matrix::dense(weights, DType::kFloat32, cpu, kTokens, kTopK)});

  for (float& value : std::span(static_cast<float*>(got.x.data), got.x.rows * kHidden)) {
    value *= static_cast<float>(exchange.rank() + 2);
  }

  float out[kTokens][kHidden];
  exchange.combine(
      {.x = got.x, .out = Matrix::dense(out, DType::kFloat32, cpu, kTokens, kHidden), .handle = &got.handle});
  std::printf("rank %d got %d rows: %g %g %g, %g %g %g\n", exchange.rank(), got.host_counts[0], out[0][0],
              out[0][1], out[0][2], out[1][0], out[1][1], out[1][2]);
}

}  // namespace

int main() {
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (const moeferry::Group& group : moeferry::Group::threads(kRanks)) threads.emplace_back(run_rank, group);
}
