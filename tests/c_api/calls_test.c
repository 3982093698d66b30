/* Every call on one node, and what the C boundary refuses. */

#include <stdlib.h>
#include <string.h>

#include "ranks.h"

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

typedef struct {
  void* blocks[MOEFERRY_OUTPUT_ROW_WEIGHTS + 1];
  int64_t elements[MOEFERRY_OUTPUT_ROW_WEIGHTS + 1];
} Allocations;

/* Gives each output one block of the caller's. */
static void* allocate(void* context, int32_t output, int32_t dtype, int64_t rows, int64_t cols) {
  (void)dtype;
  Allocations* made = context;
  made->elements[output] = rows * cols;
  return made->blocks[output] = calloc((size_t)(rows * cols) + 2, sizeof(int64_t));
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
  CHECK(stats.network_bytes == 0);

  Allocations made = {{NULL}};
  args.allocate = allocate;
  args.allocate_context = &made;
  args.no_host_wait = args.split = 1;
  moeferry_shape planned = MOEFERRY_INIT(moeferry_shape);
  OK(moeferry_plan_shape(exchange, &args, &planned, &error));
  const moeferry_shape shape = round_trip(me, exchange, &args);
  CHECK(memcmp(&planned, &shape, sizeof(shape)) == 0);
  CHECK(shape.ranks == kRanks && shape.nodes == 1 && shape.top_k == kTopK && shape.has_weights);
  CHECK(made.elements[MOEFERRY_OUTPUT_ROWS] == planned.rows * kHidden);
  CHECK(made.elements[MOEFERRY_OUTPUT_SENT] == planned.sent_words);
  CHECK(made.elements[MOEFERRY_OUTPUT_RECEIVED] == planned.received_words);
  for (int output = 0; output <= MOEFERRY_OUTPUT_ROW_WEIGHTS; ++output) free(made.blocks[output]);

  args = make_dispatch_args(me);
  args.zero_copy = 1;
  round_trip(me, exchange, &args);
}

enum { kPoolBytes = 2 << 20 };

static uint64_t pool_misses(moeferry_exchange* exchange) {
  moeferry_error* error = NULL;
  moeferry_stats stats = MOEFERRY_INIT(moeferry_stats);
  OK(moeferry_read_stats(exchange, &stats, &error));
  return stats.pool_misses;
}

static void try_the_pool(moeferry_exchange* exchange) {
  moeferry_error* error = NULL;
  void* data[2] = {NULL, NULL};
  moeferry_memory* memory[2] = {NULL, NULL};
  for (int i = 0; i < 2; ++i) {
    OK(moeferry_allocate(exchange, kPoolBytes, NULL, &data[i], &memory[i], &error));
    CHECK(pool_misses(exchange) == (uint64_t)i);
    memset(data[i], i + 1, kPoolBytes);
  }
  int64_t freed = -1;
  OK(moeferry_sleep(exchange, NULL, &freed, &error));
  CHECK(freed >= 0 && moeferry_is_asleep(exchange));
  EXPECT(moeferry_release_pool(exchange, NULL, &error), MOEFERRY_INVALID_ARGUMENT, "asleep");
  OK(moeferry_wake(exchange, NULL, &error));
  CHECK(!moeferry_is_asleep(exchange));
  OK(moeferry_release_pool(exchange, NULL, &error));
  for (int i = 0; i < 2; ++i) {
    CHECK(((const char*)data[i])[kPoolBytes - 1] == i + 1);
    moeferry_memory_free(memory[i]);
  }
  EXPECT(moeferry_allocate(exchange, -1, NULL, data, memory, &error), MOEFERRY_INVALID_ARGUMENT,
         "bytes is -1");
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
  options.pool_bytes = kPoolBytes;
  OK(moeferry_exchange_create(group, &options, &exchange, &error));
  moeferry_group_free(group);
  try_each_mode(me, exchange);
  try_the_pool(exchange);

  const moeferry_dispatch_args args = make_dispatch_args(me);
  moeferry_dispatched* dispatched = NULL;
  CHECK(moeferry_dispatch(exchange, me->rank == 2 ? NULL : &args, &dispatched, &error) ==
        MOEFERRY_INVALID_ARGUMENT);
  const int32_t* blamed = NULL;
  CHECK(moeferry_error_ranks(error, &blamed) == 1 && blamed[0] == 2 && dispatched == NULL);
  moeferry_error_free(error);
  moeferry_dispatch_args of_another_release = args;
  if (me->rank == 0) of_another_release.size += 8;
  EXPECT(moeferry_dispatch(exchange, &of_another_release, &dispatched, &error), MOEFERRY_INVALID_ARGUMENT,
         me->rank == 0 ? "rebuild the program" : "rank 0");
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
  CHECK(moeferry_built_with_cuda() == EXPECTED_CUDA);
  CHECK(moeferry_check(NULL, NULL) == MOEFERRY_INVALID_ARGUMENT);
  EXPECT(moeferry_group_create(3, 2, all_gather, NULL, &group, &error), MOEFERRY_INVALID_ARGUMENT,
         "rank is 3");

  moeferry_options options = make_options();
  int64_t bytes = 0;
  OK(moeferry_arena_bytes_for(&options, 1, NULL, &bytes, &error));
  OK(moeferry_group_create_threads(1, &group, &error));
  OK(moeferry_exchange_create(group, &options, &exchange, &error));
  moeferry_info info = MOEFERRY_INIT(moeferry_info);
  OK(moeferry_exchange_info(exchange, &info, &error));
  CHECK(bytes > 0 && info.arena_bytes == bytes);
  moeferry_group_abort(group);
  EXPECT(moeferry_check(exchange, &error), MOEFERRY_ABORTED, "rank 0");
  moeferry_exchange_free(exchange);
  options.size += 8;
  EXPECT(moeferry_exchange_create(group, &options, &exchange, &error), MOEFERRY_INVALID_ARGUMENT,
         "rebuild the program");
  CHECK(exchange == NULL);
  moeferry_group_free(group);

  options = make_options();
  EXPECT(moeferry_arena_bytes_for(&options, -1, NULL, &bytes, &error), MOEFERRY_INVALID_ARGUMENT,
         "ranks is -1");
  options.size = offsetof(moeferry_options, reserved);
  EXPECT(moeferry_arena_bytes_for(&options, 1, NULL, &bytes, &error), MOEFERRY_INVALID_ARGUMENT,
         "use MOEFERRY_INIT");

  options = make_options();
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
  run_ranks(run_rank);
  return 0;
}
