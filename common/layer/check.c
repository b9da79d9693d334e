#include "common/layer/plan.h"
#include "common/ops/quantize.h"
#include "common/options/presets.h"
#include "common/runtime/shapes.h"

static bool check_weights(moebit_context *context, const moebit_weights *weights)
{
    if (!weights)
        return moebit_invalid(context, "weights is NULL");
    const moebit_context_config *own = &context->config, *owner = &weights->owner;
    return (own->backend == owner->backend && own->isa == owner->isa &&
            (own->backend != MOEBIT_BACKEND_CUDA || own->device == owner->device)) ||
           moebit_invalid(
               context, "the weights were prepared for another backend, instruction set or device");
}

static bool check_options(moebit_context *context, moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    if (!check_weights(context, args->weights) ||
        !moebit_resolve(context, args->numerics, &plan->numerics))
        return false;
    const moebit_weights *weights = args->weights;
    moebit_choose_for_experts(&plan->numerics, weights->act_format, weights->activation,
                              weights->per_token_scale);
    if (plan->numerics.input_scales == MOEBIT_INPUT_SCALES_PER_EXPERT && weights->uncalibrated >= 0)
        return moebit_invalid(
            context,
            "w2_input_scale of expert %d is 0; with input_scales per_expert it must be positive",
            weights->uncalibrated);
    return moebit_expect_recipe(context, plan->numerics.recipe, weights->act_format) &&
           moebit_expect_recipe(context, plan->numerics.requantize_recipe, weights->act_format) &&
           moebit_expect_choice(context, "router_weight_on_input",
                                (int)args->router_weight_on_input) &&
           moebit_expect_choice(context, "stage", (int)args->first_stage) &&
           moebit_expect_choice(context, "stage", (int)args->last_stage) &&
           moebit_expect_range(context, "first_stage", args->first_stage, 0, args->last_stage) &&
           moebit_expect_range(context, "chunk_tokens", args->chunk_tokens, 0, INT32_MAX) &&
           moebit_expect_range(context, "tile_tokens_dim", args->tile_tokens_dim, 0,
                               MOEBIT_MAX_TILE_TOKENS);
}

static bool check_router(moebit_context *context, moebit_moe_plan *plan)
{
    moebit_route_args *route = &plan->route.args;
    moebit_route_defaults(route, sizeof *route);
    if (!moebit_adopt(context, route, sizeof *route, plan->args.route))
        return false;
    if (!moebit_present(&route->gate_weight) &&
        !moebit_expect_absent(context, "the router's x", &route->x, "without gate_weight"))
        return false;
    if (!moebit_present(&route->x))
        route->x = plan->args.x;
    plan->route.factor_on_output = plan->args.apply_routed_scale_to_output;
    route->num_shared_experts = plan->args.weights->shared_experts;
    plan->route.numerics = plan->numerics;
    if (!moebit_route_check(context, &plan->route))
        return false;
    plan->tokens = plan->route.tokens;
    plan->top_k = route->top_k;
    const bool replicated = plan->args.replicas != NULL;
    const int32_t stated = replicated ? plan->replicas.experts : plan->args.num_experts;
    return stated == 0 || stated == plan->route.experts ||
           moebit_invalid(context, "%s is %d, but the router has %d",
                          replicated ? "the number of rows of logical_to_physical" : "num_experts",
                          stated, plan->route.experts);
}

static bool check_given_routes(moebit_context *context, moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    if (args->apply_routed_scale_to_output)
        return moebit_invalid(context, "apply_routed_scale_to_output needs a router; with routes "
                                       "that are given, set the routed_scale of finalize");
    const bool packed = moebit_present(&args->topk_packed);
    const moebit_tensor *ids = packed ? &args->topk_packed : &args->topk_ids;
    if (!moebit_expect_tensor(context, packed ? "topk_packed" : "topk_ids", ids,
                              packed ? MOEBIT_I32 : MOEBIT_INDICES) ||
        !moebit_expect_range(context, "top_k", moebit_tensor_cols(ids), 1,
                             MOEBIT_MAX_SLOTS - args->weights->shared_experts))
        return false;
    plan->tokens = moebit_tensor_rows(ids);
    plan->top_k = (int32_t)moebit_tensor_cols(ids);
    return packed || moebit_expect_matrix(context, "topk_weights", &args->topk_weights,
                                          MOEBIT_FLOATS, plan->tokens, plan->top_k);
}

