/* Ranks 0 and 2 on one node and rank 1 on another, joined by a network of the caller's. */

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "ranks.h"

typedef struct Letter {
  struct Letter* next;
  uint64_t channel;
  int from;
  int to;
  int number; /* Among the letters between these two, from 1. */
  size_t bytes;
  char data[];
} Letter;

/* One rank's end of the network. */
typedef struct {
  int rank;
  int is_broken;
  int open_batches;
  int sent_to[kRanks];
  int expected_from[kRanks];
  uint64_t bytes_sent;
  moeferry_batch* abandoned;
} Port;

static pthread_mutex_t post_mutex = PTHREAD_MUTEX_INITIALIZER;
static Letter* post = NULL;

static void send_letter(Port* port, uint64_t channel, const moeferry_transfer* transfer) {
  Letter* letter = malloc(sizeof(Letter) + transfer->bytes);
  *letter =
      (Letter){NULL, channel, port->rank, transfer->peer, ++port->sent_to[transfer->peer], transfer->bytes};
  memcpy(letter->data, transfer->data, transfer->bytes);
  port->bytes_sent += transfer->bytes;
  pthread_mutex_lock(&post_mutex);
  letter->next = post;
  post = letter;
  pthread_mutex_unlock(&post_mutex);
}

static int receive_letter(const Port* port, uint64_t channel, int number, const moeferry_transfer* transfer) {
  pthread_mutex_lock(&post_mutex);
  Letter** at = &post;
  while (*at != NULL && ((*at)->number != number || (*at)->from != transfer->peer || (*at)->to != port->rank))
    at = &(*at)->next;
  Letter* letter = *at;
  if (letter != NULL) *at = letter->next;
  pthread_mutex_unlock(&post_mutex);
  if (letter == NULL) return 0;
  CHECK(letter->channel == channel && letter->bytes == transfer->bytes);
  memcpy(transfer->data, letter->data, letter->bytes);
  free(letter);
  return 1;
}

/* A batch's state has the number of the letter that each receive awaits, or 0 once that has come. */
static int start(void* context, moeferry_batch* batch) {
  Port* port = context;
  CHECK(batch->size >= offsetof(moeferry_batch, state) + sizeof(void*) && batch->state == NULL);
  ++port->open_batches;
  if (port->is_broken) return 7;
  int* awaited = batch->state = calloc(batch->receive_count + 1, sizeof(int));
  for (size_t i = 0; i < batch->receive_count; ++i)
    awaited[i] = ++port->expected_from[batch->receives[i].peer];
  for (size_t i = 0; i < batch->send_count; ++i) send_letter(port, batch->channel, &batch->sends[i]);
  return 0;
}

static int wait_for(void* port, moeferry_batch* batch, double seconds, int32_t* ended) {
  int* awaited = batch->state;
  *ended = 1;
  for (size_t i = 0; i < batch->receive_count; ++i) {
    if (awaited[i] != 0 && receive_letter(port, batch->channel, awaited[i], &batch->receives[i]))
      awaited[i] = 0;
    if (awaited[i] != 0) *ended = 0;
  }
  if (!*ended && seconds > 0) sched_yield();
  return 0;
}

static void release(void* context, moeferry_batch* batch) {
  Port* port = context;
  --port->open_batches;
  free(batch->state);
  if (port->is_broken) {
    port->abandoned = batch;
  } else {
    moeferry_batch_free(batch);
  }
}

static void check_topology(const moeferry_exchange* exchange, const moeferry_options* options) {
  moeferry_error* error = NULL;
  moeferry_info info = MOEFERRY_INIT(moeferry_info);
  OK(moeferry_exchange_info(exchange, &info, &error));
  CHECK(info.nodes == 2 && strcmp(moeferry_transport_name(info.network), "host") == 0);
  CHECK(info.host_wait_network == MOEFERRY_TRANSPORT_HOST && strcmp(info.why_not_gin, "") == 0);

  const int32_t nodes[kRanks] = {7, 3, 7};
  int64_t bytes = 0;
  OK(moeferry_arena_bytes_for(options, kRanks, nodes, &bytes, &error));
  CHECK(bytes == info.arena_bytes);

  moeferry_path path = MOEFERRY_INIT(moeferry_path);
  OK(moeferry_path_between(exchange, 1, 2, &path, &error));
  CHECK(path.from_node == 1 && path.from_rail == 0 && path.to_node == 0 && path.to_rail == 1);
  CHECK(path.transport == MOEFERRY_TRANSPORT_HOST && path.carrier == 0);
  OK(moeferry_path_between(exchange, 2, 0, &path, &error));
  CHECK(path.transport == MOEFERRY_TRANSPORT_MEMORY && path.carrier == 2);
  EXPECT(moeferry_path_between(exchange, 0, kRanks, &path, &error), MOEFERRY_INVALID_ARGUMENT, "to is 3");
}

static void* run_rank(void* context) {
  Rank* me = context;
  moeferry_error* error = NULL;
  moeferry_group* group = NULL;
  moeferry_exchange* exchange = NULL;
  OK(moeferry_group_create(me->rank, kRanks, all_gather, me, &group, &error));
  Port port = {me->rank};
  moeferry_network network = MOEFERRY_INIT(moeferry_network);
  network.context = &port;
  network.start = start;
  network.wait = wait_for;
  EXPECT(moeferry_group_set_network(group, &network, &error), MOEFERRY_INVALID_ARGUMENT, "release");
  network.release = release;
  OK(moeferry_group_set_network(group, &network, &error));

  moeferry_options options = make_options();
  options.node = me->rank == 1 ? "east" : "west";
  options.transport = MOEFERRY_TRANSPORT_MEMORY;
  EXPECT(moeferry_exchange_create(group, &options, &exchange, &error), MOEFERRY_INVALID_ARGUMENT,
         "ranks 0 and 1 differ");
  options.transport = MOEFERRY_TRANSPORT_HOST;
  OK(moeferry_exchange_create(group, &options, &exchange, &error));
  moeferry_group_free(group);
  check_topology(exchange, &options);

  const moeferry_dispatch_args args = make_dispatch_args(me);
  const moeferry_shape shape = round_trip(me, exchange, &args);
  const int carried[kRanks] = {2, 3, 1};
  CHECK(shape.nodes == 2 && shape.host_waited && shape.carried == carried[me->rank]);
  moeferry_stats stats = MOEFERRY_INIT(moeferry_stats);
  OK(moeferry_read_stats(exchange, &stats, &error));
  CHECK(port.bytes_sent > 0 && stats.network_bytes == port.bytes_sent);

  /* A network that fails ends the call on every rank, and may keep its bytes past the end of the exchange. */
  pthread_barrier_wait(&me->board->barrier);
  port.is_broken = me->rank == 1;
  if (port.is_broken) {
    EXPECT(moeferry_barrier(exchange, NULL, &error), MOEFERRY_SYSTEM_ERROR, "start callback returned 7");
  } else {
    CHECK(moeferry_barrier(exchange, NULL, NULL) != MOEFERRY_OK);
  }
  moeferry_exchange_free(exchange);
  CHECK(port.open_batches == 0);
  if (port.is_broken) memset(port.abandoned->receives[0].data, 0, port.abandoned->receives[0].bytes);
  moeferry_batch_free(port.abandoned);
  return NULL;
}

int main(void) {
  run_ranks(run_rank);
  return 0;
}
