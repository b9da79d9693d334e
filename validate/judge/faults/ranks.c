/* Faults of several ranks, as one rank can compute them. */
#include "validate/judge/faults/faults.h"

#include "moebit/comm.h"

#define MAP "expanded_idx_to_permuted_idx"

/* In a case that holds one rank's experts. */
static bool use_global_ids(moebit_recomputation *run)
{
    bool mapped = moebit_file_find(run->inputs, "expert_map") != NULL;
    bool offset = moebit_count_key(run->inputs, "local_expert_offset") != 0;
    moebit_file_remove(run->inputs, "expert_map");
    moebit_change_key(run, "local_expert_offset", NULL);
    return mapped || offset;
}

enum {
    MISSING,
    WRAPPED
};

/* The experts of the later ranks add nothing, or the first rank's stand in for them. */
static bool misplace_later_ids(moebit_recomputation *run)
{
    moebit_ranks all = moebit_ranks_of(run);
    moebit_tensor ids = moebit_edit_wide(run, "topk_ids");
    int32_t *id = ids.data;
    for (int64_t i = 0; id && all.shares > 1 && i < moebit_count_elements(&ids); i++)
        for (int32_t rank = 1; rank < all.shares; rank++)
            if (moebit_owns(&all, rank, id[i]))
                id[i] =
                    moebit_parameter_of(run) == MISSING
                        ? -1
                        : id[i] - (int32_t)moebit_linear_share(all.experts, all.shares, rank).first;
    return all.shares > 1;
}

/* Every rank that has the token looks its ids up in its own weights, so a slot becomes one for
 * each rank. */
static bool look_up_on_every_rank(moebit_recomputation *run)
{
    moebit_ranks all = moebit_ranks_of(run);
    moebit_tensor ids = moebit_input(run, "topk_ids"), weights = moebit_input(run, "topk_weights");
    int64_t top_k = moebit_tensor_cols(&ids), slots = top_k * all.shares;
    if (all.shares < 2 || slots > MOEBIT_MAX_SLOTS)
        return false;
    moebit_tensor like = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, run->result->tokens, slots);
    moebit_tensor more_ids = moebit_new_tensor(run->judge, &run->pool, like);
    like.dtype = MOEBIT_DTYPE_F32;
    moebit_tensor more_weights = moebit_new_tensor(run->judge, &run->pool, like);
    for (int64_t at = 0; more_weights.data && at < moebit_count_elements(&like); at++) {
        int64_t first = at / slots * top_k, route = first + at % top_k;
        int32_t rank = (int32_t)(at % slots / top_k);
        bool has_token = !all.dispatch;
        for (int64_t other = first; other < first + top_k; other++)
            has_token |= moebit_owns(&all, rank, (int64_t)moebit_element_value(&ids, other));
        int64_t id = (int64_t)moebit_element_value(&ids, route);
        moebit_range share = moebit_linear_share(all.experts, all.shares, rank);
        ((int32_t *)more_ids.data)[at] =
            has_token && id >= 0 && id < share.count ? (int32_t)(share.first + id) : -1;
        ((float *)more_weights.data)[at] = (float)moebit_element_value(&weights, route);
    }
    moebit_put_tensor(run->judge, run->inputs, "topk_ids", more_ids);
    moebit_put_tensor(run->judge, run->inputs, "topk_weights", more_weights);
    moebit_change_key(run, "top_k", NULL);
    return true;
}

/* The case's own number of ranks if the model's parameter is 0, and else that guess at it. */
static float copies(const moebit_recomputation *run, int32_t stated)
{
    if (moebit_parameter_of(run) == 0)
        return (float)stated;
    return moebit_ranks_of(run).count == 1 ? moebit_parameter_of(run) : 1;
}

static bool multiply(moebit_recomputation *run, const char *name, float factor)
{
    moebit_tensor values = factor == 1 ? (moebit_tensor){0} : moebit_edit_wide(run, name);
    for (int64_t i = 0; values.data && i < moebit_count_elements(&values); i++)
        ((float *)values.data)[i] *= factor;
    return values.data != NULL;
}

static bool repeat_shared(moebit_recomputation *run)
{
    float factor = copies(run, moebit_ranks_of(run).count);
    int64_t shared = moebit_count_key(run->inputs, "num_shared_experts");
    moebit_tensor rows = shared && factor != 1 ? moebit_edit(run, "gemm2") : (moebit_tensor){0};
    int64_t cols = moebit_tensor_cols(&rows),
            slots = moebit_tensor_rows(&rows) / run->result->tokens;
    for (int64_t i = 0; rows.data && i < moebit_count_elements(&rows); i++)
        if (i / cols % slots >= slots - shared)
            moebit_element_put(&rows, i,
                               moebit_bf16_encode((float)moebit_element_value(&rows, i) * factor));
    return multiply(run, "shared_output", factor) || rows.data;
}

static bool repeat_residual(moebit_recomputation *run)
{
    return multiply(run, "residual", copies(run, moebit_ranks_of(run).count));
}

static bool repeat_bias(moebit_recomputation *run)
{
    return run->reweighted = multiply(run, "w2_bias", copies(run, moebit_ranks_of(run).slices));
}

/* Leaves one rank's part of the rows in the recomputation's inputs, which are those of GEMM2 in a
 * layer. */
