/* What the parts of the judge share. An inquiry remembers its first failure, and what is asked of
 * it afterwards comes back empty. */
#ifndef MOEBIT_JUDGE_INQUIRY_H
#define MOEBIT_JUDGE_INQUIRY_H

#include "moebit/judge.h"
#include "validate/elements.h"
#include "validate/key_values.h"
#include "validate/keys.h"

/* The layer takes the steps from ROUTE to FINALIZE; any other operation is one step. */
typedef enum moebit_step {
    MOEBIT_STEP_ROUTE,
    MOEBIT_STEP_QUANTIZE,
    MOEBIT_STEP_GEMM1, /* also `dot` */
    MOEBIT_STEP_ACTIVATION,
    MOEBIT_STEP_REQUANTIZE,
    MOEBIT_STEP_GEMM2,
    MOEBIT_STEP_FINALIZE,
    MOEBIT_STEP_NORM,
    MOEBIT_STEP_OTHER,
} moebit_step;

#define MOEBIT_AT(step) MOEBIT_BIT(MOEBIT_STEP_##step)

const char *moebit_step_name(moebit_step step);

/* Blocks of memory that are freed together. */
typedef struct moebit_pool {
    struct moebit_pool_block *blocks;
} moebit_pool;

void moebit_pool_release(moebit_pool *pool);

typedef struct moebit_inquiry {
    moebit_context *context; /* in host memory */
    moebit_judge_options options;
    const moebit_operation *operation;
    bool layer;
    const moebit_file *split; /* the case, if it has the key `parallel`; claims lack such keys */
    moebit_weights *prepared;
    moebit_pool pool;    /* lasts as long as the inquiry */
    moebit_pool *report; /* lasts as long as the judgement */
    const char *task;
    int64_t computations;
    moebit_status status;
    moebit_error *error;
} moebit_inquiry;

static inline bool moebit_inquiry_ok(const moebit_inquiry *inquiry)
{
    return inquiry->status == MOEBIT_OK;
}

/* Evaluates `call`, which gives a status, unless the inquiry has failed. */
#define MOEBIT_INQUIRE(inquiry, call)   \
    do {                                \
        if (moebit_inquiry_ok(inquiry)) \
            (inquiry)->status = (call); \
    } while (0)

/* Zeroed memory, or NULL. */
void *moebit_pool_take(moebit_inquiry *inquiry, moebit_pool *pool, int64_t count, size_t size);

/* Text that lasts as long as the judgement; "" after a failure. */
const char *moebit_report_text(moebit_inquiry *inquiry, const char *format, ...)
    MOEBIT_FORMAT_STRING(2);

/* Reading and editing cases whose keys the library has accepted already. */

moebit_file *moebit_alias(moebit_inquiry *inquiry, const moebit_file *file);
moebit_tensor moebit_tensor_named(moebit_inquiry *inquiry, const moebit_file *file,
                                  const char *name);
void moebit_put_key(moebit_inquiry *inquiry, moebit_file *file, const char *key, const char *value);
void moebit_put_number(moebit_inquiry *inquiry, moebit_file *file, const char *key, float value);
void moebit_put_tensor(moebit_inquiry *inquiry, moebit_file *file, const char *name,
                       moebit_tensor tensor);

/* A zeroed tensor of the type and shape of `like`, or an absent one. */
moebit_tensor moebit_new_tensor(moebit_inquiry *inquiry, moebit_pool *pool, moebit_tensor like);

/* A copy in F32, or in I32 for indices; absent if `tensor` is. */
moebit_tensor moebit_widened(moebit_inquiry *inquiry, moebit_pool *pool, moebit_tensor tensor);

/* Adds to text in a buffer, as far as there is room. */
void moebit_append(char *text, size_t size, const char *format, ...) MOEBIT_FORMAT_STRING(3);

#endif
