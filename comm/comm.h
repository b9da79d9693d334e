/* A rank as the library sees it. A call is a list of steps, and between two steps the ranks
 * exchange rows: each step but the last posts an outbox, and the next one reads the inbox. */
#ifndef MOEBIT_COMM_COMM_H
#define MOEBIT_COMM_COMM_H

#include "common/runtime/arguments.h"
#include "moebit/comm.h"

#define MOEBIT_MAX_SHARED_SETTINGS 128
#define MOEBIT_MAX_BLOCKS 48 /* of scratch, in one call */

/* What one rank tells another before the rows. It is all that they can fail or disagree by. */
typedef struct moebit_header {
    int32_t rank;
    int32_t status;
    int32_t aborts;
    int32_t setting_count;
    int64_t rows, row_bytes;
    int64_t most_bytes; /* of the sender's messages in this exchange */
    char operation[24];
    union {
        int32_t settings[MOEBIT_MAX_SHARED_SETTINGS];
        char failure[MOEBIT_MESSAGE_BYTES];
    };
} moebit_header;

/* How to print a setting that the ranks must agree on. */
typedef struct moebit_shared_setting {
    const char *name;
    const char *enumeration; /* or NULL for a number */
    bool real;
} moebit_shared_setting;

typedef struct moebit_growing_block {
    void *memory;
    size_t bytes;
} moebit_growing_block;

typedef struct moebit_arena {
    moebit_growing_block blocks[MOEBIT_MAX_BLOCKS];
    int used;
} moebit_arena;

/* Dense rows, and those of each rank among them. */
typedef struct moebit_mailbox {
    moebit_tensor rows;
    moebit_range of[MOEBIT_MAX_COMM_RANKS];
} moebit_mailbox;

/* What a dispatch leaves for its combine. */
typedef struct moebit_dispatched {
    bool awaits_combine;
    int64_t tokens;
    int32_t top_k, max_tokens;
    moebit_growing_block row_map;
    moebit_range received[MOEBIT_MAX_COMM_RANKS];
} moebit_dispatched;

typedef enum moebit_phase {
    MOEBIT_PHASE_IDLE,
    MOEBIT_PHASE_STARTING,
    MOEBIT_PHASE_STARTED, /* until the wait */
} moebit_phase;

typedef void moebit_comm_step(moebit_comm *comm);

/* A transport. It reports a failure through moebit_fail(), which closes the comm. */
typedef struct moebit_link {
    moebit_comm_step *load;  /* optional: finds out alone whether it can work */
    moebit_comm_step *open;  /* optional: with all ranks */
    moebit_comm_step *close; /* optional; also after a failure of the two above */
    moebit_comm_step *send;  /* optional: starts an exchange without waiting for anyone */
    moebit_comm_step *receive_headers;
    moebit_comm_step *receive_rows; /* if all headers are in order */
} moebit_link;

struct moebit_comm {
    moebit_context *context;
    moebit_comm_config config;
    const moebit_link *link;
    void *link_state;
    struct moebit_mpi *mpi;
    moebit_comm **group; /* emulated ranks share this list; destroyed ones are NULL */
    bool closed, timed_out;
    bool lent; /* a transport that failed may still use the scratch, which is then never freed */
    moebit_traffic traffic;
    moebit_dispatched dispatched;

    moebit_phase phase;
    const char *operation;
    moebit_comm_step *const *steps; /* those yet to run; ends with NULL */
    void *call;                     /* what the steps share */
    bool posted;                    /* an exchange is due */
    moebit_status status;           /* the call's, kept between its steps */
    char message[MOEBIT_MESSAGE_BYTES];

    moebit_header header; /* with the settings so far */
    moebit_shared_setting settings[MOEBIT_MAX_SHARED_SETTINGS];
    moebit_header *sent, *received; /* one for each rank */
    moebit_mailbox outbox, inbox;

    moebit_arena scratch, host_scratch;
    moebit_tensor counting;
};

/* call.c. These two surround a call's first step, which runs only if the first gives memory for
 * `comm->call`. It sets `comm->steps` to the further ones. */
