/* Ranks: how they reach each other, and what they exchange. moebit/parallel.h has the layer.
 *
 * Every rank makes the same calls in the same order. A call starts the rank's part and
 * moebit_comm_wait() ends it; the tensors must stay as they are in between. One thread plays
 * emulated ranks by starting the call on each and then waiting on each.
 *
 * A call that one rank refuses, or about which the ranks disagree, fails on all of them, writes no
 * output and leaves them in step. No wait follows a start that failed. Messages are the context's
 * last error. These calls wait for the context's stream, so they cannot be captured in a graph. */
#ifndef MOEBIT_COMM_H
#define MOEBIT_COMM_H

#include "moebit/context.h"
#include "moebit/layout.h"
#include "moebit/tensor.h"

#define MOEBIT_MAX_COMM_RANKS 256
#define MOEBIT_MAX_PAYLOADS 8

/* One rank's end of a group of ranks. */
typedef struct moebit_comm moebit_comm;

/* All give the same bits. MPI and NCCL are loaded when they are first asked for. */
typedef enum moebit_transport {
    MOEBIT_TRANSPORT_EMULATED, /* see moebit_comm_emulate() */
    MOEBIT_TRANSPORT_MPI,
    MOEBIT_TRANSPORT_CALLBACK, /* the caller's `exchange` */
    /* For the cuda backend. Their ranks meet through `exchange` if there is one, else MPI. */
    MOEBIT_TRANSPORT_NCCL,
    MOEBIT_TRANSPORT_PEER, /* one-sided writes to CUDA IPC memory, on one machine */
} moebit_transport;

/* What goes to one rank and what comes from it, in host memory. Either may be empty. */
typedef struct moebit_message {
    const void *send;
    size_t send_bytes;
    void *receive;
    size_t receive_bytes;
} moebit_message;

/* Moves a message for each rank, of which the caller's own is empty, and returns 0; or returns
 * something else within `timeout_seconds`. Every rank is called, even with nothing to move. */
typedef int (*moebit_exchange_function)(void *user, const moebit_message *messages,
                                        double timeout_seconds);

typedef struct moebit_comm_config {
    size_t size;
    moebit_transport transport; /* default mpi */
    int32_t rank;               /* with `exchange`; MPI knows its own */
    int32_t ranks;              /* likewise */
    /* As MPI_Comm_c2f() gives it; default -1, the world. MPI is started if it has not been, which
     * has no time limit, and is then finalized at exit. */
    int32_t mpi_comm;
    double timeout_seconds; /* for each wait on other ranks; default 300 */
    moebit_exchange_function exchange;
    void *user;
} moebit_comm_config;

MOEBIT_API void moebit_comm_defaults(moebit_comm_config *config, size_t size);

/* Waits for the other ranks. The context must outlive the comm. On failure `*comm` is NULL. */
MOEBIT_API moebit_status moebit_comm_create(moebit_context *context,
                                            const moebit_comm_config *config, moebit_comm **comm);

/* Fills `comms` with that many ranks, or with NULLs. They share the context and its one thread. */
MOEBIT_API moebit_status moebit_comm_emulate(moebit_context *context, int32_t ranks,
                                             moebit_comm **comms);

/* NULL is allowed. Emulated ranks are destroyed one by one, in any order. */
MOEBIT_API void moebit_comm_destroy(moebit_comm *comm);

/* The configuration with the rank and their number filled in. Owned by the comm. */
MOEBIT_API const moebit_comm_config *moebit_comm_settings(const moebit_comm *comm);

/* Ends the call that was started, if any. MOEBIT_IO_ERROR means that a rank did not answer in time,
 * which closes the comm, or that an emulated one has not started the call, which drops it. */
MOEBIT_API moebit_status moebit_comm_wait(moebit_comm *comm);

/* For a rank that cannot go on: the others' next call fails with `status` and `reason`, and the
 * comm is closed on all of them. Needs no wait, and does nothing to a closed comm. */
MOEBIT_API void moebit_comm_abort(moebit_comm *comm, moebit_status status, const char *reason);

