/* What the parts of the judge share. The judge remembers its first failure, and what is asked of
 * it afterwards comes back empty. */
#ifndef MOEBIT_VALIDATE_JUDGE_STATE_H
#define MOEBIT_VALIDATE_JUDGE_STATE_H

#include "moebit/judge.h"
#include "validate/case/elements.h"
#include "validate/case/key_values.h"
#include "validate/case/keys.h"

const char *moebit_step_name(moebit_judge_step step);

/* Blocks of memory that are freed together. */
typedef struct moebit_pool {
    struct moebit_pool_block *blocks;
} moebit_pool;

void moebit_pool_release(moebit_pool *pool);

typedef struct moebit_judge_state {
    moebit_context *context; /* in host memory */
    moebit_judge_options options;
    const moebit_operation *operation;
    bool layer;
    const moebit_file
        *split; /* the case, if it has the key `parallel`; stage results lack such keys */
    moebit_numerics stated; /* as the case has them */
    moebit_weights *prepared, *prepared_parts[2];
    moebit_pool pool;    /* lasts as long as the judge */
    moebit_pool *report; /* lasts as long as the judgement */
    const char *task;
    int64_t computations;
    moebit_status status;
    moebit_error *error;
} moebit_judge_state;

static inline bool moebit_judge_ok(const moebit_judge_state *judge)
{
    return judge->status == MOEBIT_OK;
}

/* Evaluates `call`, which gives a status, unless the judge has failed. */
#define MOEBIT_JUDGE_CALL(judge, call) \
    do {                               \
        if (moebit_judge_ok(judge))    \
            (judge)->status = (call);  \
    } while (0)

/* Tells the caller that one more computation is done. */
void moebit_count_computation(moebit_judge_state *judge);

/* Zeroed memory, or NULL. */
void *moebit_pool_take(moebit_judge_state *judge, moebit_pool *pool, int64_t count, size_t size);

/* Text that lasts as long as the judgement; "" after a failure. */
const char *moebit_report_text(moebit_judge_state *judge, const char *format, ...)
    MOEBIT_FORMAT_STRING(2);

/* Reading and editing cases whose keys the library has accepted already. */

moebit_file *moebit_alias(moebit_judge_state *judge, const moebit_file *file);
moebit_tensor moebit_tensor_named(moebit_judge_state *judge, const moebit_file *file,
                                  const char *name);
void moebit_put_key(moebit_judge_state *judge, moebit_file *file, const char *key,
                    const char *value);
void moebit_put_number(moebit_judge_state *judge, moebit_file *file, const char *key, float value);
void moebit_put_tensor(moebit_judge_state *judge, moebit_file *file, const char *name,
                       moebit_tensor tensor);

/* A zeroed tensor of the type and shape of `like`, or an absent one. */
moebit_tensor moebit_new_tensor(moebit_judge_state *judge, moebit_pool *pool, moebit_tensor like);

/* A copy in F32, or in I32 for indices; absent if `tensor` is. */
moebit_tensor moebit_widened(moebit_judge_state *judge, moebit_pool *pool, moebit_tensor tensor);

/* Adds to text in a buffer, as far as there is room. */
void moebit_append(char *text, size_t size, const char *format, ...) MOEBIT_FORMAT_STRING(3);

#endif
