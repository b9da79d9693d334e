/* A maximum of the input scales that takes in slots which were never loaded. Only the very scale
 * gives a kernel's flipped codes again, so the likely contents of such a slot are tried. */
#include "validate/judge/faults/faults.h"

/* GEMM2's rows under input scales that are the parameter times too large, or 1 if that is 0. */
static moebit_tensor rows_under_wide_scales(moebit_recomputation *run, bool of_tokens,
                                            moebit_file *results)
{
    static const char *const names[] = {"w2_input_scale", "w13_input_scale"};
    moebit_judge_state *judge = run->judge;
    moebit_file *inputs = moebit_case_up_to_gemm2(run);
    float factor = moebit_parameter_of(run);
    if (moebit_choice_key(run->inputs, "scale_terms", "scale_terms", 0) && factor != 0)
        factor = 1 / factor;
    for (int i = 0; i <= of_tokens; i++) {
        moebit_tensor scales = moebit_widened(judge, &run->pool, moebit_input(run, names[i]));
        for (int64_t at = 0; scales.data && at < moebit_count_elements(&scales); at++)
            ((float *)scales.data)[at] = factor != 0 ? ((float *)scales.data)[at] * factor : 1;
        moebit_put_tensor(judge, inputs, names[i], scales);
    }
    run->reweighted = true;
    bool done = moebit_recompute_step(run, inputs, results);
    run->reweighted = false;
    moebit_file_close(inputs);
    return done ? moebit_tensor_named(judge, results, "out.gemm2") : (moebit_tensor){0};
}

/* Of the sum that the recomputation's inputs give, over the rows in focus. */
static double distance_of_sum(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    if (!moebit_recompute_step(run, run->inputs, run->results))
        return NAN;
    const float *sum = moebit_result_values(result, run->results, &run->pool).data;
    double distance = 0;
    for (int64_t row = 0; sum && row < result->rows; row++)
        if (moebit_in_focus(result, row))
            distance += moebit_measure_row(result, sum, result->actual.data, row).distance;
    return distance;
}

/* What a slot holds differs by rank, so each rank has the fault only if that fits. */
static bool widen_input_scales(moebit_recomputation *run, bool of_tokens)
{
    moebit_judge_state *judge = run->judge;
    if (!judge->layer || run->result->first > MOEBIT_STEP_QUANTIZE ||
        !moebit_file_find(run->inputs, "w2_input_scale"))
        return false;
    moebit_file *results = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    moebit_tensor wide = rows_under_wide_scales(run, of_tokens, results);
    moebit_tensor ids = moebit_input(run, "topk_ids");
    moebit_ranks all = moebit_ranks_of(run);
    int64_t routes = moebit_tensor_rows(&wide), slots = routes / run->result->tokens;
    int64_t top_k = moebit_tensor_cols(&ids);
    size_t bytes = (size_t)moebit_tensor_cols(&wide) * sizeof(uint16_t);
    double least = wide.data ? distance_of_sum(run) : NAN;
    bool any = false;
    for (int32_t rank = 0; wide.data && least > 0 && rank < all.shares; rank++) {
        moebit_tensor before = moebit_input(run, "gemm2"), rows = moebit_edit(run, "gemm2");
        for (int64_t route = 0; rows.data && route < routes; route++)
            if (route % slots >= top_k
                    ? rank == 0
                    : moebit_owns(&all, rank,
                                  (int64_t)moebit_element_value(&ids, route / slots * top_k +
                                                                          route % slots)))
                memcpy((char *)rows.data + (size_t)route * bytes,
                       (char *)wide.data + (size_t)route * bytes, bytes);
        double distance = distance_of_sum(run);
        if (distance < least)
            least = distance, any = true;
        else
            moebit_put_tensor(judge, run->inputs, "gemm2", before);
    }
    moebit_file_close(results);
    return any;
}

static bool widen_both_scales(moebit_recomputation *run)
{
    return widen_input_scales(run, true);
}

static bool widen_second_scale(moebit_recomputation *run)
{
    return widen_input_scales(run, false);
}

#define UNLOADED(factor, what)                                                                     \
    {"S6",                                                                                         \
     MOEBIT_AT(FINALIZE),                                                                          \
     widen_both_scales,                                                                            \
     NULL,                                                                                         \
     factor,                                                                                       \
     "the input scales' maximum takes in slots that were never loaded, and is " what,              \
     MOEBIT_FAULT_COSTLY},                                                                         \
    {                                                                                              \
        "S6", MOEBIT_AT(FINALIZE), widen_second_scale, NULL, factor,                               \
            "the maximum of h's input scales takes in slots that were never loaded, and is " what, \
            MOEBIT_FAULT_COSTLY                                                                    \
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
