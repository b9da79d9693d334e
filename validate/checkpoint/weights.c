/* From stored modules to a case's tensors, one expert at a time. */
#include "validate/checkpoint/import.h"

#include "moebit/quantize.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* One GEMM's weights for all experts. */
typedef struct stack {
    moebit_gemm_parts parts;
    moebit_tensor plain; /* the shape of the values */
    moebit_tensor *data, *scale, *global_scale, *bias;
} stack;

/* The quantizers that published checkpoints come from, where `exact` has another. */
static moebit_recipe usual_recipe(moebit_format format)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return MOEBIT_RECIPE_MODELOPT;
    return format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_RECIPE_DEEPGEMM : 0;
}

/* Gate and up get one global scale, since several kernels have only one. */
static moebit_status quantize(const moebit_import *job, const stack *s, int32_t index,
                              moebit_tensor values, moebit_error *error)
{
    moebit_format format = job->about.format;
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    numerics.recipe = job->options.recipe ? job->options.recipe : usual_recipe(format);
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.numerics = &numerics;
    args.format = format;
    args.block_rows = moebit_weight_block_rows(format);
    args.x = values;
    args.data = moebit_band_of(s->data, index, 0, 1);
    args.scale = moebit_band_of(s->scale, index, 0, 1);
    float global = 1, reported = 1;
    if (moebit_present(s->global_scale)) {
        global = moebit_fitting_scale(
            format, moebit_largest_magnitude(values.data, moebit_count_elements(&values)));
        int64_t copies = s->global_scale->rank; /* absent, [E] or [E, 2] */
        for (int64_t i = 0; i < copies; i++)
            ((float *)s->global_scale->data)[index * copies + i] =
                job->encodes ? 1 / global : global;
        args.global_decode_scale = moebit_tensor_1d(&global, MOEBIT_DTYPE_F32, 1);
    }
    if (format == MOEBIT_FORMAT_FP8_TENSOR)
        args.scale = moebit_tensor_1d(&reported, MOEBIT_DTYPE_F32, 1);
    return moebit_context_status(job->context, moebit_quantize(job->context, &args), error);
}

static moebit_status convert(const moebit_import *job, const stack *s, int32_t index,
                             const moebit_linear *parts, moebit_error *error)
{
    moebit_tensor values = s->plain;
    values.shape[0] = 1;
    if (!(values.data = calloc((size_t)moebit_count_elements(&values), sizeof(float))))
        return moebit_error_memory(error);
    moebit_status status = MOEBIT_OK;
    for (int i = 0; i < s->parts.count && status == MOEBIT_OK; i++) {
        moebit_tensor band = moebit_band_of(&values, 0, i, s->parts.count);
        status = moebit_linear_decode(job->context, &parts[i], &band, error);
    }
    if (status == MOEBIT_OK)
        status = quantize(job, s, index, moebit_band_of(&values, 0, 0, 1), error);
    free(values.data);
    return status;
}

static moebit_status keep(const moebit_import *job, const stack *s, int32_t index,
                          const moebit_linear *parts, moebit_error *error)
{
    for (int i = 0; i < s->parts.count; i++) {
        moebit_tensor data = moebit_band_of(s->data, index, i, s->parts.count);
        moebit_tensor scale = moebit_band_of(s->scale, index, i, s->parts.count);
        moebit_linear_store(&parts[i], job->about.format, &data, &scale);
    }
    int64_t copies = s->global_scale->rank; /* absent, [E] or [E, 2] */
    for (int64_t i = 0; i < copies; i++)
        MOEBIT_PROPAGATE(moebit_usable_scale(
            &parts[i ? s->parts.count - 1 : 0], MOEBIT_ROLE_GLOBAL_SCALE, job->encodes,
            (float *)s->global_scale->data + index * copies + i, error));
    return MOEBIT_OK;
}

/* An absent shape adds nothing. */
static moebit_status add(const moebit_import *job, const stack *s, const char *suffix,
                         moebit_tensor *tensor, moebit_tensor shape, moebit_error *error)
{
    char name[32];
    snprintf(name, sizeof name, "%s%s", s->parts.name, suffix);
    *tensor = shape;
    return moebit_present(tensor) ? moebit_file_add(job->file, name, tensor, error) : MOEBIT_OK;
}

