/* Static input scales that fit the caller's tokens. */
#include "validate/checkpoint/import.h"

#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <math.h>
#include <stdlib.h>

#define BATCH 256 /* tokens */

typedef struct calibration {
    moebit_import *job;
    const moebit_route_args *route; /* NULL for a set of one expert */
    moebit_tensor inputs;           /* the tokens as this set reads them */
    const moebit_weights *weights;  /* without them, it is the inputs that are measured */
    float *values;                  /* room for a batch of either */
} calibration;

static moebit_tensor batch_at(moebit_tensor tokens, int64_t first)
{
    int64_t left = moebit_tensor_rows(&tokens) - first, hidden = moebit_tensor_cols(&tokens);
    int64_t stride = tokens.row_stride ? tokens.row_stride : hidden;
    size_t offset = (size_t)(first * stride) * moebit_dtype_size(tokens.dtype);
    moebit_tensor batch = moebit_tensor_2d((char *)tokens.data + offset, tokens.dtype,
                                           left < BATCH ? left : BATCH, hidden);
    batch.row_stride = stride;
    return batch;
}

/* Runs a batch as far as the activation. A hash table is asked for each of its rows in turn. */
static moebit_status activate(const calibration *c, int64_t first, moebit_tensor *values,
                              moebit_error *error)
{
    static const int32_t zeros[BATCH];
    const moebit_import *job = c->job;
    moebit_moe_args moe;
    moebit_moe_defaults(&moe, sizeof moe);
    moe.weights = c->weights;
    moe.last_stage = MOEBIT_STAGE_ACTIVATION;
    moe.x = batch_at(c->inputs, first);
    int64_t tokens = moe.x.shape[0], slots = 1;
    moebit_route_args route;
    int64_t ids[BATCH];
    if (c->route) {
        route = *c->route;
        route.x = batch_at(job->options.calibration, first);
        for (int64_t t = 0; job->layer.hash_table && t < tokens; t++)
            ids[t] = (first + t) % route.hash_table.shape[0];
        if (job->layer.hash_table)
            route.token_ids = moebit_tensor_1d(ids, MOEBIT_DTYPE_I64, tokens);
        moe.route = &route;
        moe.num_experts = job->layer.routed;
        moe.local_expert_offset = job->layer.first_local;
        moe.router_weight_on_input = job->layer.model.router_weight_on_input;
        slots = route.top_k + job->layer.shared;
    } else {
        moe.topk_ids = moebit_tensor_2d(zeros, MOEBIT_DTYPE_I32, tokens, 1);
        moe.topk_weights = moebit_tensor_2d(zeros, MOEBIT_DTYPE_F32, tokens, 1);
    }
    moe.activation = *values =
        moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, tokens * slots, job->intermediate);
    return moebit_context_status(job->context, moebit_moe(job->context, &moe), error);
}

static moebit_status observe(const calibration *c, int64_t first, moebit_tensor *values,
                             moebit_error *error)
{
    if (c->weights)
        return activate(c, first, values, error);
    moebit_tensor x = batch_at(c->inputs, first);
    *values = moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, x.shape[0], x.shape[1]);
    return moebit_convert(c->job->context, x, *values, error);
}

/* Adds the scale that fits the largest value over all tokens. */
static moebit_status add_scale(const calibration *c, const char *stem, moebit_tensor *scale,
                               moebit_error *error)
{
    float largest = 0;
    for (int64_t first = 0; first < moebit_tensor_rows(&c->inputs); first += BATCH) {
        moebit_tensor values;
        MOEBIT_PROPAGATE(observe(c, first, &values, error));
        float batch_largest = moebit_largest_magnitude(values.data, moebit_count_elements(&values));
        if (!isfinite(batch_largest))
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "cannot calibrate %s%s_input_scale: the activations hold a NaN or an infinity",
                c->job->prefix, stem);
        largest = fmaxf(largest, batch_largest);
    }
    *scale = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    MOEBIT_PROPAGATE(moebit_import_add(c->job, stem, "_input_scale", scale, error));
    float decode = moebit_fitting_scale(c->job->input.format, largest);
    *(float *)scale->data = c->job->encodes ? 1 / decode : decode;
    return MOEBIT_OK;
}

/* The intermediate is measured on the quantized weights and tokens, as the layer will see it. */
static moebit_status add_scales(calibration *c, moebit_error *error)
{
    static const float one = 1;
    moebit_context *context = c->job->context;
    moebit_weights_args *args = &c->job->weights;
    MOEBIT_PROPAGATE(add_scale(c, "w13", &args->w13_input_scale, error));
    args->w2_input_scale = moebit_tensor_1d(&one, MOEBIT_DTYPE_F32, 1);
    moebit_weights *weights = NULL;
    MOEBIT_PROPAGATE(
        moebit_context_status(context, moebit_weights_create(context, args, &weights), error));
    c->weights = weights;
    moebit_status status = add_scale(c, "w2", &args->w2_input_scale, error);
    moebit_weights_destroy(context, weights);
    return status;
}

/* Writes the tokens in the routed experts' space to `projected`. */
static moebit_status project(const moebit_layer_import *all, moebit_tensor projected,
                             moebit_error *error)
{
    moebit_import latent = all->latent;
    moebit_context *context = latent.context;
    moebit_weights *weights = NULL;
    moebit_status status = moebit_context_status(
        context, moebit_weights_create(context, &latent.weights, &weights), error);
    for (int64_t first = 0; status == MOEBIT_OK && first < projected.shape[0]; first += BATCH) {
        const calibration c = {&latent, NULL, latent.options.calibration, weights,
                               batch_at(projected, first).data};
        status = activate(&c, first, &(moebit_tensor){0}, error);
    }
    moebit_weights_destroy(context, weights);
    if (status != MOEBIT_OK || !moebit_present(&all->latent_in_norm_weight))
        return status;
    moebit_norm_args norm;
    moebit_norm_defaults(&norm, sizeof norm);
    norm.eps = all->routed.layer.model.latent_norm_eps;
    norm.weight = all->latent_in_norm_weight;
    norm.x = norm.y = projected;
    return moebit_context_status(context, moebit_norm(context, &norm), error);
}

moebit_status moebit_import_calibrate(const moebit_layer_import *all, moebit_import *job,
                                      moebit_error *error)
{
    bool routed = job == &all->routed, projects = routed && all->latent.format;
    calibration c = {job, routed ? &all->route : NULL, .inputs = job->options.calibration};
    int64_t tokens = moebit_tensor_rows(&c.inputs);
    int64_t batch =
        BATCH *
        ((job->layer.model.route.top_k + job->layer.shared) * job->intermediate + job->hidden);
    c.values = malloc((size_t)(batch + (projects ? tokens * job->hidden : 0)) * sizeof(float));
    if (!c.values)
        return moebit_error_memory(error);
    moebit_status status = MOEBIT_OK;
    if (projects) {
        c.inputs = moebit_tensor_2d(c.values + batch, MOEBIT_DTYPE_F32, tokens, job->hidden);
        status = project(all, c.inputs, error);
    }
    if (status == MOEBIT_OK)
        status = add_scales(&c, error);
    free(c.values);
    return status;
}
