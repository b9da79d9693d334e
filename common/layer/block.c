/* What a model puts around its routed experts: a shared expert that is kept apart, the gate of the
 * shared experts, and the projections to a latent space and back.
 *
 * Each is a layer of one expert, or some stages of one, so it runs wherever a layer does and the
 * routed experts stay fused. These layers are checked as they are composed: the pass that measures
 * the workspace refuses bad arguments before anything is written. */
#include "common/layer/ids.h"
#include "common/layer/plan.h"
#include "common/ops/norm.h"
#include "common/ops/quantize.h"
#include "common/options/presets.h"

typedef struct block {
    moebit_moe_args routed; /* the call, which each step adapts to the routed experts alone */
    moebit_route_args route;
    moebit_finalize_args finalize;
    moebit_numerics numerics; /* as they were given */
    moebit_moe_args given;
    moebit_tensor input; /* of the shared expert and its gate */
    int64_t tokens, hidden;
} block;

const char *moebit_block_argument(const moebit_moe_args *args)
{
    const struct {
        const char *name;
        bool given;
    } arguments[] = {
        {"a shared expert with weights of its own", args->shared != NULL},
        {"a latent projection", args->latent != NULL},
        {"shared_gate_weight", moebit_present(&args->shared_gate_weight)},
        {"shared_weights", moebit_present(&args->shared_weights)},
        {"shared_input", moebit_present(&args->shared_input)},
        {"latent_in_norm_weight", moebit_present(&args->latent_in_norm_weight)},
        {"latent_out_norm_weight", moebit_present(&args->latent_out_norm_weight)},
        {"latent_norm_eps", args->latent_norm_eps != 1e-6f},
    };
    for (size_t i = 0; i < sizeof arguments / sizeof *arguments; i++)
        if (arguments[i].given)
            return arguments[i].name;
    return NULL;
}

static bool expect_one_expert(moebit_context *context, const char *name,
                              const moebit_weights *weights, int64_t hidden)
{
    if (weights->experts != 1 || weights->shared_experts != 0)
        return moebit_invalid(context,
                              "the %s weights must be one expert, with num_shared_experts 0", name);
    return weights->hidden == hidden ||
           moebit_invalid(context, "the %s weights have the hidden size %d, but the layer has %d",
                          name, (int)weights->hidden, (int)hidden);
}

static bool check_latent(moebit_context *context, const block *layer)
{
    const moebit_moe_args *args = &layer->given;
    const moebit_weights *latent = args->latent;
    const moebit_tensor *in = &args->latent_in_norm_weight, *out = &args->latent_out_norm_weight;
    if (args->latent_norm_eps != 1e-6f && !moebit_present(in) && !moebit_present(out))
        return moebit_invalid(context, "latent_norm_eps needs the weight of a latent norm");
    if (!latent)
        return moebit_expect_absent(context, "latent_in_norm_weight", in,
                                    "without latent weights") &&
               moebit_expect_absent(context, "latent_out_norm_weight", out,
                                    "without latent weights");
    if (latent->activation != MOEBIT_ACTIVATION_IDENTITY || latent->always_raw ||
        latent->norm_weight)
        return moebit_invalid(context, "the latent weights need the activation identity, other "
                                       "scale_terms than trtllm, and no expert_norm_weight");
    if (latent->intermediate != args->weights->hidden)
        return moebit_invalid(context,
                              "the latent weights project to %d columns, but the experts take %d",
                              (int)latent->intermediate, (int)args->weights->hidden);
    const unsigned floats = MOEBIT_FLOATS | MOEBIT_OPTIONAL;
    return expect_one_expert(context, "latent", latent, layer->hidden) &&
           moebit_expect_eps(context, "latent_norm_eps", args->latent_norm_eps) &&
           moebit_expect_flat(context, "latent_in_norm_weight", in, floats, latent->intermediate) &&
           moebit_expect_flat(context, "latent_out_norm_weight", out, floats, latent->intermediate);
}

