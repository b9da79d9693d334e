/* A layer's output as a sum of its experts' contributions. */
#include "validate/judge/faults/faults.h"

#include <inttypes.h>

#define PLAINLY_WRONG 0.1f
#define LEAST_SHARE 0.005 /* of a token's squared norm, for a contribution to count */
#define MOST_LEFT 0.35
#define SAME_WEIGHT 0.02
#define SWEEPS 6                   /* contributions are nearly orthogonal */
#define COLUMNS_PER_CONTRIBUTION 8 /* with fewer, anything could be fitted */

/* The sum with the rows of one slot alone, or for -1 with none, as F32; NULL if there is none. */
static const float *sum_of_slot(moebit_recomputation *run, const moebit_file *given,
                                moebit_tensor all, int64_t slot, moebit_pool *pool)
{
    moebit_judge_state *judge = run->judge;
    moebit_tensor rows = moebit_new_tensor(judge, pool, all), y = {0};
    const int64_t routes = moebit_tensor_rows(&all), slots = routes / run->result->tokens;
    const size_t bytes = (size_t)moebit_tensor_cols(&all) * moebit_dtype_size(all.dtype);
    for (int64_t route = slot; rows.data && slot >= 0 && route < routes; route += slots)
        memcpy((char *)rows.data + (size_t)route * bytes,
               (const char *)all.data + (size_t)route * bytes, bytes);
    moebit_file *inputs = moebit_alias(judge, given), *results = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    moebit_put_tensor(judge, inputs, "gemm2", rows);
    if (moebit_recompute_step(run, inputs, results))
        y = moebit_widened(judge, pool, moebit_tensor_named(judge, results, "out.y"));
    moebit_file_close(results);
    moebit_file_close(inputs);
    return y.data;
}

static bool has_a_row_for_each_route(const moebit_recomputation *run)
{
    moebit_tensor all = moebit_input(run, "gemm2"), ids = moebit_input(run, "topk_ids");
    int64_t slots = moebit_tensor_cols(&ids) + moebit_count_key(run->inputs, "num_shared_experts");
    return moebit_tensor_rows(&all) == slots * run->result->tokens &&
           moebit_count_key(run->inputs, "tile_tokens_dim") == 0;
}

/* It keeps the terms' directions, but not their sizes. */
static bool normalizes_the_sum(const moebit_recomputation *run)
{
    return moebit_file_find(run->inputs, "latent_out_norm_weight");
}

static bool split_sum(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    moebit_tensor all = moebit_input(run, "gemm2"), ids = moebit_input(run, "topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids), count = result->tokens * result->cols;
    if (!has_a_row_for_each_route(run) || normalizes_the_sum(run))
        return false;
    run->contributions = moebit_new_tensor(
        run->judge, &run->pool,
        moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, top_k, result->tokens, result->cols));
    const float *rest = sum_of_slot(run, run->inputs, all, -1, &run->pool), *y = rest;
    for (int64_t slot = 0; y && slot < top_k; slot++) {
        moebit_pool pool = {0};
        y = sum_of_slot(run, run->inputs, all, slot, &pool);
        for (int64_t i = 0; y && i < count; i++)
            ((float *)run->contributions.data)[slot * count + i] = y[i] - rest[i];
        moebit_pool_release(&pool);
    }
    return y != NULL;
}

const moebit_fault_model moebit_split_sum = {.steps = MOEBIT_AT(FINALIZE), .before = split_sum};

/* The tokens under examination, each with a row of GEMM2 for every expert, the shared ones last. */
typedef struct survey {
    moebit_recomputation *run;
    int64_t *tokens, token_count;
    int64_t routed, experts, top_k;
    float *rows;       /* [token_count, experts, cols] */
    const float *rest; /* [tokens, cols]: the sum without any of them */
    /* Of the token that is being fitted. */
    float *work; /* [experts, cols] */
    int64_t taken[MOEBIT_MAX_SLOTS], taken_count;
} survey;

