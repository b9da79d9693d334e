/* Faults that put right values in wrong places. */
#include "validate/judge/faults/faults.h"

#include "common/options/activations.h"

/* An order of GEMM1's columns: gate and up take turns in groups of this length. */
#define HALVES 0
#define ORDERS(stored, read) ((stored)*1000 + (read))

static int64_t column_in(int64_t group, int64_t half, int64_t index)
{
    return (index / group * 2 + half) * group + index % group;
}

/* `source` is the right column that each one receives. The scale stays with the place if
 * `scale_stays`, as it does when only the weights' rows are out of order. */
static bool move_columns(moebit_recomputation *run, const int64_t *source, bool scale_stays)
{
    moebit_tensor right = moebit_tensor_named(run->judge, run->results, "out.gemm1");
    right = moebit_widened(run->judge, &run->pool, right);
    moebit_tensor moved = moebit_edit_result(run, "out.gemm1");
    int64_t cols = moebit_tensor_cols(&moved);
    for (int64_t row = 0; moved.data && row < moebit_tensor_rows(&moved); row++) {
        int64_t expert = moebit_expert_of(run->judge, run->inputs, row);
        float scales[] = {moebit_sum_scale(run, expert, 0), moebit_sum_scale(run, expert, 1)};
        for (int64_t col = 0; expert >= 0 && col < cols; col++) {
            float ratio = scales[col >= cols / 2] / scales[source[col] >= cols / 2];
            ((float *)moved.data)[row * cols + col] =
                ((float *)right.data)[row * cols + source[col]] * (scale_stays ? ratio : 1);
        }
    }
    return true;
}

/* Room for a source for each column, or NULL if there is no gate. */
static int64_t *new_order(moebit_recomputation *run, int64_t *half)
{
    if (!run->judge->layer ||
        !moebit_is_gated(moebit_choice_key(run->inputs, "activation", "activation", 0)))
        return NULL;
    *half = moebit_tensor_named(run->judge, run->results, "out.gemm1").shape[1] / 2;
    return moebit_pool_take(run->judge, &run->pool, 2 * *half, sizeof(int64_t));
}

static bool exchange_halves(moebit_recomputation *run)
{
    int64_t half = 0, *source = new_order(run, &half);
    for (int64_t col = 0; source && col < 2 * half; col++)
        source[col] = (col + half) % (2 * half);
    return source && move_columns(run, source, moebit_parameter_of(run) != 0);
}

static bool misread_groups(moebit_recomputation *run)
{
    int64_t half = 0, *source = new_order(run, &half);
    int64_t orders = (int64_t)moebit_parameter_of(run);
    int64_t stored = orders / 1000 ? orders / 1000 : half,
            read = orders % 1000 ? orders % 1000 : half;
    if (!source || half == 0 || half % stored || half % read || stored == read)
        return false;
    for (int64_t col = 0; col < 2 * half; col++) {
        int64_t place = column_in(read, col / half, col % half);
        source[col] = place / stored % 2 * half + place / (2 * stored) * stored + place % stored;
    }
    return move_columns(run, source, true);
}

enum {
    READ_SWIZZLED, /* though they are linear */
    READ_LINEAR
};

/* What is read outside the scales that there are is taken as zero. */
static void misread_matrix(const moebit_recomputation *run, moebit_tensor right, moebit_tensor read)
{
    int64_t rows = moebit_tensor_rows(&right), cols = moebit_tensor_cols(&right);
    int64_t stride = moebit_scale_cols(MOEBIT_SCALE_LAYOUT_128X4, cols);
    memset(read.data, 0, (size_t)(rows * cols));
    for (int64_t at = 0; at < rows * cols; at++) {
        int64_t other =
            moebit_scale_offset(MOEBIT_SCALE_LAYOUT_128X4, stride, at / cols, at % cols);
        if (other < rows * cols && moebit_parameter_of(run) == READ_SWIZZLED)
            ((uint8_t *)read.data)[at] = ((const uint8_t *)right.data)[other];
        else if (other < rows * cols)
            ((uint8_t *)read.data)[other] = ((const uint8_t *)right.data)[at];
    }
}

