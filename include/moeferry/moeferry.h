#ifndef MOEFERRY_MOEFERRY_H
#define MOEFERRY_MOEFERRY_H

/* The C API of moeferry. It mirrors the C++ headers beside it, which describe each field and function in
 * full. A function's comment names its C++ counterpart, which says what the call synchronises, what it keeps
 * alive and what it throws. The comment on class Exchange in exchange.hpp has the rules for threads, streams
 * and late errors.
 *
 * - A function that can fail returns a status. Its last argument may be null; otherwise it receives null on
 *   success, and on failure an error that the caller frees. Each C++ exception becomes the status of the same
 *   name; a required pointer that is null gives MOEFERRY_INVALID_ARGUMENT.
 * - Zero a struct that has a `size` field and set that, as MOEFERRY_INIT does; zero is the default of every
 *   field. The size stops a program that was built with another release's header. Fields named `reserved`
 *   are ignored.
 * - Callbacks return 0 for success, unless stated otherwise. */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEFERRY_API __attribute__((visibility("default")))
/* moeferry_options options = MOEFERRY_INIT(moeferry_options); */
#define MOEFERRY_INIT(type) {sizeof(type)}

typedef enum moeferry_status {
  MOEFERRY_OK = 0,
  MOEFERRY_INVALID_ARGUMENT = 1,
  MOEFERRY_MISMATCH = 2,
  MOEFERRY_PEER_TIMEOUT = 3,
  MOEFERRY_PEER_LOST = 4,
  MOEFERRY_ABORTED = 5,
  MOEFERRY_SYSTEM_ERROR = 6
} moeferry_status;

/* Values of the fields named `dtype`. */
enum {
  MOEFERRY_BFLOAT16,
  MOEFERRY_FLOAT16,
  MOEFERRY_FLOAT32,
  MOEFERRY_FLOAT8_E4M3,
  MOEFERRY_FLOAT8_E5M2,
  MOEFERRY_FLOAT8_E8M0,
  MOEFERRY_FLOAT4_E2M1X2,
  MOEFERRY_UINT8,
  MOEFERRY_INT8,
  MOEFERRY_INT32,
  MOEFERRY_INT64
};
enum { MOEFERRY_DEVICE_CPU, MOEFERRY_DEVICE_CUDA };
enum { MOEFERRY_LAYOUT_EXPERT, MOEFERRY_LAYOUT_RANK, MOEFERRY_LAYOUT_SLAB, MOEFERRY_LAYOUT_PADDED };
enum {
  MOEFERRY_QUANTIZE_NONE,
  MOEFERRY_QUANTIZE_FP8,
  MOEFERRY_QUANTIZE_FP8_POWER_OF_TWO,
  MOEFERRY_QUANTIZE_FP8_UE8M0,
  MOEFERRY_QUANTIZE_MXFP8,
  MOEFERRY_QUANTIZE_NVFP4
};
enum { MOEFERRY_REDUCE_PER_RANK, MOEFERRY_REDUCE_AT_HOME };
enum {
  MOEFERRY_TRANSPORT_AUTO,
  MOEFERRY_TRANSPORT_MEMORY,
  MOEFERRY_TRANSPORT_NCCL,
  MOEFERRY_TRANSPORT_GIN,
  MOEFERRY_TRANSPORT_HOST
};
/* What an allocator is asked for. The first two hold the routing. Later releases may ask for more. */
enum {
  MOEFERRY_OUTPUT_SENT,
  MOEFERRY_OUTPUT_RECEIVED,
  MOEFERRY_OUTPUT_ROWS,
  MOEFERRY_OUTPUT_SCALES,
  MOEFERRY_OUTPUT_TOPK_IDX,
  MOEFERRY_OUTPUT_ROW_WEIGHTS
};

typedef struct moeferry_error moeferry_error;
typedef struct moeferry_group moeferry_group;
typedef struct moeferry_exchange moeferry_exchange;
/* The outputs and the routing of one dispatch. */
typedef struct moeferry_dispatched moeferry_dispatched;
/* Keeps the memory from moeferry_allocate() alive. */
typedef struct moeferry_memory moeferry_memory;

typedef struct moeferry_device {
  int32_t kind;
  int32_t index;
} moeferry_device;

/* A borrowed array. Strides count elements. All zeros stand for "not given". */
typedef struct moeferry_matrix {
  void* data;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
  moeferry_device device;
  int32_t dtype;
  int32_t reserved;
} moeferry_matrix;