static void keep_rank(moebit_recomputation *run, const moebit_ranks *all, int32_t rank)
{
    bool layer = run->judge->layer;
    moebit_tensor routes = moebit_edit_wide(run, layer ? "topk_ids" : MAP);
    int64_t count = moebit_count_elements(&routes);
    for (int64_t i = 0; routes.data && i < count; i++)
        if (layer ? !moebit_owns(all, rank, ((int32_t *)routes.data)[i])
                  : i * all->count / count != rank)
            ((int32_t *)routes.data)[i] = -1;
    moebit_tensor given = moebit_edit_wide(run, "shared_output");
    count = moebit_count_elements(&given);
    for (int64_t i = 0; given.data && i < count; i++)
        if ((given.rank == 3 ? i * given.shape[0] / count : 0) != rank)
            ((float *)given.data)[i] = 0;
    if (rank > 0 && moebit_parameter_of(run) == 0)
        multiply(run, "residual", 0);
    if (!layer)
        return;
    moebit_edit(run, "h");
    moebit_blocks h =
        moebit_blocks_named(run->judge, run->inputs, "h", moebit_format_key(run, "act_format"), 0);
    int64_t block =
        moebit_most(moebit_most(moebit_format_describe(h.format)->block,
                                moebit_format_describe(moebit_format_key(run, "format"))->block),
                    1);
    moebit_range slice = moebit_linear_share(h.cols / block, all->slices, rank / all->shares);
    if (h.rows == 0)
        return;
    moebit_keep_columns(&h, slice.first * block, (slice.first + slice.count) * block);
    int64_t slots = h.rows / run->result->tokens;
    size_t bytes = moebit_count_bytes(&h.data) / (size_t)h.rows;
    for (int64_t row = 0; rank % all->shares > 0 && row < h.rows; row++)
        if (row % slots >= moebit_tensor_cols(&routes))
            memset((char *)h.data.data + (size_t)row * bytes, 0, bytes);
}

/* The parameter tells whether every rank adds the residual first, or only one. */
static bool normalize_parts(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    moebit_ranks all = moebit_ranks_of(run);
    if (run->step != MOEBIT_STEP_FINALIZE || all.count < 2 ||
        strcmp(run->result->name, "out.norm") != 0 ||
        (judge->layer && !moebit_file_find(run->results, "out.h")))
        return false;
    moebit_tensor sum = moebit_edit_result(run, "out.norm");
    moebit_file *whole = run->inputs, *parts = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&parts, judge->error));
    bool done = sum.data != NULL;
    for (int32_t rank = 0; done && rank < all.count; rank++) {
        run->inputs = moebit_alias(judge, whole);
        if (judge->layer) {
            moebit_put_tensor(judge, run->inputs, "gemm2", (moebit_tensor){0});
            moebit_feed(judge, run->inputs, run->results, MOEBIT_STEP_REQUANTIZE);
        }
        if (moebit_judge_ok(judge))
            keep_rank(run, &all, rank);
        done = moebit_recompute_step(run, run->inputs, parts);
        moebit_tensor part = moebit_tensor_named(judge, parts, "out.norm");
        for (int64_t i = 0; done && part.data && i < moebit_count_elements(&sum); i++)
            ((float *)sum.data)[i] =
                (rank ? ((float *)sum.data)[i] : 0) + (float)moebit_element_value(&part, i);
        moebit_file_close(run->inputs);
    }
    run->inputs = whole;
    moebit_file_close(parts);
    return done;
}

#define GLOBAL_IDS(change, form, text)                                                             \
    {                                                                                              \
        "D1", MOEBIT_EXPERTS, change, NULL, form, "global expert ids are used as local ones" text, \
            0                                                                                      \
    }
#define REPEATED(guess, ranks)                                                                       \
    {                                                                                                \
        "D2",                                                                                        \
        MOEBIT_AT(FINALIZE),                                                                         \
        repeat_shared,                                                                               \
        NULL,                                                                                        \
        guess,                                                                                       \
        "the shared expert is added on " ranks,                                                      \
        0},                                                                                          \
        {"D2", MOEBIT_AT(FINALIZE), repeat_residual, NULL, guess, "the residual is added on " ranks, \
         0},                                                                                         \
    {                                                                                                \
        "D2", MOEBIT_AT(GEMM2), repeat_bias, NULL, guess, "the down bias is added on " ranks, 0      \
    }
#define PARTS(everywhere)                                                                \
    {                                                                                    \
        "N4", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), NULL, normalize_parts, everywhere, \
            "each rank normalizes its partial sum before the reduction", 0               \
    }

const moebit_fault_model moebit_rank_faults[] = {
    GLOBAL_IDS(use_global_ids, 0, ""),
    GLOBAL_IDS(look_up_on_every_rank, 0, " on every rank"),
    GLOBAL_IDS(misplace_later_ids, MISSING, ", and only the first rank finds its experts"),
    GLOBAL_IDS(misplace_later_ids, WRAPPED, ": every rank holds the first rank's experts"),
    REPEATED(0, "every rank"),
    REPEATED(2, "2 ranks"),
    REPEATED(4, "4 ranks"),
    REPEATED(8, "8 ranks"),
    PARTS(0),
    PARTS(1),
    {0},
};
