/* Three ranks as threads, joined by the caller's own all-gather, through the shared library alone. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moeferry/moeferry.h"

enum { kRanks = 3, kTokens = 4, kHidden = 5, kExperts = 6, kTopK = 2, kLetterBytes = 1024 };

#define CHECK(condition) check((condition), #condition, __LINE__)
/* `call` passes `&error` as its last argument. */
#define EXPECT(call, status, words) expect_status((call), &error, (status), (words), __LINE__)
#define OK(call) EXPECT(call, MOEFERRY_OK, "")

static const moeferry_device kCpu = {MOEFERRY_DEVICE_CPU, 0};

typedef struct {
  pthread_barrier_t barrier;
  char letters[kRanks * kLetterBytes];
} Board;

typedef struct {
  Board* board;
  int rank;
  float x[kTokens][kHidden];
  int64_t ids[kTokens][kTopK];
  float weights[kTokens][kTopK];
} Rank;

static void check(int condition, const char* source, int line) {
  if (condition) return;
  fprintf(stderr, "line %d: %s\n", line, source);
  _Exit(1);
}

static void expect_status(moeferry_status actual, moeferry_error** error, moeferry_status expected,
                          const char* words, int line) {
  const char* message = moeferry_error_message(*error);
  check(actual == expected && strstr(message, words) != NULL, *error != NULL ? message : "no error", line);
  check((*error == NULL) == (actual == MOEFERRY_OK), "an error comes with a failure, and only then", line);
  moeferry_error_free(*error);
}

static int all_gather(void* context, const void* mine, void* all, size_t bytes) {
  const Rank* me = context;
  if (bytes > kLetterBytes) return 1;
  memcpy(me->board->letters + me->rank * bytes, mine, bytes);
  pthread_barrier_wait(&me->board->barrier);
  memcpy(all, me->board->letters, kRanks * bytes);
  pthread_barrier_wait(&me->board->barrier);
  return 0;
}

static int failing_all_gather(void* context, const void* mine, void* all, size_t bytes) {
  (void)context, (void)mine, (void)all, (void)bytes;
  return 42;
}

static int count_call(void* counter) {
  ++*(int*)counter;
  return 0;
}

static int place_on_last(void* context, const int32_t* survivors, int32_t ranks, int32_t* placement,
                         int32_t num_experts) {
  (void)context;
  CHECK(ranks == 2 && survivors[0] == 0 && survivors[1] == 2);
  for (int expert = 0; expert < num_experts; ++expert) placement[expert] = ranks - 1;
  return 0;
}

/* Gives each output one block of the caller's. */
static void* allocate(void* context, int32_t output, int32_t dtype, int64_t rows, int64_t cols) {
  (void)dtype;
  void** blocks = (void**)context;
  return blocks[output] = calloc((size_t)(rows * cols) + 2, sizeof(int64_t));
}

