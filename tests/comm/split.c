#include "tests/comm/split.h"

#include "tests/support/samples.h"

/* Experts cost time to draw, so a few are repeated under scales and biases of their own. */
void multiply_experts(moebit_weights_args *w, int count)
{
    int32_t order[EXPERTS + 2];
    for (int i = 0; i < count; i++)
        order[i] = i % LAYER_EXPERTS;
    moebit_tensor *const repeated[] = {
        &w->w13,      &w->w13_scale,        &w->w13_bias,       &w->w2,
        &w->w2_scale, &w->w13_global_scale, &w->w2_global_scale};
    for (int i = 0; i < COUNT(repeated); i++)
        if (repeated[i]->dtype)
            *repeated[i] = gathered(*repeated[i], order, count);
    normal(w->w13_bias, 0.5f);
    w->w2_bias = normal(new_matrix(MOEBIT_DTYPE_F32, count, cols_of(w->w2_bias)), 0.5f);
    if (w->w13_input_scale.dtype) {
        w->w13_input_scale = uniform(new_vector(MOEBIT_DTYPE_F32, count), 0.008f, 0.016f);
        w->w2_input_scale = uniform(new_vector(MOEBIT_DTYPE_F32, count), 0.05f, 0.1f);
    }
}

whole_layer new_whole_layer(format_pair pair, int shared, int64_t tokens, const char *numerics)
{
    const layer small = with_tokens(new_layer(pair, MOEBIT_ACTIVATION_SILU), tokens);
    whole_layer l = {small.weights, small.moe, .tokens = tokens, .hidden = hidden_size(&small)};
    multiply_experts(&l.weights, EXPERTS + shared);
    l.weights.num_shared_experts = shared;
    l.moe.numerics = numerics_of(numerics);
    l.moe.num_experts = EXPERTS;
    l.moe.topk_ids = new_matrix(MOEBIT_DTYPE_I32, tokens, TOP_K);
    for (int i = 0; i < tokens * TOP_K; i++)
        set(l.moe.topk_ids, i / TOP_K, i % TOP_K, (float)random_between(-1, EXPERTS - 1));
    l.moe.topk_weights = uniform(new_matrix(MOEBIT_DTYPE_F32, tokens, TOP_K), 0.1f, 1);
    moebit_route_defaults(&l.route, sizeof l.route);
    l.finalize = new_finalize_args(MOEBIT_FINALIZE_TRTLLM, true, tokens, l.hidden);
    return l;
}

static moebit_moe_args args_of(const whole_layer *l)
{
    moebit_moe_args args = l->moe;
    args.route = l->route.logits.dtype ? &l->route : NULL;
    args.finalize = &l->finalize;
    args.y = l->finalize.y;
    return args;
}

void run_unsplit(const whole_layer *l)
{
    run_in_place(&(layer){l->weights, args_of(l)});
}

moebit_parallel scheme_of(moebit_scheme scheme)
{
    moebit_parallel parallel;
    moebit_parallel_defaults(&parallel, sizeof parallel);
    parallel.scheme = scheme;
    return parallel;
}

moebit_range tokens_of(moebit_scheme scheme, int64_t tokens, int rank)
{
    if (!has_own_tokens(scheme))
        return (moebit_range){0, tokens};
    const int64_t before = rank > 1 ? rank - 1 : rank, first = before < tokens ? before : tokens;
    if (rank == ranks - 1)
        return (moebit_range){first, tokens - first};
    return (moebit_range){first, rank != 1 && first < tokens};
}

moebit_status start_split(const whole_layer *l, moebit_parallel parallel, int rank,
                          moebit_weights **weights, moebit_finalize_args *got)
{
    const moebit_range tokens = tokens_of(parallel.scheme, l->tokens, rank);
    whole_layer own = *l;
    moebit_tensor *const by_token[] = {&own.moe.x,
                                       &own.moe.x_data,
                                       &own.moe.topk_ids,
                                       &own.moe.topk_weights,
                                       &own.route.logits,
                                       &own.moe.x_token_scale,
                                       &own.finalize.residual,
                                       &own.finalize.shared_output};
    for (int i = 0; i < COUNT(by_token); i++)
        if (by_token[i]->dtype)
            *by_token[i] = copy_of(rows_in(*by_token[i], tokens));
    if (own.moe.x_scale.dtype && own.moe.x_scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR)
        own.moe.x_scale = copy_of(rows_in(own.moe.x_scale, tokens));
    if (rank > 0 && (parallel.scheme == MOEBIT_SCHEME_TEP || parallel.scheme == MOEBIT_SCHEME_TP))
        own.finalize.shared_output = ABSENT;
    *got = own.finalize = with_fresh_outputs(own.finalize, tokens.count);
    stage_finalize(&own.finalize);
    moebit_tensor *const inputs[] = {&own.moe.x,
                                     &own.moe.x_data,
                                     &own.moe.x_scale,
                                     &own.moe.topk_ids,
                                     &own.moe.topk_weights,
                                     &own.route.logits,
                                     &own.moe.x_token_scale};
    for (int i = 0; i < COUNT(inputs); i++)
        stage(inputs[i]);
    assert_started(moebit_parallel_weights_create(comms[rank], &parallel, &own.weights, weights));
    own.moe.weights = *weights;
    const moebit_moe_args args = args_of(&own);
    return started_by(rank, moebit_parallel_moe(comms[rank], &parallel, &args));
}

void assert_split_gives(const whole_layer *l, moebit_parallel parallel)
{
    moebit_weights *weights[MAX_RANKS] = {0};
    moebit_finalize_args got[MAX_RANKS] = {0};
    EACH_PLAYED (rank)
        assert_started(start_split(l, parallel, rank, &weights[rank], &got[rank]));
    wait_for_all();
    EACH_PLAYED (rank) {
        moebit_weights_destroy(device, weights[rank]);
        assert_same_outputs(got[rank], l->finalize, tokens_of(parallel.scheme, l->tokens, rank));
    }
}