static bool weights_the_input(const moebit_recomputation *run)
{
    return moebit_choice_key(run->inputs, "router_weight_on_input", "router_weight_on_input", 0);
}

/* Keeps a slot's rows as an expert's. Latent ones go through `summed`, which has weights of 1. */
static bool keep_rows(const survey *of, const moebit_file *summed, moebit_tensor rows, int64_t slot,
                      int64_t expert)
{
    const moebit_stage_result *result = of->run->result;
    const int64_t cols = result->cols, slots = moebit_tensor_rows(&rows) / result->tokens;
    const bool latent = moebit_file_find(summed, "latent_w2");
    moebit_pool pool = {0};
    const float *y = latent ? sum_of_slot(of->run, summed, rows, slot, &pool) : NULL;
    const bool done = latent ? y != NULL : rows.data != NULL;
    for (int64_t i = 0; done && i < of->token_count; i++)
        for (int64_t col = 0, token = of->tokens[i]; col < cols; col++)
            of->rows[(i * of->experts + expert) * cols + col] =
                latent ? y[token * cols + col] - of->rest[token * cols + col]
                       : (float)moebit_element_value(&rows, (token * slots + slot) * cols + col);
    moebit_pool_release(&pool);
    return done;
}

/* Runs the experts on those tokens, K at a time. */
static bool run_every_expert(const survey *of)
{
    moebit_recomputation *run = of->run;
    moebit_judge_state *judge = run->judge;
    int64_t slots = of->top_k + of->experts - of->routed;
    moebit_file *inputs = moebit_case_up_to_gemm2(run), *results = NULL;
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&results, judge->error));
    moebit_tensor ids = moebit_widened(judge, &run->pool, moebit_input(run, "topk_ids"));
    moebit_put_tensor(judge, inputs, "topk_ids", ids);
    moebit_tensor ones = moebit_widened(judge, &run->pool, moebit_input(run, "topk_weights"));
    for (int64_t i = 0; ones.data && i < moebit_count_elements(&ones); i++)
        ((float *)ones.data)[i] = 1;
    moebit_file *summed = moebit_alias(judge, run->inputs);
    moebit_put_tensor(judge, summed, "topk_weights", ones);
    if (!weights_the_input(run))
        moebit_put_tensor(judge, inputs, "topk_weights", ones);
    bool done = moebit_judge_ok(judge);
    for (int64_t first = 0; done && first < of->routed; first += of->top_k) {
        int64_t count = moebit_least(of->top_k, of->routed - first);
        memset(ids.data, 0xff, moebit_count_bytes(&ids));
        for (int64_t i = 0; i < of->token_count * count; i++)
            ((int32_t *)ids.data)[of->tokens[i / count] * of->top_k + i % count] =
                (int32_t)(first + i % count);
        done = moebit_recompute_step(run, inputs, results);
        moebit_tensor rows = moebit_tensor_named(judge, results, "out.gemm2");
        for (int64_t slot = 0; done && slot < slots; slot++)
            if (slot < count || slot >= of->top_k)
                done = keep_rows(of, summed, rows, slot,
                                 slot < of->top_k ? first + slot : of->experts - slots + slot);
    }
    moebit_file_close(summed);
    moebit_file_close(results);
    moebit_file_close(inputs);
    return done;
}