static bool check_shared(moebit_context *context, const block *layer)
{
    const moebit_moe_args *args = &layer->given;
    const bool gated = moebit_present(&args->shared_gate_weight),
               weighted = moebit_present(&args->shared_weights);
    if (gated && weighted)
        return moebit_invalid(context, "give shared_gate_weight or shared_weights, not both");
    if ((gated || weighted) && !args->shared && args->weights->shared_experts == 0)
        return moebit_invalid(context, "%s needs a shared expert",
                              gated ? "shared_gate_weight" : "shared_weights");
    const unsigned floats = MOEBIT_FLOATS | MOEBIT_OPTIONAL;
    const bool own_input = moebit_present(&args->shared_input);
    if (!moebit_expect_matrix(context, "shared_weights", &args->shared_weights, floats,
                              layer->tokens, 1) ||
        !moebit_expect_matrix(context, "shared_gate_weight", &args->shared_gate_weight, floats, 1,
                              layer->hidden))
        return false;
    if (!args->shared && !gated)
        return moebit_expect_absent(context, "shared_input", &args->shared_input,
                                    "without shared weights or a shared gate");
    if (!moebit_present(&layer->input))
        return moebit_invalid(
            context,
            "the shared expert or its gate needs unquantized tokens, as x or shared_input");
    return moebit_expect_matrix(context, own_input ? "shared_input" : "x", &layer->input,
                                MOEBIT_FLOATS, layer->tokens, layer->hidden) &&
           (!args->shared ||
            (expect_one_expert(context, "shared", args->shared, layer->hidden) &&
             moebit_expect_absent(context, "shared_output", &layer->finalize.shared_output,
                                  "with shared weights, which make it")));
}

/* From the routing, which always runs. */
static bool count_tokens(moebit_context *context, block *layer)
{
    const moebit_moe_args *args = &layer->given;
    const moebit_tensor *const sources[] = {&layer->route.logits, &args->topk_ids,
                                            &args->topk_packed, &layer->route.x};
    for (size_t i = 0; i < sizeof sources / sizeof sources[0]; i++)
        if (moebit_present(sources[i])) {
            layer->tokens = moebit_tensor_rows(sources[i]);
            return moebit_expect_tensor(context, "the routing's input", sources[i],
                                        MOEBIT_ANY_DTYPE);
        }
    return moebit_invalid(
        context,
        "give exactly one of a router with its input, topk_ids with topk_weights, and topk_packed");
}

static bool open_block(moebit_context *context, block *layer, const moebit_moe_args *args)
{
    layer->given = layer->routed = *args;
    moebit_route_defaults(&layer->route, sizeof layer->route);
    moebit_finalize_defaults(&layer->finalize, sizeof layer->finalize);
    moebit_numerics_defaults(&layer->numerics, sizeof layer->numerics);
    if (!args->weights)
        return moebit_invalid(context, "weights is NULL");
    if ((args->route && !moebit_adopt(context, &layer->route, sizeof layer->route, args->route)) ||
        (args->finalize &&
         !moebit_adopt(context, &layer->finalize, sizeof layer->finalize, args->finalize)) ||
        (args->numerics &&
         !moebit_adopt(context, &layer->numerics, sizeof layer->numerics, args->numerics)))
        return false;
    if (moebit_present(&layer->route.gate_weight) && !moebit_present(&layer->route.x))
        layer->route.x = args->x;
    layer->routed.route = args->route ? &layer->route : NULL;
    layer->routed.finalize = &layer->finalize;
    layer->finalize.y = args->y;
    layer->input = moebit_present(&args->shared_input) ? args->shared_input : args->x;
    layer->hidden = (args->latent ? args->latent : args->weights)->hidden;
    return count_tokens(context, layer) && check_latent(context, layer) &&
           check_shared(context, layer);
}

static moebit_tensor new_rows(moebit_context *context, const block *layer, moebit_dtype dtype,
                              int64_t cols)
{
    return moebit_or_scratch(context, (moebit_tensor){0}, dtype, layer->tokens, cols);
}

static void run_layer(moebit_context *context, const moebit_moe_args *args)
{
    moebit_moe_plan plan;
    plan.args = *args;
    if (moebit_ok(context) && moebit_moe_check(context, &plan) &&
        moebit_moe_check_ids(context, &plan, !context->workspace.measuring))
        moebit_moe_compose(context, &plan);
}

/* The call's numerics, less those for several experts and those that these weights cannot have. */
static moebit_numerics dense_numerics(const block *layer, const moebit_weights *weights)
{
    moebit_numerics numerics = layer->numerics;
    numerics.combine = MOEBIT_COMBINE_ORDERED;
    numerics.combine_dtype = MOEBIT_COMBINE_DTYPE_BF16;
    numerics.router_weight_at = MOEBIT_ROUTER_WEIGHT_AT_SUM;
    numerics.input_scales = MOEBIT_INPUT_SCALES_MAX;
    if (!moebit_recipe_applies(numerics.recipe, weights->act_format))
        numerics.recipe = 0;
    if (!moebit_recipe_applies(numerics.requantize_recipe, weights->act_format))
        numerics.requantize_recipe = 0;
    if (weights == layer->given.latent) { /* the experts need real values, rounded once */
        numerics.scale_folding = MOEBIT_SCALE_FOLDING_REAL;
        numerics.gemm1_out = MOEBIT_GEMM1_OUT_FP32;
    }
    return numerics;
}

