/* The keys of an imported case, and the calibration of its activation scales. */
#include "io/checkpoint_import.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define CALIBRATION_BATCH 256 /* tokens */

typedef struct key {
    const char *name;
    bool applies;
    const char *text; /* or, if that is NULL: */
    double number;
} key;

static moebit_status write_key(moebit_file *file, const key *k, moebit_error *error)
{
    if (k->text)
        return moebit_file_set(file, k->name, k->text, error);
    /* Jansson writes numbers alike in every locale. */
    json_t *number = k->number == floor(k->number) && k->number <= INT32_MAX
                         ? json_integer((json_int_t)k->number)
                         : json_real(k->number);
    char *text = json_dumps(number, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
    json_decref(number);
    moebit_status status =
        text ? moebit_file_set(file, k->name, text, error) : moebit_error_memory(error);
    free(text);
    return status;
}

static moebit_status write_keys(const moebit_layer *layer, const moebit_weights_args *weights,
                                const moebit_route_args *route, moebit_file *file,
                                moebit_error *error)
{
    const moebit_model *model = &layer->model;
    bool general = route->method == MOEBIT_ROUTING_GROUPED_TOPK;
    bool grouped = general || route->method == MOEBIT_ROUTING_DEEPSEEK_V3;
    bool oai = model->activation == MOEBIT_ACTIVATION_SWIGLU_OAI;
    const key keys[] = {
        {"moebit", true, "1", 0},
        {"op", true, "moe", 0},
        {"format", true, moebit_choice_name("format", (int)weights->format), 0},
        {"act_format", true, moebit_choice_name("format", (int)weights->act_format), 0},
        {"per_token_scale", weights->per_token_scale, "1", 0},
        {"activation", true, moebit_choice_name("activation", (int)model->activation), 0},
        {"swiglu_alpha", oai, NULL, model->swiglu_alpha},
        {"swiglu_beta", oai, NULL, model->swiglu_beta},
        {"swiglu_limit", isfinite(model->swiglu_limit), NULL, model->swiglu_limit},
        {"num_experts", true, NULL, layer->routed},
        {"num_shared_experts", layer->shared > 0, NULL, layer->shared},
        {"router_weight_on_input", model->router_weight_on_input, "x", 0},
        {"routing_method", true, moebit_choice_name("routing_method", (int)route->method), 0},
        {"top_k", true, NULL, route->top_k},
        {"logits_dtype", true, route->logits_dtype == MOEBIT_PRECISION_BF16 ? "bf16" : "f32", 0},
        {"n_group", grouped, NULL, route->n_group},
        {"topk_group", grouped, NULL, route->topk_group},
        {"routed_scaling_factor", grouped, NULL, route->routed_scaling_factor},
        {"scoring", general, moebit_choice_name("scoring", (int)route->scoring), 0},
        {"renormalize", general, NULL, route->renormalize},
    };
    for (size_t i = 0; i < sizeof keys / sizeof keys[0]; i++)
        if (keys[i].applies)
            MOEBIT_PROPAGATE(write_key(file, &keys[i], error));
    return MOEBIT_OK;
}

static moebit_status check_sizes(const moebit_layer *layer, moebit_format format,
                                 moebit_error *error)
{
    if (format == MOEBIT_FORMAT_NONE || format == MOEBIT_FORMAT_FP8_TOKEN ||
        format > MOEBIT_FORMAT_BF16)
        return moebit_error_set(
            error, MOEBIT_INVALID,
            "a layer cannot be %s; choose nvfp4, mxfp4, mxfp8, fp8_tensor, fp8_block or bf16",
            moebit_choice_name("format", (int)format));
    int32_t block = moebit_format_describe(format)->block;
    if (block && (layer->hidden % block || layer->intermediate % block))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the hidden and intermediate sizes (%" PRId64 ", %" PRId64
                                ") must be multiples of %" PRId32 " for %s",
                                layer->hidden, layer->intermediate, block,
                                moebit_choice_name("format", (int)format));
    return MOEBIT_OK;
}

static moebit_tensor batch_at(moebit_tensor tokens, int64_t first)
{
    int64_t left = moebit_tensor_rows(&tokens) - first, hidden = moebit_tensor_cols(&tokens);
    size_t offset = (size_t)(first * hidden) * moebit_dtype_size(tokens.dtype);
    return moebit_tensor_2d((char *)tokens.data + offset, tokens.dtype,
                            left < CALIBRATION_BATCH ? left : CALIBRATION_BATCH, hidden);
}

typedef struct calibration {
    moebit_context *context;
    const moebit_layer *layer;
    moebit_tensor tokens;
    moebit_moe_args moe; /* without weights, it is the tokens themselves that are measured */
    float *values;       /* room for a batch of either */
} calibration;

static moebit_status observe(const calibration *c, moebit_tensor x, moebit_tensor *values,
                             moebit_error *error)
{
    if (!c->moe.weights) {
        *values = moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, x.shape[0], x.shape[1]);
        return moebit_convert(c->context, x, *values, error);
    }
    int64_t routes = x.shape[0] * (c->moe.route->top_k + c->layer->shared);
    moebit_moe_args moe = c->moe;
    moe.x = x;
    moe.activation = *values =
        moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, routes, c->layer->intermediate);
    return moebit_import_status(c->context, moebit_moe(c->context, &moe), error);
}

