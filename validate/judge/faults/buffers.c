/* Faults of padding, of buffers and of the offsets into them. */
#include "validate/judge/faults/faults.h"

#define MAP "expanded_idx_to_permuted_idx"

/* Allows any result in the tokens that have a NaN or Inf where they should not. */
static bool mark_nonfinite(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    bool any = false;
    for (int64_t row = 0; row < result->rows; row++)
        if (result->row_errors[row].nonfinite)
            any = run->unpredicted[moebit_token_of(result, row)] = true;
    return any;
}

static bool has_nonfinite_column(const moebit_stage_result *result)
{
    const float *actual = result->actual.data;
    for (int64_t col = 0; col < result->cols; col++) {
        int64_t row = 0;
        while (row < result->rows && !isfinite(actual[row * result->cols + col]))
            row++;
        if (row == result->rows && row > 1)
            return true;
    }
    return false;
}

/* A NaN among the scales spoils a whole row of the product, or a whole column. */
static bool read_scale_padding(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    moebit_format format = moebit_format_key(run, run->judge->layer ? "act_format" : "a_format");
    if (moebit_format_describe(format)->scale_dtype != MOEBIT_DTYPE_U8)
        return false;
    bool swizzled = moebit_choice_key(result->inputs, "scale_layout", "scale_layout", 0) ||
                    moebit_choice_key(result->inputs, "x_scale_layout", "scale_layout", 0);
    bool any = has_nonfinite_column(result) && mark_nonfinite(run);
    for (int64_t row = 0; row < result->rows; row++)
        if (result->row_errors[row].distance >= MOEBIT_ALL_NONFINITE ||
            (swizzled && result->row_errors[row].slope == 0))
            any = run->unpredicted[moebit_token_of(result, row)] = true;
    return any;
}

/* The stored result tells which rows are missing: between the GEMMs they are zero. */
static bool lose_zero_rows(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    if (run->step != result->last || !run->judge->layer)
        return false;
    moebit_tensor rows = moebit_edit_result(run, result->name);
    bool any = false;
    for (int64_t row = 0; rows.data && row < result->rows; row++)
        if (moebit_stored_zeros(result, row, row + 1)) {
            memset((float *)rows.data + row * result->cols, 0,
                   (size_t)result->cols * sizeof(float));
            any = true;
        }
    return any;
}

/* In the sum, a token loses the contributions of which its error holds about one. If all are lost,
 * the cause lies elsewhere. */
static bool lose_fitting_contributions(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    if (!run->judge->layer || strcmp(result->name, "out.y") != 0 || !moebit_split_sum.before(run) ||
        !moebit_recompute_step(run, run->inputs, run->results))
        return false;
    const float *y = moebit_result_values(result, run->results, &run->pool).data;
    const float *actual = result->actual.data;
    moebit_tensor rows = moebit_edit(run, "gemm2");
    int64_t slots = moebit_tensor_rows(&rows) / result->tokens, cols = result->cols;
    int64_t width = moebit_tensor_cols(&rows), lost = 0, kept = 0;
    float *error = moebit_pool_take(run->judge, &run->pool, cols, sizeof *error);
    for (int64_t token = 0; y && rows.data && error && token < result->tokens; token++) {
        double gains[MOEBIT_MAX_SLOTS];
        for (int64_t col = 0, at = token * cols; col < cols; col++, at++)
            error[col] = actual[at] - y[at];
        if (!moebit_in_focus(result, token) ||
            !moebit_fit_contributions(&run->contributions, token, error, gains))
            continue;
        for (int64_t slot = 0; slot < run->contributions.shape[0]; slot++) {
            bool gone = fabs(gains[slot] + 1) < 1.0 / 3;
            if (gone)
                memset((uint16_t *)rows.data + (token * slots + slot) * width, 0,
                       (size_t)width * sizeof(uint16_t));
            lost += gone;
            kept += !gone && (gains[slot] != 0 || result->row_errors[token].slope != 0);
        }
    }
    for (int64_t row = 0; row < result->rows; row++)
        kept += !moebit_in_focus(result, row) && result->row_errors[row].slope != 0;
    return lost > 0 && kept > 0;
}

enum {
    PADDING_TO_LAST,
    PADDING_TO_FIRST,
    FOREIGN_TO_LAST,
    FOREIGN_TO_FIRST,
    CLAMPED
};

