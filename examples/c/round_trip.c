/* One MoE layer over two ranks, which are threads here. Each rank has one expert, and expert e multiplies by
 * e + 2. */

#include <moeferry/moeferry.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRanks = 2, kTokens = 2, kHidden = 3, kTopK = 2 };

static void check(moeferry_status status, moeferry_error** error) {
  if (status == MOEFERRY_OK) return;
  fprintf(stderr, "%s\n", moeferry_error_message(*error));
  exit(1);
}

static void* run_rank(void* group) {
  const moeferry_device cpu = {MOEFERRY_DEVICE_CPU, 0};
  moeferry_error* error = NULL;

  moeferry_options options = MOEFERRY_INIT(moeferry_options);
  options.num_experts = kRanks;
  options.hidden = kHidden;
  options.top_k = kTopK;
  options.max_tokens = kTokens;
  options.dtype = MOEFERRY_FLOAT32;
  moeferry_exchange* exchange = NULL;
  check(moeferry_exchange_create(group, &options, &exchange, &error), &error);
  moeferry_info info = MOEFERRY_INIT(moeferry_info);
  check(moeferry_exchange_info(exchange, &info, &error), &error);

  const float x[kTokens][kHidden] = {{1, 2, 3}, {4, 5, 6}};
  const int32_t experts[kTokens][kTopK] = {{0, 1}, {1, -1}};
  const float weights[kTokens][kTopK] = {{0.5F, 0.5F}, {1, 0}};
  moeferry_dispatch_args dispatch = MOEFERRY_INIT(moeferry_dispatch_args);
  dispatch.x = moeferry_dense(x, MOEFERRY_FLOAT32, cpu, kTokens, kHidden);
  dispatch.topk_idx = moeferry_dense(experts, MOEFERRY_INT32, cpu, kTokens, kTopK);
  dispatch.topk_weights = moeferry_dense(weights, MOEFERRY_FLOAT32, cpu, kTokens, kTopK);
  moeferry_dispatched* routing = NULL;
  check(moeferry_dispatch(exchange, &dispatch, &routing, &error), &error);
  moeferry_outputs got = MOEFERRY_INIT(moeferry_outputs);
  check(moeferry_dispatched_outputs(routing, &got, &error), &error);

  float* rows = got.x.data;
  for (int64_t i = 0; i < got.x.rows * kHidden; ++i) rows[i] *= (float)(info.rank + 2);

  float out[kTokens][kHidden];
  moeferry_combine_args combine = MOEFERRY_INIT(moeferry_combine_args);
  combine.x = got.x;
  combine.out = moeferry_dense(out, MOEFERRY_FLOAT32, cpu, kTokens, kHidden);
  combine.routing = routing;
  check(moeferry_combine(exchange, &combine, NULL, &error), &error);
  printf("rank %d got %d rows: %g %g %g, %g %g %g\n", info.rank, (int)got.x.rows, out[0][0], out[0][1],
         out[0][2], out[1][0], out[1][1], out[1][2]);

  moeferry_dispatched_free(routing);
  moeferry_exchange_free(exchange);
  moeferry_group_free(group);
  return NULL;
}

int main(void) {
  moeferry_error* error = NULL;
  moeferry_group* groups[kRanks];
  check(moeferry_group_create_threads(kRanks, groups, &error), &error);
  pthread_t threads[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) pthread_create(&threads[rank], NULL, run_rank, groups[rank]);
  for (int rank = 0; rank < kRanks; ++rank) pthread_join(threads[rank], NULL);
  return 0;
}