typedef struct moeferry_options {
  size_t size;
  moeferry_device device;
  const int32_t* placement; /* Null, or the rank of each of `num_experts` experts. */
  int32_t num_experts;
  int32_t top_k;
  int64_t hidden;
  int64_t max_tokens;
  int32_t dtype;
  int32_t num_sms;
  int64_t arena_bytes;
  int64_t split_tokens;
  int64_t zero_copy_rows;
  int32_t zero_copy_slots;
  int32_t maskable;
  double timeout_seconds;
  int (*interrupted)(void* context); /* Not 0 aborts the exchange. */
  void* interrupted_context;
  const char* node; /* Null, or the name of this rank's machine. */
  int32_t transport;
  int32_t reserved;
  double replay_timeout_seconds;
  int32_t trap_on_error;
  int32_t local_sms;  /* 0 takes the default. A negative number keeps every call within `num_sms`. */
  int64_t pool_bytes; /* 0 takes the default. A negative number leaves the pool out. */
  int32_t at_home_top_k;
  int32_t reserved2;
} moeferry_options;

typedef struct moeferry_dispatch_args {
  size_t size;
  moeferry_matrix x;
  moeferry_matrix scales;
  moeferry_matrix topk_idx;
  moeferry_matrix topk_weights;
  const moeferry_dispatched* routing; /* Repeats this routing with new rows. */
  int32_t layout;
  int32_t num_experts;
  int32_t alignment;
  int32_t no_zero_padding;
  int32_t quantize;
  int32_t column_major_scales;
  int32_t no_host_wait;
  int32_t zero_copy;
  int64_t max_tokens;
  int64_t capacity;
  /* Optional. Returns a dense, 16-byte aligned array that stays the caller's. Null is a failure, unless the
   * array is empty. */
  void* (*allocate)(void* context, int32_t output, int32_t dtype, int64_t rows, int64_t cols);
  void* allocate_context;
  void* stream;
  int32_t num_sms;
  int32_t split;
  int32_t tiled_scales;
  int32_t reserved;
} moeferry_dispatch_args;

/* What the host knows about a routing. */
typedef struct moeferry_shape {
  size_t size;
  uint64_t exchange_id;
  int32_t layout;
  int32_t ranks;
  int32_t num_experts;
  int32_t local_experts;
  int32_t top_k;
  int32_t alignment;
  int32_t has_weights;
  int32_t nodes;
  int32_t carried;
  int32_t host_waited;
  int64_t tokens;
  int64_t max_tokens;
  int64_t capacity;
  int64_t received;
  int64_t rows;
  /* The 4-byte words that an allocator is asked for as MOEFERRY_OUTPUT_SENT and MOEFERRY_OUTPUT_RECEIVED. */
  int64_t sent_words;
  int64_t received_words;
} moeferry_shape;

/* The outputs of a dispatch. Its pointers last as long as the moeferry_dispatched; arrays from an `allocate`
 * callback stay the caller's. */
typedef struct moeferry_outputs {
  size_t size;
  moeferry_matrix x;
  moeferry_matrix scales;
  moeferry_matrix topk_idx;
  moeferry_matrix row_weights;
  int64_t local_experts;
  int64_t received; /* Tokens: exact after a host wait, else an upper bound. */
  /* On the exchange's device. */
  const int32_t* counts;      /* [local_experts] */
  const int32_t* offsets;     /* [local_experts] */
  const int32_t* rank_starts; /* [ranks + 1] */
  const int32_t* sources;     /* [received, 4]: source rank, source token, two private words. */
  const int32_t* slot_rows;   /* [received, top_k] */
  const float* weights;       /* [received, top_k] */
  /* On the host: [local_experts] after a host wait. Null without one, or without experts. */
  const int32_t* host_counts;
  uint64_t ticket;
} moeferry_outputs;

typedef struct moeferry_combine_args {
  size_t size;
  moeferry_matrix x;
  moeferry_matrix out;
  moeferry_matrix bias[2];
  moeferry_matrix topk_weights;
  const moeferry_dispatched* routing;
  int32_t rank_layout;
  int32_t unweighted;
  int32_t reduction;
  int32_t fp8_wire;
  int32_t zero_copy;
  int32_t reserved;
  void* stream;
  int32_t num_sms;
  int32_t split;
  moeferry_matrix slot_weights;
  moeferry_matrix signals;
  int64_t signal_rows;
  int64_t signal_value;
} moeferry_combine_args;

