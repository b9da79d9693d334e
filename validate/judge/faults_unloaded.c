/* A maximum of the input scales that takes in slots which were never loaded. Only the very scale
 * gives a kernel's flipped codes again, so the likely contents of such a slot are tried. */
#include "validate/judge/faults.h"

/* GEMM2's rows under input scales that are the parameter times too large, or 1 if that is 0. */
static moebit_tensor rows_under_wide_scales(moebit_trial *trial, bool of_tokens,
                                            moebit_file *results)
{
    static const char *const names[] = {"w2_input_scale", "w13_input_scale"};
    moebit_inquiry *inquiry = trial->inquiry;
    moebit_file *inputs = moebit_case_up_to_gemm2(trial);
    float factor = moebit_parameter_of(trial);
    if (moebit_choice_key(trial->inputs, "scale_terms", "scale_terms", 0) && factor != 0)
        factor = 1 / factor;
    for (int i = 0; i <= of_tokens; i++) {
        moebit_tensor scales = moebit_widened(inquiry, &trial->pool, moebit_input(trial, names[i]));
        for (int64_t at = 0; scales.data && at < moebit_count_elements(&scales); at++)
            ((float *)scales.data)[at] = factor != 0 ? ((float *)scales.data)[at] * factor : 1;
        moebit_put_tensor(inquiry, inputs, names[i], scales);
    }
    trial->reweighted = true;
    bool done = moebit_trial_run(trial, inputs, results);
    trial->reweighted = false;
    moebit_file_close(inputs);
    return done ? moebit_tensor_named(inquiry, results, "out.gemm2") : (moebit_tensor){0};
}

/* Of the sum that the trial's inputs give, over the rows in focus. */
static double distance_of_sum(moebit_trial *trial)
{
    const moebit_claim *claim = trial->claim;
    if (!moebit_trial_run(trial, trial->inputs, trial->results))
        return NAN;
    const float *sum = moebit_claim_values(claim, trial->results, &trial->pool).data;
    double distance = 0;
    for (int64_t row = 0; sum && row < claim->rows; row++)
        if (moebit_in_focus(claim, row))
            distance += moebit_row_gap(claim, sum, claim->theirs.data, row).distance;
    return distance;
}

/* What a slot holds differs by rank, so each rank has the fault only if that fits. */
static bool widen_input_scales(moebit_trial *trial, bool of_tokens)
{
    moebit_inquiry *inquiry = trial->inquiry;
    if (!inquiry->layer || trial->claim->first > MOEBIT_STEP_QUANTIZE ||
        !moebit_file_find(trial->inputs, "w2_input_scale"))
        return false;
    moebit_file *results = NULL;
    MOEBIT_INQUIRE(inquiry, moebit_file_create(&results, inquiry->error));
    moebit_tensor wide = rows_under_wide_scales(trial, of_tokens, results);
    moebit_tensor ids = moebit_input(trial, "topk_ids");
    moebit_ranks all = moebit_ranks_of(trial);
    int64_t routes = moebit_tensor_rows(&wide), slots = routes / trial->claim->tokens;
    int64_t top_k = moebit_tensor_cols(&ids);
    size_t bytes = (size_t)moebit_tensor_cols(&wide) * sizeof(uint16_t);
    double least = wide.data ? distance_of_sum(trial) : NAN;
    bool any = false;
    for (int32_t rank = 0; wide.data && least > 0 && rank < all.shares; rank++) {
        moebit_tensor before = moebit_input(trial, "gemm2"), rows = moebit_edit(trial, "gemm2");
        for (int64_t route = 0; rows.data && route < routes; route++)
            if (route % slots >= top_k
                    ? rank == 0
                    : moebit_owns(&all, rank,
                                  (int64_t)moebit_element_value(&ids, route / slots * top_k +
                                                                          route % slots)))
                memcpy((char *)rows.data + (size_t)route * bytes,
                       (char *)wide.data + (size_t)route * bytes, bytes);
        double distance = distance_of_sum(trial);
        if (distance < least)
            least = distance, any = true;
        else
            moebit_put_tensor(inquiry, trial->inputs, "gemm2", before);
    }
    moebit_file_close(results);
    return any;
}

static bool widen_both_scales(moebit_trial *trial)
{
    return widen_input_scales(trial, true);
}

static bool widen_second_scale(moebit_trial *trial)
{
    return widen_input_scales(trial, false);
}

#define UNLOADED(factor, what)                                                                     \
    {"S6",                                                                                         \
     MOEBIT_AT(FINALIZE),                                                                          \
     widen_both_scales,                                                                            \
     NULL,                                                                                         \
     factor,                                                                                       \
     "the input scales' maximum takes in slots that were never loaded, and is " what,              \
     true},                                                                                        \
    {                                                                                              \
        "S6", MOEBIT_AT(FINALIZE), widen_second_scale, NULL, factor,                               \
            "the maximum of h's input scales takes in slots that were never loaded, and is " what, \
            true                                                                                   \
    }

const moebit_fault_model moebit_unloaded_faults[] = {
    UNLOADED(0, "1"),
    UNLOADED(1e6f, "about a million times too large, or more"),
    UNLOADED(1e5f, "1e5 times too large"),
    UNLOADED(1e4f, "1e4 times too large"),
    UNLOADED(1e3f, "1e3 times too large"),
    UNLOADED(1e2f, "100 times too large"),
    {0},
};
