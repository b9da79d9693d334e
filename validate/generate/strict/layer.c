/* What a strict layer can be, and its routes. */
#include "validate/generate/strict/strict.h"

#include "common/jobs/finalize.h"
#include "common/numerics/recipe_nvfp4.h"
#include "common/options/activations.h"
#include "common/options/routing_methods.h"

#include <stdlib.h>

/* An NVFP4 element times its scale has an odd part of up to 45, and BF16 holds up to 255. */
#define LARGEST_ODD_FACTOR 5
#define ROUTED_SLOTS 4

static bool is_short(float factor)
{
    int exponent = 0;
    float eighths = 8 * frexpf(fabsf(factor), &exponent);
    return eighths == 4 || eighths == LARGEST_ODD_FACTOR || eighths == 6;
}

/* The activations whose errors moebit_bound_factor knows. */
static bool has_bounds(moebit_activation kind)
{
    return kind == MOEBIT_ACTIVATION_SILU || kind == MOEBIT_ACTIVATION_SWIGLU_OAI ||
           kind == MOEBIT_ACTIVATION_SWIGLU_STEP || kind == MOEBIT_ACTIVATION_GELU ||
           kind == MOEBIT_ACTIVATION_GELU_TANH || kind == MOEBIT_ACTIVATION_SITU ||
           kind == MOEBIT_ACTIVATION_RELU2;
}

static const char *find_obstacle(const moebit_strict *strict)
{
    const moebit_layer_arguments *layer = strict->layer;
    const moebit_numerics *numerics = &strict->generator->settings.numerics;
    if (layer->call.first_stage != MOEBIT_STAGE_QUANTIZE ||
        layer->call.last_stage != MOEBIT_STAGE_FINALIZE || layer->call.x_scale_layout)
        return "run every stage, from unquantized tokens";
    if (!moebit_has_strict_inputs(layer->weights.format) ||
        !moebit_has_strict_inputs(layer->weights.act_format))
        return "do not cover this format";
    if (!has_bounds(layer->weights.activation))
        return "have no bounds for this activation";
    if (!moebit_finalize_gives_sum(layer->finalize.variant))
        return "need an out.y that is the plain sum, before any norm";
    if (numerics->gemm1_out == MOEBIT_GEMM1_OUT_FP8_BLOCK &&
        strict->act_format != MOEBIT_FORMAT_FP8_BLOCK)
        return "cover gemm1_out=fp8_block only with fp8_block activations";
    if (!is_short(strict->factor) || !is_short(layer->route.routed_scaling_factor))
        return "need a routed factor of 1, 3 or 5 times a power of two";
    bool weighted_early = layer->call.router_weight_on_input ||
                          moebit_numerics_in_force(numerics, "router_weight_at") ==
                              MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION;
    if (weighted_early && layer->route.routed_scaling_factor != 1 &&
        !layer->call.apply_routed_scale_to_output)
        return "cannot have a routed factor before a quantizer";
    if (strict->generator->strict_router && layer->route.top_k != ROUTED_SLOTS)
        return "with a router need a top_k of 4";
    if (layer->route.top_k > layer->call.num_experts)
        return "need at least top_k experts";
    if (layer->call.local_expert_offset >= layer->call.num_experts)
        return "need a local_expert_offset below the number of experts";
    return NULL;
}

static void read_keys(moebit_strict *strict)
{
    moebit_generator *generator = strict->generator;
    moebit_layer_arguments *layer = strict->layer;
    moebit_weights_args *weights = &layer->weights;
    moebit_settle_layer_keys(generator, layer);
    moebit_draw_layer_widths(generator, layer);
    layer->call.num_experts = generator->shape.experts;
    layer->route.top_k = layer->route.top_k ? layer->route.top_k : generator->shape.top_k;

    moebit_format format = strict->act_format = weights->act_format;
    strict->hidden = generator->shape.hidden;
    strict->intermediate = generator->shape.intermediate;
    strict->experts = (int64_t)layer->call.num_experts - layer->call.local_expert_offset +
                      layer->route.num_shared_experts;
    strict->halves = moebit_is_gated(weights->activation) ? 2 : 1;
    strict->fine =
        format == MOEBIT_FORMAT_BF16 || moebit_has_float_scales(format) || weights->per_token_scale;
    strict->factor = layer->route.routed_scaling_factor * layer->finalize.routed_scale;
    const moebit_numerics *numerics = &generator->settings.numerics;
    strict->narrow_sums =
        moebit_numerics_in_force(numerics, "stream_k_sum") == MOEBIT_PRECISION_BF16;
    strict->pow2_scales =
        format == MOEBIT_FORMAT_FP8_BLOCK && numerics->scale_type == MOEBIT_SCALE_TYPE_UE8M0;
    strict->on_grid = moebit_nvfp4_is_4over6(numerics->recipe);
    strict->four_over_six = numerics->requantize_recipe
                                ? moebit_nvfp4_is_4over6(numerics->requantize_recipe)
                                : strict->on_grid;
    strict->h_range =
        numerics->scale_max == MOEBIT_SCALE_MAX_256 ? MOEBIT_E2M1_MAX * 256 : MOEBIT_NVFP4_RANGE;
    strict->x_decode = strict->h_decode = 1;
    if (format == MOEBIT_FORMAT_FP8_TENSOR || (format == MOEBIT_FORMAT_NVFP4 && !strict->fine)) {
        strict->x_decode = 0x1p-6f;
        strict->h_decode = format == MOEBIT_FORMAT_NVFP4 ? 0x1p-5f : 0x1p-2f;
    }
}

