/* Faults of several ranks, as one rank can compute them. */
#include "validate/judge/faults.h"

#include "moebit/comm.h"

#define MAP "expanded_idx_to_permuted_idx"

/* In a case that holds one rank's experts. */
static bool use_global_ids(moebit_trial *trial)
{
    bool mapped = moebit_file_find(trial->inputs, "expert_map") != NULL;
    bool offset = moebit_count_key(trial->inputs, "local_expert_offset") != 0;
    moebit_file_remove(trial->inputs, "expert_map");
    moebit_change_key(trial, "local_expert_offset", NULL);
    return mapped || offset;
}

enum {
    MISSING,
    WRAPPED
};

/* The experts of the later ranks add nothing, or the first rank's stand in for them. */
static bool misplace_later_ids(moebit_trial *trial)
{
    moebit_ranks all = moebit_ranks_of(trial);
    moebit_tensor ids = moebit_edit_wide(trial, "topk_ids");
    int32_t *id = ids.data;
    for (int64_t i = 0; id && all.shares > 1 && i < moebit_count_elements(&ids); i++)
        for (int32_t rank = 1; rank < all.shares; rank++)
            if (moebit_owns(&all, rank, id[i]))
                id[i] =
                    moebit_parameter_of(trial) == MISSING
                        ? -1
                        : id[i] - (int32_t)moebit_linear_share(all.experts, all.shares, rank).first;
    return all.shares > 1;
}

/* Every rank that has the token looks its ids up in its own weights, so a slot becomes one for
 * each rank. */
static bool look_up_on_every_rank(moebit_trial *trial)
{
    moebit_ranks all = moebit_ranks_of(trial);
    moebit_tensor ids = moebit_input(trial, "topk_ids"),
                  weights = moebit_input(trial, "topk_weights");
    int64_t top_k = moebit_tensor_cols(&ids), slots = top_k * all.shares;
    if (all.shares < 2 || slots > MOEBIT_MAX_SLOTS)
        return false;
    moebit_tensor like = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, trial->claim->tokens, slots);
    moebit_tensor more_ids = moebit_new_tensor(trial->inquiry, &trial->pool, like);
    like.dtype = MOEBIT_DTYPE_F32;
    moebit_tensor more_weights = moebit_new_tensor(trial->inquiry, &trial->pool, like);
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
    moebit_put_tensor(trial->inquiry, trial->inputs, "topk_ids", more_ids);
    moebit_put_tensor(trial->inquiry, trial->inputs, "topk_weights", more_weights);
    moebit_change_key(trial, "top_k", NULL);
    return true;
}

/* The case's own number of ranks if the model's parameter is 0, and else that guess at it. */
static float copies(const moebit_trial *trial, int32_t stated)
{
    if (moebit_parameter_of(trial) == 0)
        return (float)stated;
    return moebit_ranks_of(trial).count == 1 ? moebit_parameter_of(trial) : 1;
}

static bool multiply(moebit_trial *trial, const char *name, float factor)
{
    moebit_tensor values = factor == 1 ? (moebit_tensor){0} : moebit_edit_wide(trial, name);
    for (int64_t i = 0; values.data && i < moebit_count_elements(&values); i++)
        ((float *)values.data)[i] *= factor;
    return values.data != NULL;
}

static bool repeat_shared(moebit_trial *trial)
{
    float factor = copies(trial, moebit_ranks_of(trial).count);
    int64_t shared = moebit_count_key(trial->inputs, "num_shared_experts");
    moebit_tensor rows = shared && factor != 1 ? moebit_edit(trial, "gemm2") : (moebit_tensor){0};
    int64_t cols = moebit_tensor_cols(&rows),
            slots = moebit_tensor_rows(&rows) / trial->claim->tokens;
    for (int64_t i = 0; rows.data && i < moebit_count_elements(&rows); i++)
        if (i / cols % slots >= slots - shared)
            moebit_element_put(&rows, i,
                               moebit_bf16_encode((float)moebit_element_value(&rows, i) * factor));
    return multiply(trial, "shared_output", factor) || rows.data;
}

static bool repeat_residual(moebit_trial *trial)
{
    return multiply(trial, "residual", copies(trial, moebit_ranks_of(trial).count));
}

static bool repeat_bias(moebit_trial *trial)
{
    return trial->reweighted =
               multiply(trial, "w2_bias", copies(trial, moebit_ranks_of(trial).slices));
}

