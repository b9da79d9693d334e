/* The whole layer, from BF16 tokens and random logits to BF16 output. */
#include "bench/session.h"

#include "common/numerics/recipe.h"
#include "common/options/activations.h"
#include "common/options/routing_methods.h"

#define GROUPS 8     /* of experts, as in DeepSeek-V3 */
#define ROW_SHIFT 37 /* between one expert's rows and the next one's */

/* The rows of `one`, once for each expert and a shared one, and each time rotated further. */
static moebit_tensor rotated_copies(bench_session *session, moebit_tensor one)
{
    if (one.dtype == MOEBIT_DTYPE_NONE)
        return one;
    const int64_t experts = session->options->shape.experts + 1, bytes = bench_bytes(&one);
    uint8_t *all = bench_alloc(session, session->host, experts * bytes);
    if (!all)
        return one;
#pragma omp parallel for
    for (int64_t expert = 0; expert < experts; expert++) {
        const size_t cut = (size_t)(expert * ROW_SHIFT % one.shape[0] * bench_row_bytes(&one));
        const size_t rest = (size_t)bytes - cut;
        memcpy(all + expert * bytes, (const uint8_t *)one.data + cut, rest);
        memcpy(all + expert * bytes + rest, one.data, cut);
    }
    return moebit_tensor_3d(all, one.dtype, experts, one.shape[0], one.shape[1]);
}

static bench_matrix make_experts(bench_session *session, int64_t rows, int64_t cols)
{
    const float deviation = 1 / sqrtf((float)cols);
    bench_matrix matrix =
        bench_quantized(session, bench_gaussian(session, rows, cols, deviation, false),
                        session->options->shape.format, 5 * deviation, MOEBIT_FP8_BLOCK);
    matrix.data = rotated_copies(session, matrix.data);
    matrix.scale = rotated_copies(session, matrix.scale);
    return matrix;
}

static void make_logits(bench_session *session)
{
    const bench_options *options = session->options;
    const int64_t experts = options->shape.experts;
    session->logits.data =
        bench_tensor(session, session->host, MOEBIT_DTYPE_F32, options->most_tokens, experts);
    float *logits = session->logits.data.data;
    for (int64_t i = 0; i < options->most_tokens * experts && bench_ok(session); i++) {
        const float favour = options->skewed ? 10.0f / (float)(1 + i % experts) : 0;
        logits[i] = moebit_random_normal(&session->random) + favour;
    }
}

static bench_matrix resident(bench_session *session, bench_matrix matrix)
{
    if (session->gpu) {
        matrix.data = bench_upload(session, &session->timed, matrix.data);
        matrix.scale = bench_upload(session, &session->timed, matrix.scale);
    }
    return matrix;
}

static void make(bench_session *session)
{
    const moebit_shape *shape = &session->options->shape;
    session->w13 = make_experts(session, 2 * (int64_t)shape->intermediate, shape->hidden);
    session->w2 = make_experts(session, shape->hidden, shape->intermediate);
    session->x.data = bench_tokens(session, shape->hidden);
    make_logits(session);
    session->gain.data = bench_gaussian(session, shape->experts, shape->hidden,
                                        1 / sqrtf((float)shape->hidden), false);
    session->resident[0] = resident(session, session->w13);
    session->resident[1] = resident(session, session->w2);
}

/* The front of the weights or their scales, with as many experts and rows as the layer has. */
static moebit_tensor part_used(const bench_options *options, moebit_tensor all, bool halved)
{
    if (all.dtype == MOEBIT_DTYPE_NONE)
        return all;
    return moebit_tensor_3d(all.data, all.dtype,
                            options->shape.experts + options->features.shared_expert,
                            halved ? moebit_ceil_div(all.shape[1], 2) : all.shape[1], all.shape[2]);
}

static moebit_tensor global_scale(moebit_format format, const float *value)
{
    return moebit_has_global_scale(format) ? moebit_tensor_1d(value, MOEBIT_DTYPE_F32, 1)
                                           : (moebit_tensor){0};
}

/* Zeros, which are the same on both sides and take as long as any others. */
static moebit_tensor bias_for(bench_session *session, const bench_side *side, moebit_tensor weights)
{
    if (!session->options->features.bias)
        return (moebit_tensor){0};
    return bench_upload(session, side,
                        bench_gaussian(session, weights.shape[0], weights.shape[1], 0, false));
}

static void prepare(bench_session *session, bench_side *side)
{
    const bench_options *options = session->options;
    /* The intermediate is about a product of two sums, which outliers make 3.3 times as large. */
    const float h_amax = options->outliers ? 220 : 20;
    const float x_decode = bench_decode_scale(options->act_format, bench_token_amax(session));
    const float h_decode = bench_decode_scale(options->act_format, h_amax);

    moebit_weights_args args;
    moebit_weights_defaults(&args, sizeof args);
    args.format = options->shape.format;
    args.act_format = options->act_format;
    args.activation = options->features.activation;
    args.situ_beta.value = moebit_activation_has(args.activation, MOEBIT_READS_CAPS) ? 4 : 0;
    if (moebit_activation_has(args.activation, MOEBIT_READS_ALPHA_BETA)) {
        args.swiglu_alpha.value = 1.702f;
        args.swiglu_beta.value = 1;
    }
    if (moebit_activation_has(args.activation, MOEBIT_NEEDS_LIMIT))
        args.swiglu_limit.value = 7;
    args.num_shared_experts = options->features.shared_expert;
    args.per_token_scale = options->features.per_token_scale;
    const bool timed = side == &session->timed, halved = !moebit_is_gated(args.activation);
    const bench_matrix *w13 = timed ? &session->resident[0] : &session->w13;
    const bench_matrix *w2 = timed ? &session->resident[1] : &session->w2;
    args.w13 = part_used(options, w13->data, halved);
    args.w13_scale = part_used(options, w13->scale, halved);
    args.w2 = part_used(options, w2->data, false);
    args.w2_scale = part_used(options, w2->scale, false);
    args.w13_bias = bias_for(session, side, args.w13);
    args.w2_bias = bias_for(session, side, args.w2);
    args.w13_global_scale = global_scale(args.format, &session->w13.decode);
    args.w2_global_scale = global_scale(args.format, &session->w2.decode);
    if (!args.per_token_scale) {
        args.w13_input_scale = global_scale(args.act_format, &x_decode);
        args.w2_input_scale = global_scale(args.act_format, &h_decode);
    }
    bench_check(session, side->context,
                moebit_weights_create(side->context, &args, &side->weights));
    if (timed)
        bench_widen_weights(session);
}