typedef struct moeferry_info {
  size_t size;
  int32_t rank;
  int32_t ranks;
  const int32_t* original_ranks; /* [ranks]; lasts as long as the exchange. */
  int64_t num_experts;
  int64_t arena_bytes;
  uint64_t id;
  double timeout_seconds;
  int32_t nodes;
  int32_t network;           /* The transport that joins the nodes. */
  const char* why_not_gin;   /* Topology::why_not_gin(); lasts as long as the exchange. */
  int32_t host_wait_network; /* Topology::host_wait_network(). */
  int32_t reserved;
} moeferry_info;

/* The path of rows from one rank to another. A rail is a rank's place among those of its node. */
typedef struct moeferry_path {
  size_t size;
  int32_t from_node;
  int32_t from_rail;
  int32_t to_node;
  int32_t to_rail;
  int32_t transport;
  int32_t carrier; /* The rank through which the rows enter `to_node`. */
} moeferry_path;

/* The caller supplies the arrays and their lengths. Longer arrays are padded with zeros. */
typedef struct moeferry_stats {
  size_t size;
  uint64_t calls;
  uint64_t* tokens_per_expert;
  size_t experts;
  double* wait_seconds;
  size_t ranks;
  uint64_t network_bytes;
  uint64_t pooled_calls;
  uint64_t pool_misses;
} moeferry_stats;

typedef struct moeferry_transfer {
  void* data;
  size_t bytes; /* The same on both sides, and never 0. */
  int32_t peer; /* A rank of the group. */
  int32_t reserved;
} moeferry_transfer;

/* Transfers that start together. Within a channel, which stands for one exchange, transfers between two ranks
 * pair up in the order in which they were started. The library makes the batch, and sets `size`. */
typedef struct moeferry_batch {
  size_t size;
  uint64_t channel;
  const moeferry_transfer* sends;
  size_t send_count;
  const moeferry_transfer* receives;
  size_t receive_count;
  void* state; /* For the network's own use; null at first. */
} moeferry_batch;

/* Moves bytes between CPU ranks of different nodes. A failure of `start` or `wait` ends the exchange. */
typedef struct moeferry_network {
  size_t size;
  void* context; /* Must outlive the exchanges that use the network. */
  /* Starts the transfers, and waits for none. */
  int (*start)(void* context, moeferry_batch* batch);
  /* Waits at most `seconds`, and sets `*ended` to 1 if every transfer has ended. */
  int (*wait)(void* context, moeferry_batch* batch, double seconds, int32_t* ended);
  /* Called once for each batch, and must not block: after a failure the transfers may not have ended. The
   * batch and its bytes last until they are given to moeferry_batch_free(), now or later, on any thread. */
  void (*release)(void* context, moeferry_batch* batch);
} moeferry_network;

/* Group::AllGather: writes every rank's `mine`, in rank order, to `all`. It needs a deadline of its own. */
typedef int (*moeferry_all_gather)(void* context, const void* mine, void* all, size_t bytes_per_rank);
/* Given the survivors' old ranks, writes the new rank of each expert to `placement`. */
typedef int (*moeferry_place)(void* context, const int32_t* survivors, int32_t ranks, int32_t* placement,
                              int32_t num_experts);

static inline moeferry_matrix moeferry_dense(const void* data, int32_t dtype, moeferry_device device,
                                             int64_t rows, int64_t cols) {
  const moeferry_matrix matrix = {(void*)(uintptr_t)data, rows, cols, cols, 1, device, dtype, 0};
  return matrix;
}

/* These four wait for nothing and cannot fail. Their strings are static. */
MOEFERRY_API const char* moeferry_version(void);
MOEFERRY_API int32_t moeferry_built_with_cuda(void);
MOEFERRY_API int32_t moeferry_cuda_device_count(void);
MOEFERRY_API const char* moeferry_transport_name(int32_t transport);

/* The message lasts as long as `error`. A null error gives "". */
MOEFERRY_API const char* moeferry_error_message(const moeferry_error* error);
/* Points `*ranks` at the ranks at fault, which last as long as `error`, and returns how many there are. */
MOEFERRY_API int32_t moeferry_error_ranks(const moeferry_error* error, const int32_t** ranks);
MOEFERRY_API void moeferry_error_free(moeferry_error* error);