static double dot(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* Gives the multiple that it took out. */
static float take_out(float *from, const float *along, int64_t count)
{
    double size = dot(along, along, count);
    float part = size > 0 ? (float)(dot(from, along, count) / size) : 0;
    for (int64_t i = 0; i < count; i++)
        from[i] -= part * along[i];
    return part;
}

bool moebit_fit_contributions(const moebit_tensor *contributions, int64_t token, float *error,
                              double *gains)
{
    int64_t slots = contributions->shape[0], tokens = contributions->shape[1],
            cols = contributions->shape[2];
    if (slots > 1 && slots * COLUMNS_PER_CONTRIBUTION > cols)
        return false;
    memset(gains, 0, (size_t)slots * sizeof *gains);
    for (int64_t i = 0; i < SWEEPS * slots; i++)
        gains[i % slots] += take_out(
            error, (const float *)contributions->data + (i % slots * tokens + token) * cols, cols);
    return true;
}

static bool is_chosen(const survey *of, int64_t token, int64_t expert)
{
    moebit_tensor ids = moebit_input(of->run, "topk_ids");
    for (int64_t slot = 0; slot < of->top_k; slot++)
        if (moebit_element_value(&ids, token * of->top_k + slot) == (double)expert)
            return true;
    return expert >= of->routed;
}

/* Orthogonal matching pursuit. Whether it took an expert not chosen. */
static bool pursue(survey *of, int64_t token, const float *given, float *left)
{
    int64_t cols = of->run->result->cols;
    float *rows = memcpy(of->work, given, (size_t)(of->experts * cols) * sizeof *given);
    double least = LEAST_SHARE * dot(left, left, cols);
    bool foreign = false;
    int64_t most_terms = moebit_least(cols / COLUMNS_PER_CONTRIBUTION, MOEBIT_MAX_SLOTS);
    for (of->taken_count = 0; of->taken_count < most_terms;) {
        int64_t best = -1;
        double most = least;
        for (int64_t expert = 0; expert < of->experts; expert++) {
            const float *row = rows + expert * cols;
            double removed = pow(dot(left, row, cols), 2) / dot(row, row, cols);
            if (removed > most)
                most = removed, best = expert;
        }
        if (best < 0)
            break;
        foreign |= !is_chosen(of, token, best);
        of->taken[of->taken_count++] = best;
        take_out(left, rows + best * cols, cols);
        for (int64_t expert = 0; expert < of->experts; expert++)
            if (expert != best)
                take_out(rows + expert * cols, rows + best * cols, cols);
        memset(rows + best * cols, 0, (size_t)cols * sizeof *rows);
    }
    return foreign;
}

/* What the fitted tokens have in common. */
typedef struct terms {
    int64_t tokens;
    bool extra;   /* some token has more terms than slots */
    bool weights; /* some term has a weight that none of its token's slots has */
    char example[96];
} terms;

/* What the experts have added to a stored token. */
static float *stored_sum(const survey *of, int64_t token, float *sum)
{
    const moebit_stage_result *result = of->run->result;
    for (int64_t col = 0, at = token * result->cols; col < result->cols; col++, at++)
        sum[col] = ((const float *)result->actual.data)[at] - of->rest[at];
    return sum;
}

static void examine_terms(const survey *of, int64_t token, const float *rows, terms *found)
{
    const moebit_stage_result *result = of->run->result;
    int64_t cols = result->cols, routed = 0;
    float *left = stored_sum(of, token, of->work);
    double gains[MOEBIT_MAX_SLOTS] = {0};
    for (int64_t i = 0; i < SWEEPS * of->taken_count; i++)
        gains[i % of->taken_count] +=
            take_out(left, rows + of->taken[i % of->taken_count] * cols, cols);
    moebit_tensor weights = moebit_input(of->run, "topk_weights");
    bool scaled = weights_the_input(of->run) || normalizes_the_sum(of->run) ||
                  moebit_flag_key(of->run->inputs, "apply_routed_scale_to_output", false);
    for (int64_t i = 0; i < of->taken_count; i++) {
        routed += of->taken[i] < of->routed;
        if (is_chosen(of, token, of->taken[i]))
            continue;
        bool known = scaled;
        for (int64_t slot = 0; slot < of->top_k; slot++)
            known |= fabs(gains[i] / moebit_element_value(&weights, token * of->top_k + slot) - 1) <
                     SAME_WEIGHT;
        found->weights |= !known;
        if (!*found->example)
            moebit_append(found->example, sizeof found->example,
                          "token %" PRId64 " holds expert %" PRId64 " times %.2g", token,
                          of->taken[i], gains[i]);
    }
    found->extra |= routed > of->top_k;
    found->tokens++;
}

/* A stale id adds a term or keeps its slot's weight, and spares most tokens. */
static void blame_router(const moebit_recomputation *run, const terms *found)
{
    const moebit_stage_result *result = run->result;
    int64_t wrong = 0;
    for (int64_t token = 0; token < result->tokens; token++)
        wrong += result->row_errors[token].distance > PLAINLY_WRONG;
    bool most = wrong > 1 && 2 * wrong > result->tokens;
    if (!result->note || moebit_file_find(result->inputs, "topk_ids") || found->extra ||
        !(found->weights || most))
        return;
    result->note->id = "R8";
    result->note->stage = moebit_step_name(MOEBIT_STEP_ROUTE);
    moebit_note(run,
                "the router chooses other experts, whose terms are right (%s); check its "
                "logits%s and top-k",
                found->example,
                moebit_file_find(result->inputs, "routing_bias") ? ", its bias" : "");
}

bool moebit_fit_other_experts(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    const moebit_stage_result *result = run->result;
    if (!judge->layer || result->first > MOEBIT_STEP_GEMM1 || strcmp(result->name, "out.y") != 0)
        return false;
    moebit_tensor ids = moebit_input(run, "topk_ids");
    survey of = {run, .routed = moebit_expert_count(judge, result->inputs),
                 .top_k = moebit_tensor_cols(&ids)};
    of.experts = of.routed + moebit_count_key(result->inputs, "num_shared_experts");
    of.tokens = moebit_pool_take(judge, &run->pool, result->tokens, sizeof *of.tokens);
    for (int64_t token = 0; of.tokens && token < result->tokens; token++)
        if (moebit_in_focus(result, token) && result->row_errors[token].distance > PLAINLY_WRONG &&
            !result->row_errors[token].nonfinite &&
            (!moebit_parameter_of(run) || run->unpredicted[token]))
            of.tokens[of.token_count++] = token;
    int64_t cols = result->cols, each = of.experts * cols;
    of.rows = moebit_pool_take(judge, &run->pool, of.token_count * each, sizeof *of.rows);
    of.work = moebit_pool_take(judge, &run->pool, each, sizeof *of.work);
    float *left = moebit_pool_take(judge, &run->pool, cols, sizeof *left);
    if (!left || of.token_count == 0 || of.top_k == 0)
        return false;
    of.rest = sum_of_slot(run, run->inputs, moebit_input(run, "gemm2"), -1, &run->pool);
    if (!of.rest || !run_every_expert(&of))
        return false;

    float *y = moebit_edit_result(run, "out.y").data;
    terms found = {0};
    for (int64_t i = 0; y && i < of.token_count; i++) {
        int64_t token = of.tokens[i];
        const float *actual = (const float *)result->actual.data + token * cols;
        bool foreign = pursue(&of, token, of.rows + i * each, stored_sum(&of, token, left));
        /* The top-k did not fail in a token that holds all its own experts and no other. */
        if (!foreign && of.taken_count == of.top_k + of.experts - of.routed)
            run->unpredicted[token] = false;
        if (!(foreign || run->unpredicted[token]) ||
            sqrt(dot(left, left, cols) / (double)cols) >
                MOST_LEFT * result->row_errors[token].distance * result->row_errors[token].rms)
            continue;
        for (int64_t col = 0; col < cols; col++)
            y[token * cols + col] = actual[col] - left[col];
        run->unpredicted[token] = false;
        examine_terms(&of, token, of.rows + i * each, &found);
    }
    if (!moebit_parameter_of(run))
        blame_router(run, &found);
    return found.tokens > 0;
}