void *moebit_call_begin(moebit_comm *comm, const char *operation, size_t call_bytes);
moebit_status moebit_call_started(moebit_comm *comm);

/* A step's way to the public API. */
#define MOEBIT_COMM_CALL(comm, function, args)     \
    do {                                           \
        if (moebit_ok((comm)->context)) {          \
            moebit_end((comm)->context);           \
            (void)function((comm)->context, args); \
            moebit_call_resume(comm);              \
        }                                          \
    } while (0)
void moebit_call_resume(moebit_comm *comm);

/* Runs a part of the transport even if the call has failed. Whether that part worked. */
bool moebit_use_link(moebit_comm *comm, moebit_comm_step *part);

/* Posts dense rows: `of` names each rank's, or is NULL to send all to every rank. */
void moebit_post(moebit_comm *comm, moebit_tensor rows, const moebit_range *of);

/* headers.c. Settings are compared in the next exchange; those that decide which others follow come
 * first. The names are static. */
void moebit_agree(moebit_comm *comm, const char *name, int64_t value);
void moebit_agree_choice(moebit_comm *comm, const char *name, const char *enumeration, int value);
void moebit_agree_real(moebit_comm *comm, const char *name, float value);
void moebit_agree_numerics(moebit_comm *comm, const moebit_numerics *numerics);
void moebit_write_headers(moebit_comm *comm);
bool moebit_check_headers(moebit_comm *comm);

/* scratch.c. Memory lasts until the next call starts. After a failure these do nothing, and give
 * NULL or a tensor without data. */
void *moebit_grow(moebit_context *context, moebit_growing_block *block, size_t bytes);
moebit_tensor moebit_comm_matrix(moebit_comm *comm, moebit_dtype dtype, int64_t rows, int64_t cols);
void *moebit_host_take(moebit_comm *comm, int64_t count, size_t element_bytes);
void moebit_free_scratch(moebit_comm *comm);

/* Between host memory and the context's; a download waits. */
void moebit_transfer(moebit_context *context, void *to, const void *from, int64_t bytes);
moebit_tensor moebit_upload(moebit_comm *comm, const void *values, moebit_dtype dtype, int64_t rows,
                            int64_t cols);
moebit_view moebit_download(moebit_comm *comm, const moebit_tensor *tensor);

/* I32 [count, 1]: 0, 1, 2, ... */
moebit_tensor moebit_counting(moebit_comm *comm, int64_t count);

/* Row i of `to` becomes row map[i] of `from`, or zeros if there is none. `map` is dense. */
void moebit_gather_rows(moebit_comm *comm, const moebit_tensor *to, const moebit_tensor *from,
                        const moebit_tensor *map);
void moebit_copy_rows(moebit_comm *comm, const moebit_tensor *to, const moebit_tensor *from);

/* Several tensors travel as the columns of one matrix of bytes. Absent ones take no room. */
moebit_tensor moebit_take_records(moebit_comm *comm, const moebit_tensor *like, int count,
                                  int64_t rows);
moebit_tensor moebit_record_column(const moebit_tensor *records, const moebit_tensor *like,
                                   int index);

static inline int64_t moebit_row_bytes(const moebit_tensor *tensor)
{
    return moebit_tensor_cols(tensor) * (int64_t)moebit_dtype_size(tensor->dtype);
}

/* The bytes of one rank's rows. */
static inline uint8_t *moebit_mail(const moebit_mailbox *box, int32_t rank)
{
    return moebit_slice(&box->rows, box->of[rank].first, 0).data;
}

static inline int64_t moebit_mail_bytes(const moebit_mailbox *box, int32_t rank)
{
    return box->of[rank].count * moebit_row_bytes(&box->rows);
}

static inline bool moebit_is_failure(moebit_status status)
{
    switch (status) {
    case MOEBIT_INVALID:
    case MOEBIT_UNSUPPORTED:
    case MOEBIT_OUT_OF_MEMORY:
    case MOEBIT_DEVICE_ERROR:
    case MOEBIT_IO_ERROR:
        return true;
    case MOEBIT_OK:
        break;
    }
    return false;
}

#endif
