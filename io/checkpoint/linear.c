#include "io/checkpoint/linear.h"

#include "common/numerics/formats.h"

#include <string.h>

/* Columns of a transposed matrix that are read together, to use cache lines whole. */
#define BAND 64

moebit_linear moebit_linear_of_expert(moebit_linear stack, int64_t expert)
{
    for (int role = 0; role < MOEBIT_ROLE_COUNT; role++)
        stack.grids[role].offset += expert * stack.grids[role].expert_step;
    return stack;
}

moebit_linear moebit_linear_rows(moebit_linear linear, int64_t first, int64_t count)
{
    linear.first_row += first * linear.row_every;
    linear.rows = linear.rows ? count : 0;
    return linear;
}

moebit_linear moebit_linear_cols(moebit_linear linear, int64_t first, int64_t count)
{
    linear.first_col += first;
    linear.cols = count;
    return linear;
}

moebit_linear moebit_linear_half(moebit_linear both, int half, bool interleaved)
{
    int64_t width = both.rows / 2;
    both = moebit_linear_rows(both, interleaved ? half : half * width, width);
    both.row_every = interleaved ? 2 : 1;
    for (int role = 0; role < MOEBIT_ROLE_COUNT; role++)
        both.grids[role].offset += half * both.grids[role].up_step;
    return both;
}

static int64_t block_row(const moebit_linear *linear, const moebit_grid *grid, int64_t row)
{
    return (linear->first_row + row * linear->row_every) / grid->block_rows;
}

static int64_t block_col(const moebit_linear *linear, const moebit_grid *grid, int64_t col)
{
    return (linear->first_col + col) / grid->block_cols;
}

const uint8_t *moebit_linear_entry(const moebit_linear *linear, moebit_role role, int64_t row,
                                   int64_t col)
{
    const moebit_grid *grid = &linear->grids[role];
    int64_t index = grid->offset + block_row(linear, grid, row) * grid->row_step +
                    block_col(linear, grid, col) * grid->col_step;
    return (const uint8_t *)grid->entry->data + (size_t)index * moebit_dtype_size(grid->dtype);
}

static float decode(moebit_dtype dtype, const uint8_t *bytes)
{
    float wide = 0;
    switch (dtype) {
    case MOEBIT_DTYPE_F32:
        memcpy(&wide, bytes, sizeof wide);
        return wide;
    case MOEBIT_DTYPE_BF16:
        return moebit_bf16_decode((uint16_t)(bytes[0] | bytes[1] << 8));
    case MOEBIT_DTYPE_F16:
        return moebit_f16_decode((uint16_t)(bytes[0] | bytes[1] << 8));
    case MOEBIT_DTYPE_E4M3:
        return moebit_e4m3_decode(*bytes);
    case MOEBIT_DTYPE_U8:
        return moebit_e8m0_decode(*bytes);
    case MOEBIT_DTYPE_E5M2: /* no scale or bias is accepted in these */
    case MOEBIT_DTYPE_I32:
    case MOEBIT_DTYPE_I64:
    case MOEBIT_DTYPE_NONE:
        break;
    }
    return moebit_nan();
}

float moebit_linear_value(const moebit_linear *linear, moebit_role role, int64_t row, int64_t col)
{
    return decode(linear->grids[role].dtype, moebit_linear_entry(linear, role, row, col));
}

static int64_t last_of_block(int64_t first, int64_t block, int64_t total)
{
    return first + moebit_least(block, total - first) - 1;
}

bool moebit_linear_tiles(const moebit_linear *linear, moebit_role role, int64_t block_rows,
                         int64_t block_cols)
{
    const moebit_grid *grid = &linear->grids[role];
    for (int64_t row = 0, last = 0; row < linear->rows; row = last + 1) {
        last = last_of_block(row, block_rows, linear->rows);
        if (block_row(linear, grid, row) != block_row(linear, grid, last))
            return false;
    }
    for (int64_t col = 0, last = 0; col < linear->cols; col = last + 1) {
        last = last_of_block(col, block_cols, linear->cols);
        if (block_col(linear, grid, col) != block_col(linear, grid, last))
            return false;
    }
    return true;
}

static void copy_run(uint8_t *to, const uint8_t *from, int64_t count, int64_t step, size_t size)
{
    if (step == 1) {
        memcpy(to, from, (size_t)count * size);
        return;
    }
    for (int64_t i = 0; i < count && size == 2; i++)
        memcpy(to + 2 * i, from + 2 * i * step, 2);
    for (int64_t i = 0; i < count && size != 2; i++)
        for (size_t byte = 0; byte < size; byte++)
            to[(size_t)i * size + byte] = from[(size_t)(i * step) * size + byte];
}

/* The loop for BF16 is apart, so that it is compiled to vectors. */
static void widen_run(float *to, const uint8_t *from, int64_t count, int64_t step,
                      moebit_dtype dtype)
{
    if (dtype == MOEBIT_DTYPE_BF16 && step == 1) {
        for (int64_t i = 0; i < count; i++) {
            uint16_t bits = 0;
            memcpy(&bits, from + 2 * i, sizeof bits);
            to[i] = moebit_bf16_decode(bits);
        }
        return;
    }
    size_t bytes = (size_t)step * moebit_dtype_size(dtype);
    for (int64_t i = 0; i < count; i++)
        to[i] = decode(dtype, from + (size_t)i * bytes);
}

void moebit_linear_copy(const moebit_linear *linear, moebit_role role, int64_t block_rows,
                        int64_t block_cols, const moebit_tensor *to)
{
    const moebit_grid *grid = &linear->grids[role];
    int64_t rows = (linear->rows - 1) / block_rows + 1, cols = (linear->cols - 1) / block_cols + 1;
    size_t size = moebit_dtype_size(to->dtype);
    bool widens = size != moebit_dtype_size(grid->dtype);
    int64_t run = block_cols != grid->block_cols ? 1 : grid->col_step == 1 ? cols : BAND;
    for (int64_t col = 0; col < cols; col += run) {
        for (int64_t row = 0; row < rows; row++) {
            const uint8_t *from =
                moebit_linear_entry(linear, role, row * block_rows, col * block_cols);
            void *out = (uint8_t *)to->data + (size_t)(row * moebit_tensor_cols(to) + col) * size;
            int64_t count = moebit_least(run, cols - col);
            if (widens)
                widen_run(out, from, count, grid->col_step, grid->dtype);
            else
                copy_run(out, from, count, grid->col_step, size);
        }
    }
}
