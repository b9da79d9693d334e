/* Faults of padding, of buffers and of the offsets into them. */
#include "validate/judge/faults.h"

#define MAP "expanded_idx_to_permuted_idx"

/* Allows any result in the tokens that have a NaN or Inf where they should not. */
static bool excuse_nonfinite(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    bool any = false;
    for (int64_t row = 0; row < claim->rows; row++)
        if (claim->gaps[row].nonfinite)
            any = trial->excused[moebit_token_of(claim, row)] = true;
    return any;
}

static bool has_nonfinite_column(const moebit_claim *claim)
{
    const float *theirs = claim->theirs.data;
    for (int64_t col = 0; col < claim->cols; col++) {
        int64_t row = 0;
        while (row < claim->rows && !isfinite(theirs[row * claim->cols + col]))
            row++;
        if (row == claim->rows && row > 1)
            return true;
    }
    return false;
}

/* A NaN among the scales spoils a whole row of the product, or a whole column. */
static bool read_scale_padding(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    moebit_format format =
        moebit_format_key(trial, trial->inquiry->layer ? "act_format" : "a_format");
    if (moebit_format_describe(format)->scale_dtype != MOEBIT_DTYPE_U8)
        return false;
    bool swizzled = moebit_choice_key(claim->inputs, "scale_layout", "scale_layout", 0) ||
                    moebit_choice_key(claim->inputs, "x_scale_layout", "scale_layout", 0);
    bool any = has_nonfinite_column(claim) && excuse_nonfinite(trial);
    for (int64_t row = 0; row < claim->rows; row++)
        if (claim->gaps[row].distance >= MOEBIT_ALL_NONFINITE ||
            (swizzled && claim->gaps[row].slope == 0))
            any = trial->excused[moebit_token_of(claim, row)] = true;
    return any;
}

/* The stored result tells which rows are missing: between the GEMMs they are zero. */
static bool lose_zero_rows(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    if (trial->step != claim->last || !trial->inquiry->layer)
        return false;
    moebit_tensor rows = moebit_edit_result(trial, claim->name);
    bool any = false;
    for (int64_t row = 0; rows.data && row < claim->rows; row++)
        if (moebit_stored_zeros(claim, row, row + 1)) {
            memset((float *)rows.data + row * claim->cols, 0, (size_t)claim->cols * sizeof(float));
            any = true;
        }
    return any;
}

/* In the sum, a token loses the terms of which its error holds about one. If all are lost, the
 * cause lies elsewhere. */
static bool lose_fitting_terms(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    if (!trial->inquiry->layer || strcmp(claim->name, "out.y") != 0 ||
        !moebit_split_sum.before(trial) || !moebit_trial_run(trial, trial->inputs, trial->results))
        return false;
    const float *y = moebit_claim_values(claim, trial->results, &trial->pool).data;
    const float *theirs = claim->theirs.data;
    moebit_tensor rows = moebit_edit(trial, "gemm2");
    int64_t slots = moebit_tensor_rows(&rows) / claim->tokens, cols = claim->cols;
    int64_t lost = 0, kept = 0;
    float *error = moebit_pool_take(trial->inquiry, &trial->pool, cols, sizeof *error);
    for (int64_t token = 0; y && rows.data && error && token < claim->tokens; token++) {
        double gains[MOEBIT_MAX_SLOTS];
        for (int64_t col = 0, at = token * cols; col < cols; col++, at++)
            error[col] = theirs[at] - y[at];
        if (!moebit_in_focus(claim, token) || !moebit_fit_terms(&trial->terms, token, error, gains))
            continue;
        for (int64_t slot = 0; slot < trial->terms.shape[0]; slot++) {
            bool gone = fabs(gains[slot] + 1) < 1.0 / 3;
            if (gone)
                memset((uint16_t *)rows.data + (token * slots + slot) * cols, 0,
                       (size_t)cols * sizeof(uint16_t));
            lost += gone;
            kept += !gone && (gains[slot] != 0 || claim->gaps[token].slope != 0);
        }
    }
    for (int64_t row = 0; row < claim->rows; row++)
        kept += !moebit_in_focus(claim, row) && claim->gaps[row].slope != 0;
    return lost > 0 && kept > 0;
}

/* The parameter is the power of two at which the offset of an element wraps: 2^30 elements of
 * BF16 are 2^31 bytes. A layer's rows are taken to lie in the order of the routes. */
static bool overflow_offsets(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    bool layer = trial->inquiry->layer, any = false;
    moebit_tensor rows = moebit_input(trial, layer ? "gemm2" : "gemm2_permuted");
    moebit_tensor map = moebit_input(trial, layer ? "topk_ids" : MAP);
    double width = (double)moebit_tensor_cols(&rows), held = (double)moebit_tensor_rows(&rows);
    int64_t slots = moebit_tensor_cols(&map);
    for (int64_t route = 0; route < moebit_count_elements(&map); route++) {
        double row = layer ? (double)route : moebit_element_value(&map, route);
        if (row < held && (row + 1) * width > ldexp(1, (int)moebit_parameter_of(trial)))
            any = trial->excused[route / slots % claim->tokens] = true;
    }
    return any;
}

#define WRAPS(power, what)                                              \
    {                                                                   \
        "P5", MOEBIT_AT(FINALIZE), overflow_offsets, NULL, power,       \
            "a row's offset overflows 32 bits, counted in " what, false \
    }

const moebit_fault_model moebit_buffer_faults[] = {
    {"P1", MOEBIT_AT(GEMM1), read_scale_padding, NULL, 0,
     "the unwritten padding of swizzled scales is read", false},
    {"P2", MOEBIT_GEMMS, NULL, lose_zero_rows, 0, "rows of an expert's tile are not stored", false},
    {"P2", MOEBIT_AT(FINALIZE), lose_fitting_terms, NULL, 0,
     "rows of an expert's tile are lost: tokens lack whole terms", true},
    {"P3", MOEBIT_AT(FINALIZE), NULL, moebit_fit_other_experts, 0,
     "ids of an earlier batch are taken as live: tokens hold terms of experts that they did not "
     "choose",
     true},
    WRAPS(30, "bytes"),
    WRAPS(31, "elements"),
    WRAPS(32, "unsigned elements"),
    {"P4", MOEBIT_AT(FINALIZE), excuse_nonfinite, NULL, 0, "a buffer is read that was not written",
     false},
    {0},
};
