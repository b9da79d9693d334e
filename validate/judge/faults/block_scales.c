/* Faults in the block scales that a GEMM reads. The codes stay as they are. */
#include "validate/judge/faults/faults.h"

#include "validate/generate/matrix.h"

typedef enum change {
    ZEROED,
    IGNORED,
    ROUNDED_UP,
    ROUNDED,
    INVERTED,
    DOUBLED,
    HALVED,
    FIRST_OF_ROW,
    NEXT,
    PREVIOUS,
    EVERY_SECOND,
    TRANSPOSED,
} change;

static int64_t source_of(change kind, int64_t rows, int64_t cols, int64_t at)
{
    int64_t row = at / cols, col = at % cols;
    return kind == FIRST_OF_ROW   ? row * cols
           : kind == NEXT         ? row * cols + (col + 1) % cols
           : kind == PREVIOUS     ? row * cols + (col + cols - 1) % cols
           : kind == EVERY_SECOND ? at - col % 2
           : kind == TRANSPOSED   ? col * rows + row
                                  : at;
}

static float changed_float(change kind, float scale)
{
    return kind == ZEROED       ? 0
           : kind == IGNORED    ? 1
           : kind == INVERTED   ? 1 / scale
           : kind == ROUNDED_UP ? moebit_e8m0_decode(moebit_e8m0_encode_up(scale))
           : kind == ROUNDED    ? exp2f(rintf(log2f(scale)))
                                : scale;
}

static uint8_t changed_byte(change kind, bool e4m3, uint8_t byte)
{
    if (kind == ZEROED)
        return 0;
    if (kind == IGNORED)
        return e4m3 ? moebit_e4m3_encode(1) : moebit_e8m0_encode_up(1);
    if (e4m3)
        return byte;
    return (uint8_t)(byte + (kind == DOUBLED) - (kind == HALVED && byte > 0));
}

static bool applies(change kind, moebit_format format, const moebit_tensor *scales)
{
    bool floats = moebit_is_float(scales->dtype);
    if (kind == ROUNDED_UP || kind == ROUNDED || kind == INVERTED)
        return floats;
    if (kind == DOUBLED || kind == HALVED)
        return moebit_present(scales) && !floats && format != MOEBIT_FORMAT_NVFP4;
    return floats || moebit_dtype_size(scales->dtype) == 1;
}

static bool change_matrix(change kind, moebit_format format, moebit_tensor right,
                          moebit_tensor read)
{
    int64_t rows = moebit_tensor_rows(&right), cols = moebit_tensor_cols(&right);
    for (int64_t at = 0; at < rows * cols; at++) {
        int64_t from = source_of(kind, rows, cols, at);
        if (!moebit_is_float(right.dtype)) {
            ((uint8_t *)read.data)[at] =
                changed_byte(kind, format == MOEBIT_FORMAT_NVFP4, ((uint8_t *)right.data)[from]);
            continue;
        }
        moebit_float_put(&read, at, changed_float(kind, (float)moebit_element_value(&right, from)));
    }
    return memcmp(right.data, read.data, moebit_count_bytes(&right)) != 0;
}

static bool change_activation_scales(moebit_recomputation *run)
{
    static const char *const names[][2] = {{"h_scale", "h_token_scale"},
                                           {"x_scale", "x_token_scale"}};
    bool layer = run->judge->layer;
    const char *const *pair = names[moebit_in_first_half(run)];
    const char *name = !layer ? "a_scale" : pair[!moebit_file_find(run->inputs, pair[0])];
    moebit_format format = moebit_format_key(run, layer ? "act_format" : "a_format");
    change kind = (change)moebit_parameter_of(run);
    moebit_tensor right = moebit_input(run, name);
    if (!right.data || !applies(kind, format, &right))
        return false;
    moebit_tensor read = moebit_edit(run, name);
    return read.data && change_matrix(kind, format, right, read);
}