/* Group::Group(). Local. `context` must last as long as exchanges are created from the group. */
MOEFERRY_API moeferry_status moeferry_group_create(int32_t rank, int32_t ranks,
                                                   moeferry_all_gather all_gather, void* context,
                                                   moeferry_group** group, moeferry_error** error);
/* Group::threads(). Fills `groups` with one group for each of `ranks` threads; free each of them. */
MOEFERRY_API moeferry_status moeferry_group_create_threads(int32_t ranks, moeferry_group** groups,
                                                           moeferry_error** error);
/* Group::set_network(). Lets later exchanges on the CPU span nodes. `network` is copied. */
MOEFERRY_API moeferry_status moeferry_group_set_network(moeferry_group* group,
                                                        const moeferry_network* network,
                                                        moeferry_error** error);
/* Frees a batch that was handed to `release`, once the network no longer touches its bytes. */
MOEFERRY_API void moeferry_batch_free(moeferry_batch* batch);
/* Group::abort(). */
MOEFERRY_API void moeferry_group_abort(const moeferry_group* group);
/* Frees the group. Its exchanges live on. */
MOEFERRY_API void moeferry_group_free(moeferry_group* group);

/* arena_bytes_for(). `nodes` is null for one node, else [ranks]: ranks with equal numbers share a node. */
MOEFERRY_API moeferry_status moeferry_arena_bytes_for(const moeferry_options* options, int32_t ranks,
                                                      const int32_t* nodes, int64_t* bytes,
                                                      moeferry_error** error);
/* Exchange::Exchange(). Collective: blocks until every rank has called it. `options` is copied, but its
 * `interrupted_context` must outlive the exchange and its successors from moeferry_shrink(). */
MOEFERRY_API moeferry_status moeferry_exchange_create(const moeferry_group* group,
                                                      const moeferry_options* options,
                                                      moeferry_exchange** exchange, moeferry_error** error);
/* Exchange's rank(), size() and the like. Local, waits for nothing, and also works after a close. */
MOEFERRY_API moeferry_status moeferry_exchange_info(const moeferry_exchange* exchange, moeferry_info* info,
                                                    moeferry_error** error);
/* Topology::path() and carrier(). Local; fails if a rank is out of range. */
MOEFERRY_API moeferry_status moeferry_path_between(const moeferry_exchange* exchange, int32_t from,
                                                   int32_t to, moeferry_path* path, moeferry_error** error);
/* Exchange::experts_of(). Writes up to `capacity` of a rank's expert ids, and their full
 * number to `count`. */
MOEFERRY_API moeferry_status moeferry_experts_of(const moeferry_exchange* exchange, int32_t rank,
                                                 int32_t num_experts, int32_t* experts, int32_t capacity,
                                                 int32_t* count, moeferry_error** error);

/* Exchange::plan_shape(): the shape that a dispatch without a host wait would produce. Touches no data. */
MOEFERRY_API moeferry_status moeferry_plan_shape(const moeferry_exchange* exchange,
                                                 const moeferry_dispatch_args* args, moeferry_shape* shape,
                                                 moeferry_error** error);
/* Exchange::dispatch(). Collective. `*dispatched` owns the outputs that the library allocated. */
MOEFERRY_API moeferry_status moeferry_dispatch(moeferry_exchange* exchange,
                                               const moeferry_dispatch_args* args,
                                               moeferry_dispatched** dispatched, moeferry_error** error);
/* These two are local and wait for nothing: device arrays are ready only once the dispatch has run. */
MOEFERRY_API moeferry_status moeferry_dispatched_outputs(const moeferry_dispatched* dispatched,
                                                         moeferry_outputs* outputs, moeferry_error** error);
MOEFERRY_API moeferry_status moeferry_dispatched_shape(const moeferry_dispatched* dispatched,
                                                       moeferry_shape* shape, moeferry_error** error);
/* Frees the routing, and the outputs that the library allocated. */
MOEFERRY_API void moeferry_dispatched_free(moeferry_dispatched* dispatched);
/* Exchange::combine(). Collective. `ticket` may be null. */
MOEFERRY_API moeferry_status moeferry_combine(moeferry_exchange* exchange, const moeferry_combine_args* args,
                                              uint64_t* ticket, moeferry_error** error);
/* Exchange::combine_buffer(). The buffer stays mapped as long as `dispatched`, a zero-copy dispatch. */
MOEFERRY_API moeferry_status moeferry_combine_buffer(moeferry_exchange* exchange,
                                                     const moeferry_dispatched* dispatched, int32_t dtype,
                                                     int64_t hidden, void* stream, moeferry_matrix* buffer,
                                                     moeferry_error** error);