/* Adds the scale that fits the largest value over all tokens. */
static moebit_status add_scale(const calibration *c, moebit_format format, const char *name,
                               moebit_tensor *scale, moebit_file *file, moebit_error *error)
{
    float largest = 0;
    for (int64_t first = 0; first < moebit_tensor_rows(&c->tokens); first += CALIBRATION_BATCH) {
        moebit_tensor values;
        MOEBIT_PROPAGATE(observe(c, batch_at(c->tokens, first), &values, error));
        float batch_largest =
            moebit_largest_magnitude(values.data, values.shape[0] * values.shape[1]);
        if (!isfinite(batch_largest))
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "cannot calibrate %s: the activations hold a NaN or an infinity", name);
        largest = fmaxf(largest, batch_largest);
    }
    *scale = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    MOEBIT_PROPAGATE(moebit_file_add(file, name, scale, error));
    *(float *)scale->data = moebit_fitting_scale(format, largest);
    return MOEBIT_OK;
}

/* The intermediate is measured on the quantized weights and tokens, as the layer will see it. */
static moebit_status add_scales(calibration *c, moebit_weights_args *args, moebit_file *file,
                                moebit_error *error)
{
    static const float one = 1;
    MOEBIT_PROPAGATE(
        add_scale(c, args->act_format, "w13_input_scale", &args->w13_input_scale, file, error));
    args->w2_input_scale = moebit_tensor_1d(&one, MOEBIT_DTYPE_F32, 1);
    moebit_weights *weights = NULL;
    MOEBIT_PROPAGATE(
        moebit_import_status(c->context, moebit_weights_create(c->context, args, &weights), error));
    c->moe.weights = weights;
    moebit_status status =
        add_scale(c, args->act_format, "w2_input_scale", &args->w2_input_scale, file, error);
    moebit_weights_destroy(c->context, weights);
    return status;
}

static moebit_status calibrate(moebit_context *context, const moebit_layer *layer,
                               moebit_tensor tokens, const moebit_route_args *route,
                               moebit_weights_args *weights, moebit_file *file, moebit_error *error)
{
    if (moebit_tensor_rows(&tokens) == 0)
        return moebit_error_set(error, MOEBIT_INVALID, "there is no token to calibrate on");
    int64_t per_token = (route->top_k + layer->shared) * layer->intermediate + layer->hidden;
    calibration c = {
        context, layer, tokens, {0}, malloc((size_t)per_token * CALIBRATION_BATCH * sizeof(float))};
    if (!c.values)
        return moebit_error_memory(error);
    moebit_moe_defaults(&c.moe, sizeof c.moe);
    c.moe.route = route;
    c.moe.router_weight_on_input = layer->model.router_weight_on_input;
    c.moe.last_stage = MOEBIT_STAGE_ACTIVATION;
    moebit_status status = add_scales(&c, weights, file, error);
    free(c.values);
    return status;
}

/* A run on no tokens finds what is wrong with the routing values before the long work starts. */
static moebit_status check_routing(moebit_context *context, const moebit_layer *layer,
                                   moebit_route_args route, moebit_error *error)
{
    int64_t slots = (int64_t)route.top_k + layer->shared;
    route.num_shared_experts = layer->shared;
    route.x = moebit_tensor_2d(NULL, MOEBIT_DTYPE_BF16, 0, layer->hidden);
    route.topk_ids = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, 0, slots);
    route.topk_weights = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, 0, slots);
    return moebit_import_status(context, moebit_route(context, &route), error);
}

moebit_status moebit_layer_import(moebit_context *context, const moebit_layer *layer,
                                  const moebit_import_options *options, moebit_file *file,
                                  moebit_error *error)
{
    if (moebit_context_settings(context)->backend == MOEBIT_BACKEND_CUDA)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "import runs on the backends cpu and ref");
    MOEBIT_PROPAGATE(check_sizes(layer, options->format, error));
    MOEBIT_PROPAGATE(check_sizes(layer, options->act_format, error));
    moebit_route_args route;
    MOEBIT_PROPAGATE(moebit_import_router(layer, file, &route, error));
    MOEBIT_PROPAGATE(check_routing(context, layer, route, error));

    moebit_weights_args weights;
    moebit_weights_defaults(&weights, sizeof weights);
    weights.format = options->format;
    weights.act_format = options->act_format;
    weights.per_token_scale = options->per_token_scale;
    weights.num_shared_experts = layer->shared;
    weights.activation = layer->model.activation;
    weights.swiglu_alpha.value = layer->model.swiglu_alpha;
    weights.swiglu_beta.value = layer->model.swiglu_beta;
    weights.swiglu_limit.value = layer->model.swiglu_limit;
    MOEBIT_PROPAGATE(write_keys(layer, &weights, &route, file, error));
    MOEBIT_PROPAGATE(moebit_import_experts(context, layer, options->recipe, file, &weights, error));

    bool has_static_scales =
        weights.act_format == MOEBIT_FORMAT_FP8_TENSOR ||
        (weights.act_format == MOEBIT_FORMAT_NVFP4 && !weights.per_token_scale);
    return has_static_scales
               ? calibrate(context, layer, options->calibration, &route, &weights, file, error)
               : MOEBIT_OK;
}