static bool check_expert_ids(moebit_context *context, moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const int32_t local = args->weights->experts - args->weights->shared_experts;
    const bool mapped = moebit_present(&args->expert_map);
    if (!moebit_expect_tensor(context, "expert_map", &args->expert_map,
                              MOEBIT_I32 | MOEBIT_OPTIONAL) ||
        !moebit_expect_range(context, "local_expert_offset", args->local_expert_offset, 0,
                             mapped ? 0 : MOEBIT_MAX_EXPERTS))
        return false;
    int64_t experts = args->route && !args->replicas ? plan->route.experts : args->num_experts;
    if (experts == 0 && args->replicas && !mapped)
        experts = plan->replicas.experts + plan->replicas.width - 1;
    if (experts == 0)
        experts = mapped ? moebit_elements(&args->expert_map) : args->local_expert_offset + local;
    if (!moebit_expect_range(context, "num_experts", experts, plan->replicas.experts,
                             MOEBIT_MAX_EXPERTS))
        return false;
    plan->num_experts = (int32_t)experts;
    if (mapped)
        return moebit_expect_flat(context, "expert_map", &args->expert_map, MOEBIT_I32, experts) &&
               moebit_expect_vector(context, "expert_map", &args->expert_map);
    return args->local_expert_offset + local <= experts ||
           moebit_invalid(context,
                          "%d local experts from local_expert_offset %d exceed num_experts (%d)",
                          local, args->local_expert_offset, plan->num_experts);
}

static bool check_routing(moebit_context *context, moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const bool tuple = moebit_present(&args->topk_ids) || moebit_present(&args->topk_weights);
    if ((args->route != NULL) + tuple + moebit_present(&args->topk_packed) != 1)
        return moebit_invalid(
            context, "give exactly one of a router, topk_ids with topk_weights, and topk_packed");
    plan->replicas = (moebit_replica_tables){0};
    if (args->replicas && !moebit_replicas_check(context, args->replicas, &plan->replicas))
        return false;
    if (!(args->route ? check_router(context, plan) : check_given_routes(context, plan)))
        return false;
    plan->slots = plan->top_k + args->weights->shared_experts;
    plan->x_rows_per_token =
        args->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X ? plan->slots : 1;
    const int64_t routes = plan->tokens * plan->slots;
    return moebit_expect_range(context, "the number of routes", routes, 0, INT32_MAX) &&
           check_expert_ids(context, plan) &&
           moebit_expect_flat(context, "topk_ids_out", &args->topk_ids_out,
                              MOEBIT_I32 | MOEBIT_OPTIONAL, routes) &&
           moebit_expect_flat(context, "topk_weights_out", &args->topk_weights_out,
                              MOEBIT_F32 | MOEBIT_OPTIONAL, routes) &&
           moebit_expect_flat(context, "row_map", &args->row_map, MOEBIT_I32 | MOEBIT_OPTIONAL,
                              routes);
}

/* What a stage makes is required if the next stage is the first to run. */
static unsigned optional_unless_read(const moebit_moe_plan *plan, moebit_stage generator)
{
    return generator + 1 == plan->args.first_stage ? 0 : MOEBIT_OPTIONAL;
}

static bool check_quantized(moebit_context *context, const moebit_moe_plan *plan,
                            const moebit_quantized *matrix, const moebit_tensor *token_scale,
                            const char *const names[3], unsigned optional)
{
    return moebit_expect_blocks(context, matrix, names[0]) &&
           moebit_expect_quantized(context, matrix, names[0], names[1], optional) &&
           (plan->args.weights->per_token_scale
                ? moebit_expect_flat(context, names[2], token_scale, MOEBIT_F32 | optional,
                                     matrix->rows)
                : moebit_expect_absent(context, names[2], token_scale,
                                       "without per_token_scale or fp8_token"));
}

static bool check_gemm2_rows(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const bool permuted = args->tile_tokens_dim > 0;
    int64_t rows = plan->tokens * plan->slots;
    if (permuted) {
        if (!moebit_present(&args->row_map))
            return moebit_invalid(context, "tile_tokens_dim needs row_map");
        /* Real kernels allocate more than this, so more is allowed. */
        rows =
            moebit_most(moebit_permuted_rows(rows, args->weights->experts, args->tile_tokens_dim),
                        moebit_tensor_rows(&args->gemm2));
    }
    const unsigned optional =
        moebit_present(&args->row_map) ? 0 : optional_unless_read(plan, MOEBIT_STAGE_GEMM2);
    return moebit_expect_matrix(context, "gemm2", &args->gemm2,
                                MOEBIT_ONLY(MOEBIT_DTYPE_BF16) | optional, rows,
                                args->weights->hidden);
}

static bool check_intermediates(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const moebit_weights *weights = args->weights;
    const int64_t routes = plan->tokens * plan->slots;
    const bool quantizes = moebit_moe_runs(plan, MOEBIT_STAGE_QUANTIZE);
    const moebit_quantized x = {weights->act_format,
                                args->x_scale_layout,
                                1,
                                plan->tokens * plan->x_rows_per_token,
                                weights->hidden,
                                args->x_data,
                                args->x_scale};
    const moebit_quantized h = {
        weights->act_format, MOEBIT_SCALE_LAYOUT_LINEAR, 1, routes, weights->intermediate, args->h,
        args->h_scale};
    if (quantizes && args->x_scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR)
        return moebit_invalid(context, "x_scale_layout is for tokens that come quantized");
    return moebit_expect_matrix(context, "x", &args->x,
                                MOEBIT_FLOATS | (quantizes ? 0 : MOEBIT_OPTIONAL), plan->tokens,
                                weights->hidden) &&
           check_quantized(context, plan, &x, &args->x_token_scale,
                           (const char *const[]){"x_data", "x_scale", "x_token_scale"},
                           optional_unless_read(plan, MOEBIT_STAGE_QUANTIZE)) &&
           moebit_expect_matrix(context, "gemm1", &args->gemm1,
                                MOEBIT_F32 | optional_unless_read(plan, MOEBIT_STAGE_GEMM1), routes,
                                weights->w13.rows) &&
           moebit_expect_matrix(context, "activation", &args->activation,
                                MOEBIT_F32 | optional_unless_read(plan, MOEBIT_STAGE_ACTIVATION),
                                routes, weights->intermediate) &&
           check_quantized(context, plan, &h, &args->h_token_scale,
                           (const char *const[]){"h", "h_scale", "h_token_scale"},
                           optional_unless_read(plan, MOEBIT_STAGE_REQUANTIZE)) &&
           check_gemm2_rows(context, plan);
}