static bool misread_activation_scales(moebit_recomputation *run)
{
    const char *name = !run->judge->layer          ? "a_scale"
                       : moebit_in_first_half(run) ? "x_scale"
                                                   : "h_scale";
    moebit_tensor right = moebit_input(run, name), read = moebit_edit(run, name);
    if (!read.data || moebit_dtype_size(read.dtype) != 1)
        return false;
    misread_matrix(run, right, read);
    return true;
}

static bool misread_weight_scales(moebit_recomputation *run)
{
    const char *name = moebit_in_first_half(run) ? "w13_scale" : "w2_scale";
    if (moebit_dtype_size(moebit_input(run, name).dtype) != 1)
        return false;
    moebit_tensor read;
    const bool *used = NULL;
    moebit_tensor right = moebit_edit_experts(run, name, &read, &used);
    for (int64_t expert = 0; right.data && expert < right.shape[0]; expert++)
        if (used[expert])
            misread_matrix(run, moebit_matrix_of(right, expert), moebit_matrix_of(read, expert));
    return right.data != NULL;
}

/* A quantizer that writes its scales in the other layout. */
static bool miswrite_scales(moebit_recomputation *run)
{
    moebit_blocks out = moebit_result_blocks(run->result, run->results);
    if (run->judge->layer || moebit_dtype_size(out.scale.dtype) != 1)
        return false;
    moebit_blocks written = out;
    written.layout = out.layout ? MOEBIT_SCALE_LAYOUT_LINEAR : MOEBIT_SCALE_LAYOUT_128X4;
    written.scale = moebit_new_tensor(run->judge, &run->pool, out.scale);
    for (int64_t row = 0; written.scale.data && row < out.rows; row++)
        for (int64_t col = 0; col < out.cols; col += out.block)
            if (moebit_block_of(&written, row, col) < moebit_count_elements(&out.scale))
                moebit_element_put(
                    &written.scale, moebit_block_of(&written, row, col),
                    moebit_element_bits(&out.scale, moebit_block_of(&out, row, col)));
    moebit_put_tensor(run->judge, run->results, "out.x_scale", written.scale);
    return true;
}

/* The codes are transposed, and the block scales stay where they are. */
static bool transpose_w2(moebit_recomputation *run)
{
    moebit_format format = moebit_format_key(run, "format");
    moebit_tensor read, right = moebit_input(run, "w2");
    int64_t size = right.shape[1];
    if (right.rank != 3 || size != right.shape[2] * moebit_format_describe(format)->packing)
        return false;
    const bool *used = NULL;
    right = moebit_edit_experts(run, "w2", &read, &used);
    for (int64_t expert = 0; right.data && expert < right.shape[0]; expert++) {
        moebit_blocks from = {format, .data = moebit_matrix_of(right, expert), .cols = size};
        moebit_blocks to = {format, .data = moebit_matrix_of(read, expert), .cols = size};
        for (int64_t at = 0; used[expert] && at < size * size; at++)
            moebit_put_code(&to, at / size, at % size, moebit_code_at(&from, at % size, at / size));
    }
    return true;
}

static bool exchange_pairs(moebit_blocks blocks)
{
    for (int64_t row = 0; row < blocks.rows; row++)
        for (int64_t col = 0; col + 1 < blocks.cols; col += 2) {
            uint32_t even = moebit_code_at(&blocks, row, col);
            moebit_put_code(&blocks, row, col, moebit_code_at(&blocks, row, col + 1));
            moebit_put_code(&blocks, row, col + 1, even);
        }
    return blocks.rows > 0;
}

/* Exchanging the neighbours in the activations has the same effect as doing so in the weights. */
static bool exchange_nibbles(moebit_recomputation *run)
{
    moebit_blocks operand = moebit_edit_operand(run);
    moebit_format weights = moebit_format_key(run, run->judge->layer ? "format" : "b_format");
    return (moebit_is_fp4(weights) || moebit_is_fp4(operand.format)) && exchange_pairs(operand);
}

static bool write_nibbles_exchanged(moebit_recomputation *run)
{
    return moebit_is_fp4(moebit_result_format(run->result)) && run->step == run->result->last &&
           exchange_pairs(moebit_result_blocks(run->result, run->results));
}