static moebit_tensor converted(bench_session *session, moebit_tensor bf16, moebit_dtype dtype)
{
    if (dtype == bf16.dtype)
        return bf16;
    const moebit_tensor to =
        bench_tensor(session, session->host, dtype, bf16.shape[0], bf16.shape[1]);
    for (int64_t i = 0; i < to.shape[0] * to.shape[1] && bench_ok(session); i++) {
        const float value = moebit_bf16_decode(((const uint16_t *)bf16.data)[i]);
        if (dtype == MOEBIT_DTYPE_F32)
            ((float *)to.data)[i] = value;
        else
            ((uint16_t *)to.data)[i] = moebit_f16_encode(value);
    }
    return to;
}

static void bind_router(bench_session *session, bench_side *side)
{
    const moebit_shape *shape = &session->options->shape;
    const bench_features *features = &session->options->features;
    moebit_route_args *route = &side->route;
    moebit_route_defaults(route, sizeof *route);
    route->top_k = shape->top_k;
    route->method = features->method;
    if (moebit_method_reads(route->method, MOEBIT_METHOD_GROUPS) && shape->experts % GROUPS == 0 &&
        shape->experts >= 2 * GROUPS && shape->experts >= 2 * shape->top_k) {
        route->n_group = GROUPS;
        route->topk_group = GROUPS / 2;
    }
    if (moebit_method_reads(route->method, MOEBIT_METHOD_BIAS)) {
        const moebit_tensor row = bench_gaussian(session, 1, shape->experts, 0, false);
        route->routing_bias =
            bench_upload(session, side, moebit_tensor_1d(row.data, row.dtype, shape->experts));
    }
    if (features->gate == MOEBIT_DTYPE_NONE)
        route->logits = bench_upload_tokens(session, side, session->logits.data);
    else
        route->gate_weight =
            bench_upload(session, side, converted(session, session->gain.data, features->gate));
}

static void bind(bench_session *session, bench_side *side)
{
    const bench_options *options = session->options;
    bind_router(session, side);

    moebit_moe_args *args = &side->args.moe;
    moebit_moe_defaults(args, sizeof *args);
    args->numerics = &options->numerics;
    args->weights = side->weights;
    args->route = &side->route;
    args->x = bench_upload_tokens(session, side,
                                  converted(session, session->x.data, options->features.tokens));
    args->y = side->outputs[0] = bench_tensor(session, side->context, options->features.tokens,
                                              side->tokens, options->shape.hidden);
    if (bench_ok(session))
        bench_check(session, side->context, moebit_moe_reserve(side->context, args));
}

static moebit_status call(const bench_side *side)
{
    return moebit_moe(side->context, &side->args.moe);
}

/* How many routes each expert has; NULL after a failure. */
static int32_t *count_routes(bench_session *session, int64_t tokens)
{
    const moebit_shape *shape = &session->options->shape;
    moebit_route_args args;
    moebit_route_defaults(&args, sizeof args);
    args.top_k = shape->top_k;
    args.logits = session->logits.data;
    args.logits.shape[0] = tokens;
    args.topk_ids = bench_tensor(session, session->host, MOEBIT_DTYPE_I32, tokens, shape->top_k);
    args.topk_weights =
        bench_tensor(session, session->host, MOEBIT_DTYPE_F32, tokens, shape->top_k);
    const size_t bytes = (size_t)shape->experts * sizeof(int32_t);
    int32_t *counts = bench_alloc(session, session->host, (int64_t)bytes);
    if (bench_ok(session))
        bench_check(session, session->host, moebit_route(session->host, &args));
    if (!bench_ok(session))
        return NULL;
    memset(counts, 0, bytes);
    for (int64_t route = 0; route < tokens * shape->top_k; route++)
        counts[((const int32_t *)args.topk_ids.data)[route]]++;
    return counts;
}

static void weigh(bench_session *session, const bench_side *side, bench_yardstick *yardstick)
{
    const moebit_shape *shape = &session->options->shape;
    const int32_t *counts = count_routes(session, side->tokens);
    if (!counts)
        return;
    const bench_features *features = &session->options->features;
    const double w13_share = moebit_is_gated(features->activation) ? 1 : 0.5;
    const double all_bytes =
        w13_share * (double)(bench_bytes(&session->w13.data) + bench_bytes(&session->w13.scale)) +
        (double)(bench_bytes(&session->w2.data) + bench_bytes(&session->w2.scale));
    int32_t used = features->shared_expert;
    for (int32_t expert = 0; expert < shape->experts; expert++)
        used += counts[expert] > 0;
    yardstick->bytes = all_bytes / (shape->experts + 1) * used;
    yardstick->multiply_adds = (2 * w13_share + 1) * (double)side->tokens *
                               (shape->top_k + features->shared_expert) * shape->hidden *
                               shape->intermediate;
    bench_layer_baseline(session, counts, yardstick);
}

const bench_workload bench_moe = {make, prepare, bind, call, weigh};