/* One expert of each class, in random order. */
static void draw_ids(const moebit_strict *strict, moebit_random *random, int32_t *ids)
{
    int32_t slots = strict->layer->route.top_k;
    for (int32_t class = 0; class < slots; class ++) {
        int64_t members = moebit_parts(strict->layer->call.num_experts - class, slots);
        int64_t member = moebit_random_between(random, 0, members - 1);
        int64_t other = moebit_random_between(random, 0, class);
        if (strict->generator->routes == MOEBIT_ROUTES_ONE_EXPERT && class == 0)
            member = 0;
        ids[class] = ids[other];
        ids[other] = (int32_t)(member * slots + class);
    }
}

/* Replaces the routes with logits that give the slots of every token the weights 1/2, 1/4, 1/8 and
 * 1/8. Any router misses those by far less than the output's rounding, and a wrong one by more. */
static void make_logits(const moebit_strict *strict)
{
    static const float of_softmax[] = {0.6931472f, 0, -0.6931472f, -0.6931472f};
    /* Scores of 0.8, 0.4, 0.2 and 0.2. */
    static const float of_sigmoid[] = {1.3862944f, -0.4054651f, -1.3862944f, -1.3862944f};
    moebit_generator *generator = strict->generator;
    const moebit_route_args *route = &strict->layer->route;
    bool sigmoid = moebit_method_traits_of(route->method).score == MOEBIT_SCORE_SIGMOID;
    int64_t experts = strict->layer->call.num_experts;
    moebit_make_around(generator, "logits",
                       moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, generator->tokens, experts), -4, 1);
    if (moebit_method_reads(route->method, MOEBIT_METHOD_BIAS))
        moebit_make_around(generator, "routing_bias",
                           moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, experts), 0, 0.05f);
    float *logits = moebit_made_tensor(generator, "logits").data;
    const int32_t *ids = moebit_made_tensor(generator, "topk_ids").data;
    for (int64_t at = 0; logits && ids && at < generator->tokens * ROUTED_SLOTS; at++)
        logits[at / ROUTED_SLOTS * experts + ids[at]] =
            (sigmoid ? of_sigmoid : of_softmax)[at % ROUTED_SLOTS];
    moebit_file_remove(generator->file, "topk_ids");
    moebit_file_remove(generator->file, "topk_weights");
}

/* `searched` has a flag for each pattern and expert. */
static void make_routes(moebit_strict *strict, bool *searched)
{
    moebit_generator *generator = strict->generator;
    const moebit_moe_args *call = &strict->layer->call;
    const moebit_route_args *route = &strict->layer->route;
    moebit_random random = moebit_tensor_stream(generator, "topk_ids");
    moebit_tensor like = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, route->top_k);
    int32_t *ids = moebit_make_zeros(generator, "topk_ids", like).data;
    like.dtype = MOEBIT_DTYPE_F32;
    float *weights = moebit_make_zeros(generator, "topk_weights", like).data;
    float factor = call->apply_routed_scale_to_output ? 1 : route->routed_scaling_factor;
    int64_t slots = (int64_t)route->top_k + route->num_shared_experts;

    for (int64_t token = 0; token < generator->tokens && moebit_generator_ok(generator); token++) {
        int64_t pattern = token % strict->pattern_count;
        draw_ids(strict, &random, ids);
        for (int64_t slot = 0; slot < slots && moebit_generator_ok(generator); slot++) {
            int64_t expert = strict->experts - slots + slot;
            float gain = 1;
            if (slot < route->top_k) {
                expert = *ids++ - call->local_expert_offset;
                /* A weight on the input moves h, so tokens of one pattern must agree on it. */
                gain = call->router_weight_on_input && (pattern + expert) % 2 != 0 ? 0.5f : 1;
                int exponent = (int)moebit_random_between(&random, -3, 0);
                *weights++ = call->router_weight_on_input ? gain : ldexpf(factor, exponent);
            }
            if (expert < 0 || searched[pattern * strict->experts + expert])
                continue;
            searched[pattern * strict->experts + expert] = true;
            moebit_search_route(strict, &strict->patterns[pattern], expert, gain);
        }
    }
}

void moebit_make_strict_layer(moebit_generator *generator, void *arguments)
{
    moebit_strict strict = {.generator = generator, .layer = arguments};
    read_keys(&strict);
    const char *obstacle = find_obstacle(&strict);
    if (obstacle)
        moebit_generator_refuse(generator, "strict inputs %s", obstacle);
    if (!moebit_generator_ok(generator))
        return;
    strict.globals = calloc((size_t)strict.experts, sizeof *strict.globals);
    bool *searched = calloc((size_t)strict.experts, MOEBIT_MAX_PATTERNS * sizeof *searched);
    if (strict.globals && searched) {
        moebit_make_strict_tokens(&strict);
        moebit_make_strict_weights(&strict);
        make_routes(&strict, searched);
        if (generator->strict_router)
            make_logits(&strict);
        moebit_store_strict_weights(&strict);
        moebit_finalize_args *finalize = &strict.layer->finalize;
        if (finalize->norm_variant || !moebit_finalize_is_plain_sum(finalize->variant))
            moebit_make_finalizer(generator, finalize, 1,
                                  strict.layer->route.top_k +
                                      strict.layer->route.num_shared_experts);
    } else {
        generator->status = moebit_error_memory(generator->error);
    }
    free(searched);
    free(strict.globals);
}