/* Sends every token to the one expert of args.weights, with the weight in `gate` or else 1. */
static void run_dense(moebit_context *context, const block *layer, moebit_moe_args args,
                      const moebit_tensor *gate)
{
    const size_t mark = context->workspace.used;
    const moebit_numerics numerics = dense_numerics(layer, args.weights);
    args.size = sizeof args;
    args.numerics = &numerics;
    args.chunk_tokens = layer->given.chunk_tokens;
    args.topk_ids = new_rows(context, layer, MOEBIT_DTYPE_I32, 1);
    args.topk_weights = new_rows(context, layer, MOEBIT_DTYPE_F32, 1);
    const moebit_slots_job one_shared_slot = {
        .rows = layer->tokens,
        .cols = 1,
        .shared_weights = gate ? moebit_view_of(gate) : (moebit_view){0},
        .route_experts = args.topk_ids.data,
        .route_weights = args.topk_weights.data,
    };
    MOEBIT_RUN(context, slots, &one_shared_slot);
    run_layer(context, &args);
    context->workspace.used = mark;
}

/* As models compute it outside any fused kernel: exact functions, and the tokens' own precision. */
static moebit_tensor run_gate(moebit_context *context, const block *layer)
{
    const moebit_precision precision =
        layer->input.dtype == MOEBIT_DTYPE_BF16 ? MOEBIT_PRECISION_BF16 : MOEBIT_PRECISION_F32;
    const moebit_tensor ids = new_rows(context, layer, MOEBIT_DTYPE_I32, 1),
                        gate = new_rows(context, layer, MOEBIT_DTYPE_F32, 1);
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    numerics.accumulate =
        (moebit_accumulate)moebit_numerics_in_force(&layer->numerics, "accumulate");
    numerics.weights_type = precision;
    moebit_route_plan plan = {0};
    moebit_route_defaults(&plan.args, sizeof plan.args);
    plan.args.method = MOEBIT_ROUTING_SIGMOID;
    plan.args.top_k = 1;
    plan.args.logits_dtype = precision;
    plan.args.x = layer->input;
    plan.args.gate_weight = layer->given.shared_gate_weight;
    if (layer->tokens > 0 && moebit_resolve(context, &numerics, &plan.numerics) &&
        moebit_route_check(context, &plan)) {
        moebit_route_job job = moebit_route_prepare(context, &plan, 0, layer->tokens);
        job.ids = moebit_view_of(&ids);
        job.weights = moebit_view_of(&gate);
        context->backend.route(context, &job);
    }
    return gate;
}

static void run_shared(moebit_context *context, const block *layer, const moebit_tensor *y)
{
    const moebit_weights *shared = layer->given.shared;
    moebit_finalize_args sum;
    moebit_finalize_defaults(&sum, sizeof sum);
    if (shared->norm_weight) {
        sum.variant = MOEBIT_FINALIZE_EXPERT_NORM;
        sum.eps = layer->finalize.eps;
    }
    const moebit_moe_args args = {.weights = shared,
                                  .finalize = &sum,
                                  .x = layer->input,
                                  .y = *y,
                                  .last_stage = MOEBIT_STAGE_FINALIZE};
    run_dense(context, layer, args, &layer->routed.shared_weights);
}

/* A copy of latent rows in another type. */
static moebit_tensor converted(moebit_context *context, const block *layer,
                               const moebit_tensor *rows, moebit_dtype dtype)
{
    const moebit_tensor copy = new_rows(context, layer, dtype, rows->shape[1]);
    const moebit_quantized source = {moebit_float_format(rows->dtype), .block_rows = 1,
                                     .data = *rows};
    const moebit_dequantize_job job = {.rows = layer->tokens,
                                       .cols = rows->shape[1],
                                       .x = moebit_operand_of(&source),
                                       .y = moebit_view_of(&copy)};
    MOEBIT_RUN(context, dequantize, &job);
    return copy;
}

