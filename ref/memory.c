#include "ref/ref.h"

#include <stdlib.h>

static void *host_alloc(moebit_context *context, size_t bytes)
{
    /* aligned_alloc wants a multiple of the alignment, and may refuse 0. */
    const size_t padded =
        (bytes / MOEBIT_ALIGNMENT + (bytes % MOEBIT_ALIGNMENT != 0 || bytes == 0)) *
        MOEBIT_ALIGNMENT;
    void *memory = bytes <= PTRDIFF_MAX / 2 ? aligned_alloc(MOEBIT_ALIGNMENT, padded) : NULL;
    if (!memory)
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
    return memory;
}

static void host_free(moebit_context *context, void *memory)
{
    (void)context;
    free(memory);
}

static void host_copy(moebit_context *context, void *to, const void *from, size_t bytes)
{
    (void)context;
    memcpy(to, from, bytes);
}

static void host_fill(moebit_context *context, void *to, int byte, size_t width, size_t rows,
                      size_t stride)
{
    (void)context;
    for (size_t row = 0; row < rows; row++)
        memset((uint8_t *)to + row * stride, byte, width);
}

void moebit_ref_memory(moebit_backend_table *table)
{
    table->alloc = host_alloc;
    table->free = host_free;
    table->copy = host_copy;
    table->fill = host_fill;
}