/* Leaves router_weight_at as GEMM2 follows it. */
static void settle_row_weight(moebit_moe_plan *plan)
{
    moebit_router_weight_at *at = &plan->numerics.router_weight_at;
    const bool biased = plan->args.weights->w2_bias != NULL;
    if (plan->weight_site != MOEBIT_SITE_ACTIVATION && plan->weight_site != MOEBIT_SITE_ROW)
        *at = MOEBIT_ROUTER_WEIGHT_AT_SUM;
    if (*at == MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED && biased) /* the bias must not get the scale */
        *at = MOEBIT_ROUTER_WEIGHT_AT_ROW;
    plan->rounds_before_bias2 =
        biased && *at == MOEBIT_ROUTER_WEIGHT_AT_ROW && plan->numerics.bias2 == MOEBIT_ORDER_AFTER;
}

static bool check_expert_gains(moebit_context *context, const moebit_finalize_plan *finalize)
{
    const moebit_finalize_args *args = &finalize->args;
    if (!finalize->expert_norm_weight)
        return true;
    if (args->variant != MOEBIT_FINALIZE_EXPERT_NORM || args->weight_before_norm)
        return moebit_invalid(context, "expert_norm_weight needs the finalize_variant expert_norm, "
                                       "without weight_before_norm");
    return moebit_expect_absent(context, "norm_weight", &args->norm_weight,
                                "with expert_norm_weight");
}

static bool check_finalize(moebit_context *context, moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    moebit_finalize_plan *finalize = &plan->finalize;
    *finalize = (moebit_finalize_plan){
        .numerics = plan->numerics,
        .tokens = plan->tokens,
        .hidden = args->weights->hidden,
        .ranks = 1,
        .slots = plan->slots,
        .shared_slots = args->weights->shared_experts,
        .expert_norm_weight = args->weights->norm_weight,
    };
    moebit_finalize_defaults(&finalize->args, sizeof finalize->args);
    if (args->finalize &&
        !moebit_adopt(context, &finalize->args, sizeof finalize->args, args->finalize))
        return false;
    finalize->args.y = args->y;
    if (args->route && args->apply_routed_scale_to_output) {
        finalize->args.routed_scale *= plan->route.args.routed_scaling_factor;
        plan->route.args.routed_scaling_factor = 1;
    }
    plan->weight_site = moebit_weight_site_of(args);
    settle_row_weight(plan);
    /* A bias cannot wait for the sum once its row is weighted or normalised. */
    if (plan->numerics.router_weight_at != MOEBIT_ROUTER_WEIGHT_AT_SUM ||
        moebit_combine_of(finalize->args.variant, plan->numerics.combine) ==
            MOEBIT_COMBINE_ATOMIC ||
        finalize->args.variant == MOEBIT_FINALIZE_EXPERT_NORM)
        plan->numerics.bias2 = MOEBIT_ORDER_BEFORE;
    return !moebit_moe_runs(plan, MOEBIT_STAGE_FINALIZE) ||
           (check_expert_gains(context, finalize) && moebit_finalize_check(context, finalize));
}

static bool check_token_axes(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const moebit_tensor none = {0};
    const moebit_route_args *route = &plan->route.args;
    return moebit_expect_same_rows(
        context, (const moebit_named_tensor[]){
                     {"x", &args->x},
                     {"x_data", plan->x_rows_per_token == 1 ? &args->x_data : &none},
                     {"logits", args->route ? &route->logits : &none},
                     {"the router's x", args->route ? &route->x : &none},
                     {"topk_ids", &args->topk_ids},
                     {"topk_weights", &args->topk_weights},
                     {"topk_packed", &args->topk_packed},
                     {"residual", &plan->finalize.args.residual},
                     {"shared_output", &plan->finalize.args.shared_output},
                     {"y", &args->y},
                     {0}});
}

bool moebit_moe_check(moebit_context *context, moebit_moe_plan *plan)
{
    return check_options(context, plan) && check_routing(context, plan) &&
           check_intermediates(context, plan) && check_finalize(context, plan) &&
           check_token_axes(context, plan);
}