/* Leaves one rank's part of the rows in the trial's inputs, which are those of GEMM2 in a layer. */
static void keep_rank(moebit_trial *trial, const moebit_ranks *all, int32_t rank)
{
    bool layer = trial->inquiry->layer;
    moebit_tensor routes = moebit_edit_wide(trial, layer ? "topk_ids" : MAP);
    int64_t count = moebit_count_elements(&routes);
    for (int64_t i = 0; routes.data && i < count; i++)
        if (layer ? !moebit_owns(all, rank, ((int32_t *)routes.data)[i])
                  : i * all->count / count != rank)
            ((int32_t *)routes.data)[i] = -1;
    moebit_tensor given = moebit_edit_wide(trial, "shared_output");
    count = moebit_count_elements(&given);
    for (int64_t i = 0; given.data && i < count; i++)
        if ((given.rank == 3 ? i * given.shape[0] / count : 0) != rank)
            ((float *)given.data)[i] = 0;
    if (rank > 0 && moebit_parameter_of(trial) == 0)
        multiply(trial, "residual", 0);
    if (!layer)
        return;
    moebit_edit(trial, "h");
    moebit_blocks h = moebit_blocks_named(trial->inquiry, trial->inputs, "h",
                                          moebit_format_key(trial, "act_format"), 0);
    int64_t block =
        moebit_most(moebit_most(moebit_format_describe(h.format)->block,
                                moebit_format_describe(moebit_format_key(trial, "format"))->block),
                    1);
    moebit_range slice = moebit_linear_share(h.cols / block, all->slices, rank / all->shares);
    if (h.rows == 0)
        return;
    moebit_keep_columns(&h, slice.first * block, (slice.first + slice.count) * block);
    int64_t slots = h.rows / trial->claim->tokens;
    size_t bytes = moebit_count_bytes(&h.data) / (size_t)h.rows;
    for (int64_t row = 0; rank % all->shares > 0 && row < h.rows; row++)
        if (row % slots >= moebit_tensor_cols(&routes))
            memset((char *)h.data.data + (size_t)row * bytes, 0, bytes);
}

/* The parameter tells whether every rank adds the residual first, or only one. */
static bool normalize_parts(moebit_trial *trial)
{
    moebit_inquiry *inquiry = trial->inquiry;
    moebit_ranks all = moebit_ranks_of(trial);
    if (trial->step != MOEBIT_STEP_FINALIZE || all.count < 2 ||
        strcmp(trial->claim->name, "out.norm") != 0 ||
        (inquiry->layer && !moebit_file_find(trial->results, "out.h")))
        return false;
    moebit_tensor sum = moebit_edit_result(trial, "out.norm");
    moebit_file *whole = trial->inputs, *parts = NULL;
    MOEBIT_INQUIRE(inquiry, moebit_file_create(&parts, inquiry->error));
    bool done = sum.data != NULL;
    for (int32_t rank = 0; done && rank < all.count; rank++) {
        trial->inputs = moebit_alias(inquiry, whole);
        if (inquiry->layer) {
            moebit_put_tensor(inquiry, trial->inputs, "gemm2", (moebit_tensor){0});
            moebit_feed(inquiry, trial->inputs, trial->results, MOEBIT_STEP_REQUANTIZE);
        }
        if (moebit_inquiry_ok(inquiry))
            keep_rank(trial, &all, rank);
        done = moebit_trial_run(trial, trial->inputs, parts);
        moebit_tensor part = moebit_tensor_named(inquiry, parts, "out.norm");
        for (int64_t i = 0; done && part.data && i < moebit_count_elements(&sum); i++)
            ((float *)sum.data)[i] =
                (rank ? ((float *)sum.data)[i] : 0) + (float)moebit_element_value(&part, i);
        moebit_file_close(trial->inputs);
    }
    trial->inputs = whole;
    moebit_file_close(parts);
    return done;
}

#define GLOBAL_IDS(change, form, text)                                                             \
    {                                                                                              \
        "D1", MOEBIT_EXPERTS, change, NULL, form, "global expert ids are used as local ones" text, \
            false                                                                                  \
    }
#define REPEATED(guess, ranks)                                                                       \
    {                                                                                                \
        "D2",          MOEBIT_AT(FINALIZE),                                                          \
        repeat_shared, NULL,                                                                         \
        guess,         "the shared expert is added on " ranks,                                       \
        false},                                                                                      \
        {"D2", MOEBIT_AT(FINALIZE), repeat_residual, NULL, guess, "the residual is added on " ranks, \
         false},                                                                                     \
    {                                                                                                \
        "D2", MOEBIT_AT(GEMM2), repeat_bias, NULL, guess, "the down bias is added on " ranks,        \
            false                                                                                    \
    }
#define PARTS(everywhere)                                                                \
    {                                                                                    \
        "N4", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), NULL, normalize_parts, everywhere, \
            "each rank normalizes its partial sum before the reduction", false           \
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
