/* The order of gate and up in a stored out.gemm1, which follows the kernel's order of w13. */
#include "validate/judge/stored_results.h"

#include "common/jobs/layout.h"
#include "common/options/activations.h"

#define NAME "out.gemm1"
#define CLEARLY 0.8 /* of a distance */

static const int64_t groups[] = {0 /* halves */, 1, 8, 16, 32, 64, 128};
static const int32_t shuffles[] = {0, 16, 32};

/* The first `rows` rows of `stored`, with gate first. */
static moebit_tensor restored(moebit_judge_state *judge, moebit_pool *pool, moebit_tensor stored,
                              int64_t rows, moebit_arrangement order)
{
    int64_t cols = stored.shape[1];
    moebit_tensor plain =
        moebit_new_tensor(judge, pool, moebit_tensor_2d(NULL, stored.dtype, rows, cols));
    for (int64_t col = 0; plain.data && col < cols; col++) {
        int64_t source = moebit_arranged_source(&order, cols, col);
        for (int64_t at = 0; at < rows * cols; at += cols)
            moebit_element_put(&plain, at + source, moebit_element_bits(&stored, at + col));
    }
    return plain;
}

/* The order in which the columns agree best with the computed ones. Its group is 0 if that is the
 * plain order. */
static moebit_arrangement likeliest(moebit_judge_state *judge, moebit_tensor stored,
                                    moebit_tensor computed, bool gated)
{
    int64_t cols = stored.shape[1];
    computed.shape[0] = moebit_least(stored.shape[0], 64);
    moebit_arrangement best = {0};
    /* Chance must not make a wrong result look like one in another order. */
    double most = moebit_likeness(&computed, &stored) + 0.1;
    for (size_t i = 0; i < 2 * sizeof groups / sizeof *groups; i++)
        for (size_t j = 0; j < sizeof shuffles / sizeof *shuffles; j++) {
            moebit_arrangement order = {groups[i / 2] ? groups[i / 2] : cols / 2, i % 2,
                                        .shuffle = shuffles[j]};
            if (cols % (2 * order.group) || (order.shuffle && cols % order.shuffle) ||
                (!gated && i > 0))
                continue;
            moebit_pool pool = {0};
            moebit_tensor read = restored(judge, &pool, stored, computed.shape[0], order);
            double likeness = read.data ? moebit_likeness(&computed, &read) : -1;
            if (likeness > most)
                best = order, most = likeness;
            moebit_pool_release(&pool);
        }
    return best;
}

/* How far the next stored result is from what follows from this gemm1. NaN if there is none. */
static double distance_after(moebit_judge_state *judge, const moebit_stored_results *loaded,
                             const moebit_numerics *numerics, moebit_tensor gemm1)
{
    moebit_stage_result result = {judge, .file = loaded->stored, .first = MOEBIT_STEP_ACTIVATION,
                                  .tokens = loaded->tokens};
    for (result.last = result.first; result.last <= MOEBIT_STEP_FINALIZE; result.last++)
        if (moebit_file_find(loaded->stored, result.name = moebit_step_results(result.last)[0]))
            break;
    if (result.last > MOEBIT_STEP_FINALIZE)
        return NAN;
    moebit_pool pool = {0};
    moebit_file *results = moebit_alias(judge, loaded->stored);
    result.inputs = moebit_alias(judge, loaded->inputs);
    moebit_put_tensor(judge, results, NAME, gemm1);
    moebit_feed(judge, result.inputs, results, MOEBIT_STEP_GEMM1);
    result.actual = moebit_result_values(&result, loaded->stored, &pool);
    result.rows = moebit_tensor_rows(&result.actual);
    result.cols = moebit_tensor_cols(&result.actual);
    double distance = NAN;
    if (result.actual.data)
        distance = moebit_score_of(&result, &(moebit_hypothesis){.numerics = *numerics}).distance;
    moebit_file_close(result.inputs);
    moebit_file_close(results);
    moebit_pool_release(&pool);
    return distance;
}

/* Exchanged halves look just like a kernel that has up first. What tells them apart is how the
 * kernel itself read the columns. */
void moebit_order_gemm1(moebit_judge_state *judge, const moebit_stored_results *loaded,
                        const moebit_numerics *numerics)
{
    moebit_tensor stored = moebit_tensor_named(judge, loaded->stored, NAME);
    if (!stored.data || stored.shape[1] % 2)
        return;
    bool gated = moebit_is_gated(moebit_choice_key(loaded->inputs, "activation", "activation", 0));
    moebit_arrangement order =
        likeliest(judge, stored, moebit_tensor_named(judge, loaded->computed, NAME), gated);
    if (order.group == 0)
        return;
    moebit_tensor plain = restored(judge, &judge->pool, stored, stored.shape[0], order);
    double as_stored = distance_after(judge, loaded, numerics, stored);
    bool arranged = moebit_choice_key(loaded->inputs, "weight_layout", "weight_layout", 0) ||
                    moebit_choice_key(loaded->inputs, "w13_layout", "weight_layout", 0);
    if (isnan(as_stored) ? arranged
                         : distance_after(judge, loaded, numerics, plain) * CLEARLY <= as_stored)
        moebit_put_tensor(judge, loaded->stored, NAME, plain);
}