/* Totals since the comm was made. Bytes are those of rows to and from other ranks. Set `size`
 * before a call. */
typedef struct moebit_traffic {
    size_t size;
    int64_t exchanges;
    int64_t bytes_sent;
    int64_t bytes_received;
} moebit_traffic;

MOEBIT_API moebit_status moebit_comm_traffic(const moebit_comm *comm, moebit_traffic *traffic);

typedef struct moebit_range {
    int64_t first;
    int64_t count;
} moebit_range;

/* Linear placement: a rank's share of `count` things, of which the first ranks get one more. */
MOEBIT_API moebit_range moebit_linear_share(int64_t count, int32_t ranks, int32_t rank);

/* Sequence parallelism: chunks of ceil(count / ranks), so that the last ones are short or empty. */
MOEBIT_API moebit_range moebit_sequence_share(int64_t count, int32_t ranks, int32_t rank);

MOEBIT_API moebit_status moebit_barrier(moebit_comm *comm);

typedef struct moebit_all_gather_args {
    size_t size;
    moebit_tensor x; /* any type, [T, C]; T may differ between the ranks */
    moebit_tensor y; /* out: [the sum of T, C], in rank order */
} moebit_all_gather_args;

MOEBIT_API void moebit_all_gather_defaults(moebit_all_gather_args *args, size_t size);
MOEBIT_API moebit_status moebit_all_gather(moebit_comm *comm, const moebit_all_gather_args *args);

/* The all-to-all: R ranks own E experts by moebit_linear_share(); a rank has T <= M tokens. */

typedef struct moebit_payload {
    moebit_tensor sent; /* any type, [T, C] */
    /* out: [R, M, C]; each source's tokens in their order, then rows of zeros */
    moebit_tensor received;
    moebit_scale_layout scale_layout; /* of `received`, as one matrix [R * M, C]; default linear */
} moebit_payload;

/* A token's row of every payload goes once to each rank that owns one of its experts. */
typedef struct moebit_dispatch_args {
    size_t size;
    int32_t num_experts; /* required; at least R */
    int32_t max_tokens;  /* M; required */
    int32_t payload_count;
    int32_t id_payload; /* an I32 payload whose unused rows hold invalid_id; default -1, none */
    int32_t invalid_id; /* default -1 */

    moebit_tensor topk_ids; /* I32 or I64 [T, K]; -1 goes nowhere, other unowned ids are refused */
    moebit_payload payloads[MOEBIT_MAX_PAYLOADS];

    /* Optional outputs, I32 with no row stride. A slot that sends nothing has -1 in both tables. */
    moebit_tensor received_counts; /* [R] */
    moebit_tensor target_ranks;    /* [T, K] */
    moebit_tensor target_rows;     /* [T, K]: the token's place among this rank's on the target */
} moebit_dispatch_args;

MOEBIT_API void moebit_dispatch_defaults(moebit_dispatch_args *args, size_t size);

/* Dispatches and combines alternate; a call out of turn is refused. */
MOEBIT_API moebit_status moebit_dispatch(moebit_comm *comm, const moebit_dispatch_args *args);

/* Each received row gets an output, and a token's outputs are added in fp32 and rounded once. An
 * output stands at the first slot that named its rank and +0 at the others. The K terms are added
 * pairwise, as in ((a0 + a1) + (a2 + a3)) + (a4 + a5); for K = 12, 14 and 18, from left to right.
 */
typedef struct moebit_combine_rows_args {
    size_t size;
    bool fp8;              /* the outputs travel as E4M3, saturated and unscaled */
    moebit_tensor payload; /* float [R, M, H]; unused rows are never read */
    moebit_tensor y;       /* out: float [T, H] */
} moebit_combine_rows_args;

MOEBIT_API void moebit_combine_rows_defaults(moebit_combine_rows_args *args, size_t size);
MOEBIT_API moebit_status moebit_combine_rows(moebit_comm *comm,
                                             const moebit_combine_rows_args *args);

#endif