static bool change_weight_scales(moebit_recomputation *run)
{
    const char *name = moebit_in_first_half(run) ? "w13_scale" : "w2_scale";
    moebit_format format = moebit_format_key(run, "format");
    change kind = (change)moebit_parameter_of(run);
    moebit_tensor read, right = moebit_input(run, name);
    if (!right.data || !applies(kind, format, &right))
        return false;
    const bool *used = NULL;
    right = moebit_edit_experts(run, name, &read, &used);
    bool changed = false;
    for (int64_t expert = 0; right.data && expert < right.shape[0]; expert++)
        if (used[expert])
            changed |= change_matrix(kind, format, moebit_matrix_of(right, expert),
                                     moebit_matrix_of(read, expert));
    return changed;
}

static bool change_all_scales(moebit_recomputation *run)
{
    bool changed = change_weight_scales(run);
    return change_activation_scales(run) && changed;
}

/* clang-format off */
#define FORM(id, steps, function, kind, text, traits) {id, steps, function, NULL, kind, text, traits}
#define OF_ACTIVATIONS(id, kind, text, traits) \
    FORM(id, MOEBIT_AT(GEMM1), change_activation_scales, kind, "x's block scales " text, traits), \
    FORM(id, MOEBIT_AT(GEMM2), change_activation_scales, kind, "h's block scales " text, traits), \
    FORM(id, MOEBIT_GEMMS, change_activation_scales, kind, "x's and h's block scales " text, traits)
#define OF_WEIGHTS(id, kind, text, traits) \
    FORM(id, MOEBIT_GEMMS, change_weight_scales, kind, "the weights' block scales " text, traits), \
    FORM(id, MOEBIT_AT(GEMM1), change_weight_scales, kind, "w13's block scales " text, traits), \
    FORM(id, MOEBIT_AT(GEMM2), change_weight_scales, kind, "w2's block scales " text, traits)
#define OF_EITHER(id, kind, text, traits) \
    OF_ACTIVATIONS(id, kind, text, traits), \
    OF_WEIGHTS(id, kind, text, (traits) | MOEBIT_FAULT_COSTLY | MOEBIT_FAULT_RESCALES)
#define POWERS(kind, how) \
    OF_EITHER("B1", kind, "are rounded " how " power of two, and the codes are left as they were", \
              MOEBIT_FAULT_WHOLE), \
    FORM("B1", MOEBIT_GEMMS, change_all_scales, kind, \
         "all block scales are rounded " how " power of two, and the codes are left as they were", \
         MOEBIT_FAULT_WHOLE | MOEBIT_FAULT_COSTLY)
#define GROSS (MOEBIT_FAULT_GROSS | MOEBIT_FAULT_WHOLE)

const moebit_fault_model moebit_block_scale_faults[] = {
    POWERS(ROUNDED_UP, "up to a"),
    POWERS(ROUNDED, "to the nearest"),
    OF_EITHER("B2", ZEROED, "are 0, as if they were never written", GROSS),
    OF_EITHER("B2", IGNORED, "are left out", GROSS),
    OF_EITHER("B3", INVERTED, "are inverted", GROSS),
    OF_EITHER("B3", DOUBLED, "have exponents that are 1 too high", GROSS),
    OF_EITHER("B3", HALVED, "have exponents that are 1 too low", GROSS),
    OF_EITHER("B4", FIRST_OF_ROW, "are all taken from the first block of their row", MOEBIT_FAULT_WHOLE),
    OF_EITHER("B4", NEXT, "are taken from the next block", MOEBIT_FAULT_WHOLE),
    OF_EITHER("B4", PREVIOUS, "are taken from the block before", MOEBIT_FAULT_WHOLE),
    OF_EITHER("B4", EVERY_SECOND, "serve blocks of twice the length", MOEBIT_FAULT_WHOLE),
    OF_EITHER("L3", TRANSPOSED, "are read transposed", MOEBIT_FAULT_WHOLE),
    {0},
};
/* clang-format on */
