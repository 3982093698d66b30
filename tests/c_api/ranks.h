#ifndef MOEFERRY_TESTS_RANKS_H
#define MOEFERRY_TESTS_RANKS_H

/* Three ranks as threads, joined by the caller's own all-gather, through the shared library alone. */

#include <moeferry/moeferry.h>
#include <pthread.h>

enum { kRanks = 3, kTokens = 4, kHidden = 5, kExperts = 6, kTopK = 2, kLetterBytes = 4096 };

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
/* `call` passes `&error` as its last argument. */
#define EXPECT(call, status, words) expect_status((call), &error, (status), (words), __FILE__, __LINE__)
#define OK(call) EXPECT(call, MOEFERRY_OK, "")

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

void check(int condition, const char* source, const char* file, int line);
void expect_status(moeferry_status actual, moeferry_error** error, moeferry_status expected,
                   const char* words, const char* file, int line);

/* Gives each thread its Rank, which is also the context of all_gather(). */
void run_ranks(void* (*run_rank)(void* rank));
int all_gather(void* context, const void* mine, void* all, size_t bytes);

moeferry_options make_options(void);
moeferry_dispatch_args make_dispatch_args(Rank* me);
/* Dispatches, runs the experts, combines and checks the result. Returns the routing's shape. */
moeferry_shape round_trip(Rank* me, moeferry_exchange* exchange, const moeferry_dispatch_args* args);

#endif