#define HALVES_AT(parameter, text)                                        \
    {                                                                     \
        "L1", MOEBIT_AT(GEMM1), NULL, exchange_halves, parameter, text, 0 \
    }
#define GROUPS(stored, read, text)                                                \
    {                                                                             \
        "L2", MOEBIT_AT(GEMM1), NULL, misread_groups, ORDERS(stored, read), text, \
            MOEBIT_FAULT_GROSS                                                    \
    }
#define GROUPS_OF(length)                                                                 \
    GROUPS(HALVES, length, "gate and up are halves, but are read in groups of " #length), \
        GROUPS(length, HALVES, "gate and up are in groups of " #length ", but are read as halves")
#define REGROUPED(a, b)                                                                 \
    GROUPS(a, b, "gate and up are in groups of " #a ", but are read in groups of " #b), \
        GROUPS(b, a, "gate and up are in groups of " #b ", but are read in groups of " #a)
/* Either mistake gives the same columns. */
#define DOUBLED(a, b) \
    GROUPS(b, a,      \
           "gate and up are in groups of " #b " but are read in groups of " #a ", or the reverse")
#define MISREAD(steps, change, what, traits)                                                       \
    {"L3", steps, change, NULL, READ_SWIZZLED, what " are linear, but are read swizzled", traits}, \
    {                                                                                              \
        "L3", steps, change, NULL, READ_LINEAR, what " are swizzled, but are read as linear",      \
            traits                                                                                 \
    }
#define NIBBLES(steps, where)                                                                      \
    {                                                                                              \
        "L5", steps, exchange_nibbles, NULL, 0, "one operand's nibbles are exchanged in " where, 0 \
    }

const moebit_fault_model moebit_layout_faults[] = {
    HALVES_AT(0, "gate and up are exchanged"),
    HALVES_AT(1, "gate and up are exchanged, but not their global scales"),
    GROUPS_OF(1),
    GROUPS_OF(8),
    GROUPS_OF(16),
    GROUPS_OF(32),
    GROUPS_OF(64),
    GROUPS_OF(128),
    GROUPS_OF(2),
    GROUPS_OF(4),
    REGROUPED(1, 8),
    REGROUPED(1, 16),
    REGROUPED(1, 32),
    REGROUPED(1, 64),
    REGROUPED(1, 128),
    DOUBLED(8, 16),
    REGROUPED(8, 32),
    REGROUPED(8, 64),
    REGROUPED(8, 128),
    DOUBLED(16, 32),
    REGROUPED(16, 64),
    REGROUPED(16, 128),
    DOUBLED(32, 64),
    REGROUPED(32, 128),
    DOUBLED(64, 128),
    DOUBLED(1, 2),
    DOUBLED(4, 8),
    MISREAD(MOEBIT_AT(GEMM1), misread_activation_scales, "x's block scales", 0),
    MISREAD(MOEBIT_AT(GEMM2), misread_activation_scales, "h's block scales", 0),
    MISREAD(MOEBIT_AT(GEMM1), misread_weight_scales, "w13's block scales", MOEBIT_FAULT_COSTLY),
    MISREAD(MOEBIT_AT(GEMM2), misread_weight_scales, "w2's block scales", MOEBIT_FAULT_COSTLY),
    MISREAD(MOEBIT_GEMMS, misread_weight_scales, "the weights' block scales", MOEBIT_FAULT_COSTLY),
    {"L3", MOEBIT_AT(QUANTIZE), NULL, miswrite_scales, 0, "the block scales are in another layout",
     0},
    {"L4", MOEBIT_AT(GEMM2), transpose_w2, NULL, 0, "w2 is taken transposed", MOEBIT_FAULT_COSTLY},
    NIBBLES(MOEBIT_AT(GEMM1), "GEMM1"),
    NIBBLES(MOEBIT_AT(GEMM2), "GEMM2"),
    NIBBLES(MOEBIT_GEMMS, "both GEMMs"),
    {"L5", MOEBIT_QUANTIZERS, NULL, write_nibbles_exchanged, 0,
     "the even element is in the high nibble", 0},
    {0},
};
