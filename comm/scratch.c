/* A rank's own memory, and moving rows within it. The context's workspace will not do, since the
 * steps call operations that use it and emulated ranks share it. */
#include "comm/comm.h"

#include <stdlib.h>

#define COLUMN_ALIGNMENT 16 /* of a GPU's widest loads */

/* Some room to spare, since token counts wander. */
static size_t roomy(size_t bytes)
{
    return bytes + bytes / 4 + MOEBIT_ALIGNMENT;
}

void *moebit_grow(moebit_context *context, moebit_growing_block *block, size_t bytes)
{
    if (moebit_ok(context) && (!block->memory || block->bytes < bytes)) {
        moebit_free(context, block->memory);
        *block =
            (moebit_growing_block){context->backend.alloc(context, roomy(bytes)), roomy(bytes)};
    }
    return moebit_ok(context) ? block->memory : NULL;
}

static moebit_growing_block *next_block(moebit_context *context, moebit_arena *arena, int64_t count,
                                        int64_t element_bytes)
{
    if (arena->used == MOEBIT_MAX_BLOCKS ||
        count > PTRDIFF_MAX / 2 / moebit_most(element_bytes, 1)) {
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "the call needs too much memory");
        return NULL;
    }
    return moebit_ok(context) ? &arena->blocks[arena->used++] : NULL;
}

moebit_tensor moebit_comm_matrix(moebit_comm *comm, moebit_dtype dtype, int64_t rows, int64_t cols)
{
    moebit_context *context = comm->context;
    moebit_tensor matrix = moebit_tensor_2d(NULL, dtype, rows, cols);
    moebit_expect_range(context, "the number of rows on a rank", rows, 0, MOEBIT_MAX_EXTENT);
    moebit_growing_block *block =
        next_block(context, &comm->scratch, rows, moebit_row_bytes(&matrix));
    if (block)
        matrix.data = moebit_grow(context, block, (size_t)(rows * moebit_row_bytes(&matrix)));
    return matrix;
}

void *moebit_host_take(moebit_comm *comm, int64_t count, size_t element_bytes)
{
    moebit_growing_block *block =
        next_block(comm->context, &comm->host_scratch, count, (int64_t)element_bytes);
    if (!block)
        return NULL;
    const size_t bytes = (size_t)count * element_bytes;
    if (!block->memory || block->bytes < bytes) {
        free(block->memory);
        *block = (moebit_growing_block){malloc(roomy(bytes)), roomy(bytes)};
    }
    if (!block->memory)
        moebit_fail(comm->context, MOEBIT_OUT_OF_MEMORY, "out of memory for %zu bytes", bytes);
    return block->memory;
}

void moebit_free_scratch(moebit_comm *comm)
{
    for (int i = 0; i < MOEBIT_MAX_BLOCKS; i++) {
        moebit_free(comm->context, comm->scratch.blocks[i].memory);
        free(comm->host_scratch.blocks[i].memory);
    }
}

void moebit_transfer(moebit_context *context, void *to, const void *from, int64_t bytes)
{
    if (moebit_ok(context) && bytes > 0)
        context->backend.copy(context, to, from, (size_t)bytes);
}

moebit_tensor moebit_upload(moebit_comm *comm, const void *values, moebit_dtype dtype, int64_t rows,
                            int64_t cols)
{
    const moebit_tensor matrix = moebit_comm_matrix(comm, dtype, rows, cols);
    moebit_transfer(comm->context, matrix.data, values, rows * moebit_row_bytes(&matrix));
    return matrix;
}

moebit_view moebit_download(moebit_comm *comm, const moebit_tensor *tensor)
{
    moebit_view view = moebit_view_of(tensor);
    const int64_t rows = moebit_tensor_rows(tensor);
    if (!comm->context->backend.device_memory || rows == 0)
        return view;
    const int64_t bytes = (rows - 1) * moebit_stride_bytes(tensor) + moebit_row_bytes(tensor);
    view.data = moebit_host_take(comm, bytes, 1);
    moebit_transfer(comm->context, view.data, tensor->data, bytes);
    moebit_wait(comm->context);
    return view;
}

moebit_tensor moebit_counting(moebit_comm *comm, int64_t count)
{
    if (!moebit_present(&comm->counting) || comm->counting.shape[0] < count) {
        int32_t *numbers = moebit_host_take(comm, count, sizeof *numbers);
        for (int32_t i = 0; numbers && i < count; i++)
            numbers[i] = i;
        comm->counting = moebit_upload(comm, numbers, MOEBIT_DTYPE_I32, count, 1);
    }
    return moebit_slice(&comm->counting, 0, count);
}

void moebit_gather_rows(moebit_comm *comm, const moebit_tensor *to, const moebit_tensor *from,
                        const moebit_tensor *map)
{
    const moebit_permute_rows_job job = {
        .rows = moebit_tensor_rows(to),
        .cols = moebit_row_bytes(to),
        .slots = 1,
        .map_stride = 1,
        .row_map = map->data,
        .inverse = true,
        .expanded = to->data,
        .permuted = from->data,
        .expanded_stride = moebit_stride_bytes(to),
        .permuted_stride = moebit_stride_bytes(from),
        .permuted_rows = moebit_tensor_rows(from),
    };
    MOEBIT_RUN(comm->context, permute_rows, &job);
}

void moebit_copy_rows(moebit_comm *comm, const moebit_tensor *to, const moebit_tensor *from)
{
    const int64_t rows = moebit_tensor_rows(to), width = moebit_row_bytes(to);
    if (width == 0 || rows == 1 ||
        (moebit_stride_bytes(to) == width && moebit_stride_bytes(from) == width)) {
        moebit_transfer(comm->context, to->data, from->data, rows * width);
        return;
    }
    const moebit_tensor map = moebit_counting(comm, rows);
    moebit_gather_rows(comm, to, from, &map);
}

static int64_t column_offset(const moebit_tensor *like, int index)
{
    int64_t offset = 0;
    for (int i = 0; i < index; i++)
        offset += moebit_round_up(moebit_row_bytes(&like[i]), COLUMN_ALIGNMENT);
    return offset;
}

moebit_tensor moebit_take_records(moebit_comm *comm, const moebit_tensor *like, int count,
                                  int64_t rows)
{
    return moebit_comm_matrix(comm, MOEBIT_DTYPE_U8, rows, column_offset(like, count));
}

moebit_tensor moebit_record_column(const moebit_tensor *records, const moebit_tensor *like,
                                   int index)
{
    if (!moebit_present(&like[index]))
        return (moebit_tensor){0};
    const moebit_dtype dtype = like[index].dtype;
    uint8_t *first = records->data;
    moebit_tensor column =
        moebit_tensor_2d(first ? first + column_offset(like, index) : NULL, dtype,
                         moebit_tensor_rows(records), moebit_tensor_cols(&like[index]));
    column.row_stride = moebit_tensor_cols(records) / (int64_t)moebit_dtype_size(dtype);
    return column;
}
