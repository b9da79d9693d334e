/* Carrying host tensors to a context's memory and back. */
#ifndef MOEBIT_VALIDATE_CASE_STAGING_H
#define MOEBIT_VALIDATE_CASE_STAGING_H

#include "io/error.h"
#include "moebit/context.h"
#include "validate/generate/random.h"

/* What a cross-check does to buffers, to expose a backend that strays. All zero does nothing. */
typedef struct moebit_buffer_checks {
    bool guarded;   /* outputs start as poison between guard bytes; inputs must stay as they were */
    bool scattered; /* tensors get row strides and lose their alignment, at random */
    uint8_t poison;
    moebit_random random;
} moebit_buffer_checks;

typedef struct moebit_buffer moebit_buffer;

typedef struct moebit_staging {
    moebit_context *context;
    moebit_buffer_checks buffer_checks;
    moebit_buffer *buffers;
    const char *damaged; /* after a fetch: a tensor near which bytes changed that must not */
} moebit_staging;

/* Turns the view of a host tensor into one that the context can use. `flags` are MOEBIT_DENSE and
 * MOEBIT_PARTIAL. `name` and the host memory must outlive the staging. */
moebit_status moebit_staging_add(moebit_staging *staging, const char *name, moebit_tensor *tensor,
                                 bool output, unsigned flags, moebit_error *error);

/* Waits for the context, brings the outputs to the host and frees the context's copies. */
moebit_status moebit_staging_fetch(moebit_staging *staging, moebit_error *error);

void moebit_staging_release(moebit_staging *staging);

moebit_status moebit_open_reference(moebit_context **context, moebit_error *error);

/* Passes on a failure of the context with its message. */
moebit_status moebit_context_status(const moebit_context *context, moebit_status status,
                                    moebit_error *error);

#endif