static moeferry_options make_options(void) {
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

static moeferry_dispatch_args make_dispatch_args(Rank* me) {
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

static void round_trip(Rank* me, moeferry_exchange* exchange, const moeferry_dispatch_args* args) {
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
  moeferry_dispatched_free(dispatched);

  for (int token = 0; token < kTokens; ++token) {
    const float factor = 0.5F * (float)(me->ids[token][0] + 1) + 2.0F * (float)(me->ids[token][1] + 1);
    for (int channel = 0; channel < kHidden; ++channel)
      CHECK(out[token][channel] == factor * me->x[token][channel]);
  }
}

static void try_each_mode(Rank* me, moeferry_exchange* exchange) {
  moeferry_error* error = NULL;
  moeferry_dispatch_args args = make_dispatch_args(me);
  round_trip(me, exchange, &args);

  uint64_t tokens[kExperts];
  moeferry_stats stats = MOEFERRY_INIT(moeferry_stats);
  stats.tokens_per_expert = tokens;
  stats.experts = kExperts;
  OK(moeferry_read_stats(exchange, &stats, &error));
  CHECK(stats.calls == 2 && tokens[2 * me->rank] == 4 && tokens[(2 * me->rank + 2) % kExperts] == 0);

  void* blocks[MOEFERRY_OUTPUT_ROW_WEIGHTS + 1] = {NULL};
  args.allocate = allocate;
  args.allocate_context = (void*)blocks;
  args.no_host_wait = args.split = 1;
  round_trip(me, exchange, &args);
  CHECK(blocks[MOEFERRY_OUTPUT_ROWS] != NULL);
  for (int output = 0; output <= MOEFERRY_OUTPUT_ROW_WEIGHTS; ++output) free(blocks[output]);

  args = make_dispatch_args(me);
  args.zero_copy = 1;
  round_trip(me, exchange, &args);
}

static void* run_rank(void* context) {
  Rank* me = context;
  moeferry_error* error = NULL;
  moeferry_group* group = NULL;
  moeferry_exchange* exchange = NULL;
  OK(moeferry_group_create(me->rank, kRanks, all_gather, me, &group, &error));

  /* What one rank gets wrong fails all, and names it. */
  moeferry_options options = make_options();
  if (me->rank == 1) options.size = 0;
  EXPECT(moeferry_exchange_create(group, &options, &exchange, &error), MOEFERRY_INVALID_ARGUMENT,
         "rank 1: options");
  options = make_options();
  OK(moeferry_exchange_create(group, &options, &exchange, &error));
  moeferry_group_free(group);
  try_each_mode(me, exchange);

  const moeferry_dispatch_args args = make_dispatch_args(me);
  moeferry_dispatched* dispatched = NULL;
  CHECK(moeferry_dispatch(exchange, me->rank == 2 ? NULL : &args, &dispatched, &error) ==
        MOEFERRY_INVALID_ARGUMENT);
  const int32_t* blamed = NULL;
  CHECK(moeferry_error_ranks(error, &blamed) == 1 && blamed[0] == 2 && dispatched == NULL);
  moeferry_error_free(error);
  round_trip(me, exchange, &args);

  int finalized = 0;
  OK(moeferry_attach(exchange, &finalized, count_call, &error));
  pthread_barrier_wait(&me->board->barrier);
  if (me->rank == 1) moeferry_abort_all(&exchange, 1);
  EXPECT(moeferry_barrier(exchange, NULL, &error), MOEFERRY_ABORTED, "rank 1");
  if (me->rank != 1) {
    moeferry_exchange* smaller = NULL;
    OK(moeferry_shrink(exchange, place_on_last, NULL, &smaller, &error));
    moeferry_info info = MOEFERRY_INIT(moeferry_info);
    OK(moeferry_exchange_info(smaller, &info, &error));
    CHECK(info.ranks == 2 && info.original_ranks[info.rank] == me->rank && info.timeout_seconds == 20);
    round_trip(me, smaller, &args);
    OK(moeferry_close(smaller, &error));
    moeferry_exchange_free(smaller);
  }
  moeferry_exchange_free(exchange);
  CHECK(finalized == 1);
  return NULL;
}

static void check_arguments(void) {
  moeferry_error* error = NULL;
  moeferry_group* group = NULL;
  moeferry_exchange* exchange = NULL;
  CHECK(strcmp(moeferry_version(), EXPECTED_VERSION) == 0);
  CHECK(moeferry_check(NULL, NULL) == MOEFERRY_INVALID_ARGUMENT);
  EXPECT(moeferry_group_create(3, 2, all_gather, NULL, &group, &error), MOEFERRY_INVALID_ARGUMENT,
         "rank is 3");

  /* A caller that was built against a later release. */
  struct {
    moeferry_options known;
    int64_t added;
  } later = {make_options(), 0};
  later.known.size = sizeof(later);
  int64_t bytes = 0;
  OK(moeferry_arena_bytes_for(&later.known, 1, &bytes, &error));
  OK(moeferry_group_create_threads(1, &group, &error));
  OK(moeferry_exchange_create(group, &later.known, &exchange, &error));
  moeferry_info info = MOEFERRY_INIT(moeferry_info);
  OK(moeferry_exchange_info(exchange, &info, &error));
  CHECK(bytes > 0 && info.arena_bytes == bytes);
  moeferry_group_abort(group);
  EXPECT(moeferry_check(exchange, &error), MOEFERRY_ABORTED, "rank 0");
  moeferry_exchange_free(exchange);
  later.added = 1;
  EXPECT(moeferry_exchange_create(group, &later.known, &exchange, &error), MOEFERRY_INVALID_ARGUMENT,
         "not know");
  CHECK(exchange == NULL);
  moeferry_group_free(group);

  const moeferry_options options = make_options();
  OK(moeferry_group_create(0, 1, failing_all_gather, NULL, &group, &error));
  EXPECT(moeferry_exchange_create(group, &options, &exchange, &error), MOEFERRY_SYSTEM_ERROR, "returned 42");
  moeferry_group_free(group);

  void* communicator = &bytes;
  OK(moeferry_finalize_communicators(NULL, 0, 0, NULL, &error));
  EXPECT(moeferry_finalize_communicators(&communicator, 1, 0, NULL, &error), MOEFERRY_INVALID_ARGUMENT,
         "libnccl");
}

int main(void) {
  check_arguments();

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
  return 0;
}
