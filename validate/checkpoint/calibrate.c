/* Static input scales that fit the caller's tokens. */
#include "validate/checkpoint/import.h"

#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <math.h>
#include <stdlib.h>

#define BATCH 256 /* tokens */

typedef struct calibration {
    moebit_import *job;
    moebit_moe_args moe; /* without weights, it is the tokens themselves that are measured */
    float *values;       /* room for a batch of either */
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

static moebit_status observe(const calibration *c, moebit_tensor x, moebit_tensor *values,
                             moebit_error *error)
{
    const moebit_import *job = c->job;
    if (!c->moe.weights) {
        *values = moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, x.shape[0], x.shape[1]);
        return moebit_convert(job->context, x, *values, error);
    }
    int64_t routes = x.shape[0] * (job->route.top_k + job->layer.shared);
    moebit_moe_args moe = c->moe;
    moe.x = x;
    moe.activation = *values =
        moebit_tensor_2d(c->values, MOEBIT_DTYPE_F32, routes, job->about.intermediate_size);
    return moebit_context_status(job->context, moebit_moe(job->context, &moe), error);
}

/* Adds the scale that fits the largest value over all tokens. */
static moebit_status add_scale(const calibration *c, const char *name, moebit_tensor *scale,
                               moebit_error *error)
{
    moebit_tensor tokens = c->job->options.calibration;
    float largest = 0;
    for (int64_t first = 0; first < moebit_tensor_rows(&tokens); first += BATCH) {
        moebit_tensor values;
        MOEBIT_PROPAGATE(observe(c, batch_at(tokens, first), &values, error));
        float batch_largest = moebit_largest_magnitude(values.data, moebit_count_elements(&values));
        if (!isfinite(batch_largest))
            return moebit_error_set(
                error, MOEBIT_INVALID,
                "cannot calibrate %s: the activations hold a NaN or an infinity", name);
        largest = fmaxf(largest, batch_largest);
    }
    *scale = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    MOEBIT_PROPAGATE(moebit_file_add(c->job->file, name, scale, error));
    float decode = moebit_fitting_scale(c->job->about.act_format, largest);
    *(float *)scale->data = c->job->encodes ? 1 / decode : decode;
    return MOEBIT_OK;
}

/* The intermediate is measured on the quantized weights and tokens, as the layer will see it. */
static moebit_status add_scales(calibration *c, moebit_error *error)
{
    static const float one = 1;
    moebit_context *context = c->job->context;
    moebit_weights_args *args = &c->job->weights;
    MOEBIT_PROPAGATE(add_scale(c, "w13_input_scale", &args->w13_input_scale, error));
    args->w2_input_scale = moebit_tensor_1d(&one, MOEBIT_DTYPE_F32, 1);
    moebit_weights *weights = NULL;
    MOEBIT_PROPAGATE(
        moebit_context_status(context, moebit_weights_create(context, args, &weights), error));
    c->moe.weights = weights;
    moebit_status status = add_scale(c, "w2_input_scale", &args->w2_input_scale, error);
    moebit_weights_destroy(context, weights);
    return status;
}

moebit_status moebit_import_calibrate(moebit_import *job, moebit_error *error)
{
    int64_t per_token = (job->route.top_k + job->layer.shared) * job->about.intermediate_size +
                        job->about.hidden_size;
    calibration c = {job, {0}, malloc((size_t)per_token * BATCH * sizeof(float))};
    if (!c.values)
        return moebit_error_memory(error);
    moebit_moe_defaults(&c.moe, sizeof c.moe);
    c.moe.route = &job->route;
    c.moe.local_expert_offset = job->layer.first_local;
    c.moe.router_weight_on_input = job->layer.model.router_weight_on_input;
    c.moe.last_stage = MOEBIT_STAGE_ACTIVATION;
    moebit_status status = add_scales(&c, error);
    free(c.values);
    return status;
}