/* The tensor appears with the first expert that has a bias, and is zero for the others. */
static moebit_status add_bias(const moebit_import *job, const stack *s, int32_t index, int band,
                              const moebit_linear *linear, moebit_error *error)
{
    int64_t rows = s->plain.shape[1];
    if (!moebit_present(s->bias))
        MOEBIT_PROPAGATE(add(job, s, "_bias", s->bias,
                             moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, s->plain.shape[0], rows),
                             error));
    float *bias = (float *)s->bias->data + index * rows + band * (rows / s->parts.count);
    moebit_tensor column = moebit_tensor_2d(bias, MOEBIT_DTYPE_F32, linear->rows, 1);
    moebit_linear_copy(linear, MOEBIT_ROLE_BIAS, 1, MOEBIT_WHOLE, &column);
    if (!isfinite(moebit_largest_magnitude(bias, linear->rows)))
        return moebit_error_set(error, MOEBIT_INVALID, "%s holds a NaN or an infinity",
                                linear->grids[MOEBIT_ROLE_BIAS].entry->name);
    return MOEBIT_OK;
}

static moebit_status add_stack(const moebit_import *job, const stack *s, moebit_error *error)
{
    moebit_format format = job->about.format;
    int64_t experts = s->plain.shape[0];
    MOEBIT_PROPAGATE(add(job, s, "", s->data, moebit_data_shape(format, s->plain), error));
    MOEBIT_PROPAGATE(
        add(job, s, "_scale", s->scale, moebit_weight_scale_shape(format, s->plain), error));
    if (moebit_has_global_scale(format))
        MOEBIT_PROPAGATE(add(job, s, "_global_scale", s->global_scale,
                             s->parts.first == MOEBIT_PART_DOWN
                                 ? moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, experts)
                                 : moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, experts, 2),
                             error));
    for (int32_t index = 0; index < experts; index++) {
        const moebit_linear *parts =
            job->layer.experts[moebit_layer_expert(&job->layer, index)].parts + s->parts.first;
        bool keeps = true;
        for (int i = 0; i < s->parts.count; i++) {
            keeps &= moebit_linear_is(&parts[i], format);
            if (moebit_linear_has(&parts[i], MOEBIT_ROLE_BIAS))
                MOEBIT_PROPAGATE(add_bias(job, s, index, i, &parts[i], error));
        }
        MOEBIT_PROPAGATE((keeps ? keep : convert)(job, s, index, parts, error));
    }
    return MOEBIT_OK;
}

moebit_status moebit_import_experts(moebit_import *job, moebit_error *error)
{
    moebit_weights_args *a = &job->weights;
    int64_t experts = job->layer.local + job->layer.shared;
    int64_t hidden = job->about.hidden_size, width = job->about.intermediate_size;
    moebit_gemm_parts first = moebit_parts_of_gemm(&job->layer, 0);
    const stack stacks[] = {
        {first, moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, first.count * width, hidden),
         &a->w13, &a->w13_scale, &a->w13_global_scale, &a->w13_bias},
        {moebit_parts_of_gemm(&job->layer, 1),
         moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, hidden, width), &a->w2, &a->w2_scale,
         &a->w2_global_scale, &a->w2_bias},
    };
    MOEBIT_PROPAGATE(add_stack(job, &stacks[0], error));
    return add_stack(job, &stacks[1], error);
}

static moebit_status add_vector(const moebit_import *job, const char *name,
                                const moebit_entry *entry, moebit_tensor *tensor,
                                moebit_error *error)
{
    if (!entry)
        return MOEBIT_OK;
    *tensor = moebit_tensor_1d(NULL, entry->dtype, job->layer.routed);
    MOEBIT_PROPAGATE(moebit_file_add(job->file, name, tensor, error));
    memcpy(tensor->data, entry->data, entry->bytes);
    return MOEBIT_OK;
}

/* A router keeps its float type, or is decoded to F32. A layer without one gets zeros. */
moebit_status moebit_import_router(moebit_import *job, moebit_error *error)
{
    const moebit_linear *router = &job->layer.router;
    moebit_route_args *route = &job->route;
    bool plain = router->rows && !moebit_is_quantized(router->format);
    *route = job->layer.model.route;
    if (router->format != MOEBIT_FORMAT_BF16)
        route->logits_dtype = MOEBIT_PRECISION_F32;
    route->gate_weight =
        moebit_tensor_2d(NULL, plain ? router->grids[MOEBIT_ROLE_WEIGHT].dtype : MOEBIT_DTYPE_F32,
                         job->layer.routed, job->about.hidden_size);
    MOEBIT_PROPAGATE(moebit_file_add(job->file, "gate_weight", &route->gate_weight, error));
    if (plain)
        moebit_linear_copy(router, MOEBIT_ROLE_WEIGHT, 1, 1, &route->gate_weight);
    else if (router->rows)
        MOEBIT_PROPAGATE(moebit_linear_decode(job->context, router, &route->gate_weight, error));
    MOEBIT_PROPAGATE(add_vector(job, "gate_bias", router->grids[MOEBIT_ROLE_BIAS].entry,
                                &route->gate_bias, error));
    return add_vector(job, "routing_bias", job->layer.routing_bias, &route->routing_bias, error);
}