static void normalize(moebit_context *context, const block *layer, const moebit_tensor *rows,
                      const moebit_tensor *weight)
{
    moebit_numerics numerics;
    if (!moebit_present(weight) || !moebit_resolve(context, &layer->numerics, &numerics))
        return;
    moebit_norm_job job = moebit_norm_job_for(&numerics, MOEBIT_NORM_TREE_FLASHINFER_CUTE, rows,
                                              rows->dtype, layer->given.latent_norm_eps);
    job.weight = moebit_view_of(weight);
    job.y = job.x;
    MOEBIT_RUN(context, norm, &job);
}

static moebit_tensor project_in(moebit_context *context, const block *layer)
{
    const moebit_moe_args *args = &layer->given;
    const moebit_tensor wide = new_rows(context, layer, MOEBIT_DTYPE_F32, args->weights->hidden);
    run_dense(
        context, layer,
        (moebit_moe_args){
            .weights = args->latent, .x = args->x, .gemm1 = wide, .last_stage = MOEBIT_STAGE_GEMM1},
        NULL);
    const moebit_tensor rows = converted(context, layer, &wide, MOEBIT_DTYPE_BF16);
    normalize(context, layer, &rows, &args->latent_in_norm_weight);
    return rows;
}

/* Leaves in `sum` what concerns the experts' rows, and returns what comes after the projection. */
static moebit_finalize_args split_finalize(moebit_finalize_args *sum)
{
    const moebit_finalize_args whole = *sum;
    moebit_finalize_args after = whole;
    moebit_finalize_defaults(sum, sizeof *sum);
    if (whole.variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        after = *sum;
        after.residual_rounding = whole.residual_rounding;
        after.shared_output = whole.shared_output;
        after.residual = whole.residual;
        after.residual_out = whole.residual_out;
        *sum = whole;
        sum->residual_rounding = MOEBIT_ORDER_AFTER;
        sum->shared_output = sum->residual = sum->residual_out = (moebit_tensor){0};
        return after;
    }
    if (moebit_finalize_is_plain_sum(whole.variant)) {
        sum->variant = whole.variant;
        after.variant = MOEBIT_FINALIZE_TRTLLM;
    }
    sum->routed_scale = whole.routed_scale;
    sum->arrival = whole.arrival;
    after.routed_scale = 1;
    after.arrival = (moebit_tensor){0};
    return after;
}

static void run_latent(moebit_context *context, block *layer)
{
    moebit_moe_args *routed = &layer->routed;
    const moebit_finalize_args after = split_finalize(&layer->finalize);
    routed->x = routed->first_stage == MOEBIT_STAGE_QUANTIZE ? project_in(context, layer)
                                                             : (moebit_tensor){0};
    routed->y = new_rows(context, layer, MOEBIT_DTYPE_BF16, routed->weights->hidden);
    run_layer(context, routed);
    if (routed->last_stage != MOEBIT_STAGE_FINALIZE)
        return;
    normalize(context, layer, &routed->y, &routed->latent_out_norm_weight);
    const moebit_moe_args back = {
        .weights = routed->latent,
        .finalize = &after,
        .y = layer->given.y,
        .first_stage = MOEBIT_STAGE_REQUANTIZE,
        .last_stage = MOEBIT_STAGE_FINALIZE,
        .activation = converted(context, layer, &routed->y, MOEBIT_DTYPE_F32),
    };
    run_dense(context, layer, back, NULL);
}

void moebit_block_compose(moebit_context *context, const void *opaque)
{
    const moebit_moe_args *args = opaque;
    block layer;
    if (!open_block(context, &layer, args))
        return;
    if (moebit_present(&args->shared_gate_weight))
        layer.routed.shared_weights = run_gate(context, &layer);
    if (args->shared && args->last_stage == MOEBIT_STAGE_FINALIZE) {
        const moebit_dtype dtype = moebit_finalize_output(&layer.finalize)->dtype;
        layer.finalize.shared_output = new_rows(
            context, &layer, moebit_is_float(dtype) ? dtype : MOEBIT_DTYPE_BF16, layer.hidden);
        run_shared(context, &layer, &layer.finalize.shared_output);
    }
    if (args->latent)
        run_latent(context, &layer);
    else
        run_layer(context, &layer.routed);
}

void moebit_shared_compose(moebit_context *context, const void *opaque)
{
    const moebit_moe_args *args = opaque;
    block layer;
    if (!open_block(context, &layer, args))
        return;
    if (moebit_present(&args->shared_gate_weight))
        layer.routed.shared_weights = run_gate(context, &layer);
    run_shared(context, &layer, &args->y);
}
