#include "ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const moeferry_device kCpu = {MOEFERRY_DEVICE_CPU, 0};

void check(int condition, const char* source, const char* file, int line) {
  if (condition) return;
  fprintf(stderr, "%s:%d: %s\n", file, line, source);
  _Exit(1);
}

void expect_status(moeferry_status actual, moeferry_error** error, moeferry_status expected,
                   const char* words, const char* file, int line) {
  const char* message = moeferry_error_message(*error);
  check(actual == expected && strstr(message, words) != NULL, *error != NULL ? message : "no error", file,
        line);
  check((*error == NULL) == (actual == MOEFERRY_OK), "an error comes with a failure, and only then", file,
        line);
  moeferry_error_free(*error);
}

int all_gather(void* context, const void* mine, void* all, size_t bytes) {
  const Rank* me = context;
  if (bytes > kLetterBytes) return 1;
  memcpy(me->board->letters + me->rank * bytes, mine, bytes);
  pthread_barrier_wait(&me->board->barrier);
  memcpy(all, me->board->letters, kRanks * bytes);
  pthread_barrier_wait(&me->board->barrier);
  return 0;
}

void run_ranks(void* (*run_rank)(void* rank)) {
  Board board;
  Rank ranks[kRanks];
  pthread_t threads[kRanks];
  CHECK(pthread_barrier_init(&board.barrier, NULL, kRanks) == 0);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks[rank] = (Rank){.board = &board, .rank = rank};
    CHECK(pthread_create(&threads[rank], NULL, run_rank, &ranks[rank]) == 0);
  }
  for (int rank = 0; rank < kRanks; ++rank) pthread_join(threads[rank], NULL);
  pthread_barrier_destroy(&board.barrier);
}

moeferry_options make_options(void) {
  moeferry_options options = MOEFERRY_INIT(moeferry_options);
  options.num_experts = kExperts;
  options.hidden = kHidden;
  options.top_k = kTopK;
  options.max_tokens = kTokens;
  options.dtype = MOEFERRY_FLOAT32;
  options.split_tokens = kTokens;
  options.zero_copy_slots = 1;
  options.zero_copy_rows = kRanks * kTokens * kTopK;
  options.timeout_seconds = 20;
  return options;
}

moeferry_dispatch_args make_dispatch_args(Rank* me) {
  for (int token = 0; token < kTokens; ++token) {
    for (int channel = 0; channel < kHidden; ++channel) {
      me->x[token][channel] = (float)(100 * me->rank + 10 * token + channel);
    }
    for (int slot = 0; slot < kTopK; ++slot) {
      me->ids[token][slot] = (me->rank + token + 3 * slot) % kExperts;
      me->weights[token][slot] = slot == 0 ? 0.5F : 2.0F;
    }
  }
  moeferry_dispatch_args args = MOEFERRY_INIT(moeferry_dispatch_args);
  args.x = moeferry_dense(me->x, MOEFERRY_FLOAT32, kCpu, kTokens, kHidden);
  args.topk_idx = moeferry_dense(me->ids, MOEFERRY_INT64, kCpu, kTokens, kTopK);
  args.topk_weights = moeferry_dense(me->weights, MOEFERRY_FLOAT32, kCpu, kTokens, kTopK);
  return args;
}

/* Expert e multiplies by e + 1. */
static void run_experts(moeferry_exchange* exchange, const moeferry_outputs* got, float* results) {
  moeferry_error* error = NULL;
  moeferry_info info = MOEFERRY_INIT(moeferry_info);
  OK(moeferry_exchange_info(exchange, &info, &error));
  int32_t experts[kExperts];
  int32_t count = 0;
  OK(moeferry_experts_of(exchange, info.rank, 0, experts, kExperts, &count, &error));
  CHECK(count == got->local_experts);
  for (int local = 0; local < count; ++local) {
    CHECK(got->host_counts == NULL || got->host_counts[local] == got->counts[local]);
    const int first = got->offsets[local] * kHidden;
    for (int i = first; i < first + got->counts[local] * kHidden; ++i) {
      results[i] = ((const float*)got->x.data)[i] * (float)(experts[local] + 1);
    }
  }
}

moeferry_shape round_trip(Rank* me, moeferry_exchange* exchange, const moeferry_dispatch_args* args) {
  moeferry_error* error = NULL;
  moeferry_dispatched* dispatched = NULL;
  OK(moeferry_dispatch(exchange, args, &dispatched, &error));
  moeferry_outputs got = MOEFERRY_INIT(moeferry_outputs);
  OK(moeferry_dispatched_outputs(dispatched, &got, &error));
  CHECK((got.ticket != 0) == (args->split != 0));
  CHECK((got.host_counts != NULL) == (!args->no_host_wait && got.local_experts > 0));
  if (args->split) OK(moeferry_finish(exchange, got.ticket, NULL, &error));

  float out[kTokens][kHidden];
  moeferry_combine_args combine = MOEFERRY_INIT(moeferry_combine_args);
  combine.x = got.x;
  combine.out = moeferry_dense(out, MOEFERRY_FLOAT32, kCpu, kTokens, kHidden);
  combine.routing = dispatched;
  combine.zero_copy = args->zero_copy;
  if (args->zero_copy) {
    OK(moeferry_combine_buffer(exchange, dispatched, MOEFERRY_FLOAT32, kHidden, NULL, &combine.x, &error));
  }
  run_experts(exchange, &got, combine.x.data);
  OK(moeferry_combine(exchange, &combine, NULL, &error));
  OK(moeferry_check(exchange, &error));
  moeferry_shape shape = MOEFERRY_INIT(moeferry_shape);
  OK(moeferry_dispatched_shape(dispatched, &shape, &error));
  CHECK(shape.rows == got.x.rows && shape.received == got.received && shape.tokens == kTokens);
  moeferry_dispatched_free(dispatched);

  for (int token = 0; token < kTokens; ++token) {
    const float factor = 0.5F * (float)(me->ids[token][0] + 1) + 2.0F * (float)(me->ids[token][1] + 1);
    for (int channel = 0; channel < kHidden; ++channel)
      CHECK(out[token][channel] == factor * me->x[token][channel]);
  }
  return shape;
}