/* Ids that name no expert of this rank are looked up all the same. */
static bool take_dead_ids(moebit_recomputation *run)
{
    if (!run->judge->layer || moebit_file_find(run->inputs, "expert_map"))
        return false;
    int form = (int)moebit_parameter_of(run);
    int32_t first = (int32_t)moebit_count_key(run->inputs, "local_expert_offset");
    int32_t last = (int32_t)moebit_expert_count(run->judge, run->inputs) - 1;
    moebit_tensor ids = moebit_edit_wide(run, "topk_ids");
    bool any = false;
    for (int64_t route = 0; ids.data && route < moebit_count_elements(&ids); route++) {
        int32_t *id = (int32_t *)ids.data + route;
        bool padding_only = form == PADDING_TO_LAST || form == PADDING_TO_FIRST;
        if (!moebit_in_focus(run->result, route / moebit_tensor_cols(&ids) *
                                              (run->result->rows / run->result->tokens)) ||
            (padding_only ? *id >= 0 : *id >= first && *id <= last))
            continue;
        *id = form == PADDING_TO_LAST || form == FOREIGN_TO_LAST || (form == CLAMPED && *id > last)
                  ? last
                  : first;
        any = true;
    }
    return any;
}

/* The parameter is the power of two at which the offset of an element wraps: 2^30 elements of
 * BF16 are 2^31 bytes. A layer's rows are taken to lie in the order of the routes. */
static bool overflow_offsets(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    bool layer = run->judge->layer, any = false;
    moebit_tensor rows = moebit_input(run, layer ? "gemm2" : "gemm2_permuted");
    moebit_tensor map = moebit_input(run, layer ? "topk_ids" : MAP);
    double width = (double)moebit_tensor_cols(&rows), held = (double)moebit_tensor_rows(&rows);
    int64_t slots = moebit_tensor_cols(&map);
    for (int64_t route = 0; route < moebit_count_elements(&map); route++) {
        double row = layer ? (double)route : moebit_element_value(&map, route);
        if (row < held && (row + 1) * width > ldexp(1, (int)moebit_parameter_of(run)))
            any = run->unpredicted[route / slots % result->tokens] = true;
    }
    return any;
}

#define WRAPS(power, what)                                          \
    {                                                               \
        "P5", MOEBIT_AT(FINALIZE), overflow_offsets, NULL, power,   \
            "a row's offset overflows 32 bits, counted in " what, 0 \
    }
#define DEAD(form, text)                                                          \
    {                                                                             \
        "P6", MOEBIT_EXPERTS, take_dead_ids, NULL, form, text, MOEBIT_FAULT_WHOLE \
    }

const moebit_fault_model moebit_buffer_faults[] = {
    {"P1", MOEBIT_AT(GEMM1), read_scale_padding, NULL, 0,
     "the unwritten padding of swizzled scales is read", 0},
    DEAD(PADDING_TO_LAST, "the padding id -1 is taken as the last expert"),
    DEAD(PADDING_TO_FIRST, "the padding id -1 is taken as the first expert"),
    DEAD(FOREIGN_TO_LAST, "ids of other ranks and -1 are taken as the last expert"),
    DEAD(FOREIGN_TO_FIRST, "ids of other ranks and -1 are taken as the first expert"),
    DEAD(CLAMPED, "ids of other ranks and -1 are clamped to this rank's experts"),
    {"P2", MOEBIT_GEMMS, NULL, lose_zero_rows, 0, "rows of an expert's tile are not stored", 0},
    {"P2", MOEBIT_AT(FINALIZE), lose_fitting_contributions, NULL, 0,
     "rows of an expert's tile are lost: tokens lack whole terms", MOEBIT_FAULT_COSTLY},
    {"P3", MOEBIT_AT(FINALIZE), NULL, moebit_fit_other_experts, 0,
     "ids of an earlier batch are taken as live: tokens hold terms of experts that they did not "
     "choose",
     MOEBIT_FAULT_COSTLY | MOEBIT_FAULT_FITTED},
    WRAPS(30, "bytes"),
    WRAPS(31, "elements"),
    WRAPS(32, "unsigned elements"),
    {"P4", MOEBIT_AT(FINALIZE), mark_nonfinite, NULL, 0, "a buffer is read that was not written",
     0},
    {0},
};