/* Exchange::finish(). */
MOEFERRY_API moeferry_status moeferry_finish(moeferry_exchange* exchange, uint64_t ticket, void* stream,
                                             moeferry_error** error);
/* Exchange::barrier(). Collective. */
MOEFERRY_API moeferry_status moeferry_barrier(moeferry_exchange* exchange, void* stream,
                                              moeferry_error** error);
/* Exchange::allocate(). `*data` is valid until `*memory` is freed. */
MOEFERRY_API moeferry_status moeferry_allocate(moeferry_exchange* exchange, int64_t bytes, void* stream,
                                               void** data, moeferry_memory** memory, moeferry_error** error);
MOEFERRY_API void moeferry_memory_free(moeferry_memory* memory);
/* Exchange::release_pool(). Collective; the host waits for every rank. */
MOEFERRY_API moeferry_status moeferry_release_pool(moeferry_exchange* exchange, void* stream,
                                                   moeferry_error** error);
/* Exchange::sleep() and wake(). Collective; the host waits for every rank. `freed_bytes` may be NULL. */
MOEFERRY_API moeferry_status moeferry_sleep(moeferry_exchange* exchange, void* stream, int64_t* freed_bytes,
                                            moeferry_error** error);
MOEFERRY_API moeferry_status moeferry_wake(moeferry_exchange* exchange, void* stream, moeferry_error** error);
/* 1 between them, else 0; also for NULL. */
MOEFERRY_API int32_t moeferry_is_asleep(const moeferry_exchange* exchange);
/* Exchange::reject(). */
MOEFERRY_API moeferry_status moeferry_reject(moeferry_exchange* exchange, void* stream,
                                             moeferry_error** error);
/* Exchange::check(). The host waits for this rank's queued eager calls. */
MOEFERRY_API moeferry_status moeferry_check(moeferry_exchange* exchange, moeferry_error** error);
/* Exchange::stats(). The host waits for this rank's queued eager calls. */
MOEFERRY_API moeferry_status moeferry_read_stats(moeferry_exchange* exchange, moeferry_stats* stats,
                                                 moeferry_error** error);
/* Exchange::set_masked(). */
MOEFERRY_API moeferry_status moeferry_set_masked(moeferry_exchange* exchange, int32_t rank, int32_t masked,
                                                 void* stream, moeferry_error** error);
/* Exchange::copy_mask(). `mask` is [ranks] on the exchange's device, and must live until the
 * write has run. */
MOEFERRY_API moeferry_status moeferry_copy_mask(moeferry_exchange* exchange, int32_t* mask, void* stream,
                                                moeferry_error** error);

/* Exchange::attach(). `finalize(resource)` runs once, when the exchange is closed or aborted. */
MOEFERRY_API moeferry_status moeferry_attach(moeferry_exchange* exchange, void* resource,
                                             int (*finalize)(void* resource), moeferry_error** error);
/* Exchange::shrink(). Blocks until the survivors agree. `place` may be null, and is asked again if a further
 * rank fails meanwhile. `exchange` is closed, and must still be freed. */
MOEFERRY_API moeferry_status moeferry_shrink(moeferry_exchange* exchange, moeferry_place place, void* context,
                                             moeferry_exchange** smaller, moeferry_error** error);
/* Exchange::abort(). The exchange must still be freed. */
MOEFERRY_API void moeferry_abort(moeferry_exchange* exchange);
/* abort_all(). The exchanges must still be freed. */
MOEFERRY_API void moeferry_abort_all(moeferry_exchange* const* exchanges, size_t count);
/* Exchange::close(). The exchange must still be freed. */
MOEFERRY_API moeferry_status moeferry_close(moeferry_exchange* exchange, moeferry_error** error);
/* Closes the exchange if it is open, logging any error. Like every free and abort, it ignores null. */
MOEFERRY_API void moeferry_exchange_free(moeferry_exchange* exchange);

/* finalize_communicators() in nccl.hpp: ends NCCL or RCCL communicators in one NCCL group, and waits for the
 * other ranks. `timeout_seconds` 0 takes 30; `library` may be null. */
MOEFERRY_API moeferry_status moeferry_finalize_communicators(void* const* communicators, size_t count,
                                                             double timeout_seconds, const char* library,
                                                             moeferry_error** error);

#ifdef __cplusplus
}
#endif

#endif
