#include "validate/case/staging.h"

#include "validate/case/elements.h"
#include "validate/case/registry.h"

#include <stdlib.h>
#include <string.h>

#define GUARD_BYTES 256
#define INPUT_FILLER 0xff /* NaN in every float type, and -1 as an index */

struct moebit_buffer {
    moebit_buffer *next;
    const char *name;
    moebit_tensor host;
    char *memory;
    size_t bytes;
    size_t lead;  /* bytes before the first row */
    size_t pitch; /* bytes from row to row */
    uint8_t filler;
    bool output;
};

moebit_status moebit_context_status(const moebit_context *context, moebit_status status,
                                    moebit_error *error)
{
    return status == MOEBIT_OK ? status
                               : moebit_error_set(error, status, "%s", moebit_last_error(context));
}

moebit_status moebit_open_reference(moebit_context **context, moebit_error *error)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = MOEBIT_BACKEND_REF;
    return moebit_context_create(&config, context, error);
}

static size_t row_bytes(const moebit_buffer *buffer)
{
    return (size_t)moebit_tensor_cols(&buffer->host) * moebit_dtype_size(buffer->host.dtype);
}

static moebit_status copy(const moebit_staging *staging, void *to, const void *from, size_t bytes,
                          moebit_error *error)
{
    return moebit_context_status(staging->context, moebit_copy(staging->context, to, from, bytes),
                                 error);
}

/* An input ends with its last element, so that a memory checker sees a read past it. */
static void place(moebit_buffer *buffer, moebit_buffer_checks *buffer_checks, unsigned flags)
{
    size_t element = moebit_dtype_size(buffer->host.dtype);
    size_t guard = buffer_checks->guarded && buffer->output ? GUARD_BYTES : 0;
    buffer->lead = guard;
    buffer->pitch = row_bytes(buffer);
    buffer->filler = buffer->output ? buffer_checks->poison : INPUT_FILLER;
    if (buffer_checks->scattered) {
        static const size_t gaps[] = {0, 0, 1, 3, 16, 64};
        if (moebit_random_one_in(&buffer_checks->random, 4))
            buffer->lead += element;
        if (buffer->host.rank >= 2 && !(flags & MOEBIT_DENSE))
            buffer->pitch += element * gaps[moebit_random_between(&buffer_checks->random, 0, 5)];
    }
    size_t gaps_between = (size_t)moebit_tensor_rows(&buffer->host) - 1;
    buffer->bytes = buffer->lead + gaps_between * buffer->pitch + row_bytes(buffer) + guard;
}

static moebit_status fill_guarded(const moebit_staging *staging, const moebit_buffer *buffer,
                                  bool with_rows, moebit_error *error)
{
    char *image = malloc(buffer->bytes);
    if (!image)
        return moebit_error_memory(error);
    memset(image, buffer->filler, buffer->bytes);
    size_t width = row_bytes(buffer);
    for (size_t row = 0; with_rows && row < (size_t)moebit_tensor_rows(&buffer->host); row++)
        memcpy(image + buffer->lead + row * buffer->pitch, (char *)buffer->host.data + row * width,
               width);
    moebit_status status = copy(staging, buffer->memory, image, buffer->bytes, error);
    free(image);
    return status;
}

moebit_status moebit_staging_add(moebit_staging *staging, const char *name, moebit_tensor *tensor,
                                 bool output, unsigned flags, moebit_error *error)
{
    moebit_context *context = staging->context;
    bool on_host = moebit_context_settings(context)->backend != MOEBIT_BACKEND_CUDA;
    if (!moebit_present(tensor) || (on_host && !staging->buffer_checks.guarded))
        return MOEBIT_OK;
    if (moebit_count_elements(tensor) == 0) {
        tensor->data = NULL;
        return MOEBIT_OK;
    }
    moebit_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return moebit_error_memory(error);
    *buffer =
        (moebit_buffer){.next = staging->buffers, .name = name, .host = *tensor, .output = output};
    staging->buffers = buffer;
    place(buffer, &staging->buffer_checks, flags);

    void *memory = NULL;
    MOEBIT_PROPAGATE(
        moebit_context_status(context, moebit_alloc(context, buffer->bytes, &memory), error));
    buffer->memory = memory;
    tensor->data = buffer->memory + buffer->lead;
    if (buffer->pitch != row_bytes(buffer))
        tensor->row_stride = (int64_t)(buffer->pitch / moebit_dtype_size(tensor->dtype));

    bool with_rows = !output || (flags & MOEBIT_PARTIAL);
    if (staging->buffer_checks.guarded)
        return fill_guarded(staging, buffer, with_rows, error);
    return with_rows ? copy(staging, memory, buffer->host.data, buffer->bytes, error) : MOEBIT_OK;
}

/* Moves an output's rows from `image` to the host. Whether all else is as it was put there. */
static bool unpack(const moebit_buffer *buffer, uint8_t *image)
{
    bool intact = true;
    size_t width = row_bytes(buffer);
    for (size_t row = 0; row < (size_t)moebit_tensor_rows(&buffer->host); row++) {
        uint8_t *found = image + buffer->lead + row * buffer->pitch;
        char *host = (char *)buffer->host.data + row * width;
        if (buffer->output)
            memcpy(host, found, width);
        else
            intact &= memcmp(host, found, width) == 0;
        memset(found, buffer->filler, width);
    }
    return intact && image[0] == buffer->filler && memcmp(image, image + 1, buffer->bytes - 1) == 0;
}

static moebit_status fetch_guarded(moebit_staging *staging, const moebit_buffer *buffer,
                                   moebit_error *error)
{
    uint8_t *image = malloc(buffer->bytes);
    if (!image)
        return moebit_error_memory(error);
    moebit_status status = copy(staging, image, buffer->memory, buffer->bytes, error);
    if (status == MOEBIT_OK && !unpack(buffer, image))
        staging->damaged = buffer->name;
    free(image);
    return status;
}

moebit_status moebit_staging_fetch(moebit_staging *staging, moebit_error *error)
{
    moebit_context *context = staging->context;
    moebit_status status = moebit_context_status(context, moebit_synchronize(context), error);
    for (moebit_buffer *at = staging->buffers; at && status == MOEBIT_OK; at = at->next) {
        if (staging->buffer_checks.guarded)
            status = fetch_guarded(staging, at, error);
        else if (at->output)
            status = copy(staging, at->host.data, at->memory, at->bytes, error);
    }
    moebit_staging_release(staging);
    return status;
}

void moebit_staging_release(moebit_staging *staging)
{
    while (staging->buffers) {
        moebit_buffer *buffer = staging->buffers;
        staging->buffers = buffer->next;
        if (buffer->memory)
            moebit_free(staging->context, buffer->memory);
        free(buffer);
    }
}
