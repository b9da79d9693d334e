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
    float *values; /* room for one expert's, once one is converted */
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
                              moebit_tensor values, float largest, moebit_error *error)
{
    moebit_format format = job->format;
    moebit_numerics numerics;
    moebit_numerics_defaults(&numerics, sizeof numerics);
    numerics.recipe = job->options.recipe ? job->options.recipe : usual_recipe(format);
    numerics.scale_type = format == MOEBIT_FORMAT_FP8_BLOCK ? job->input.scale_type : 0;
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
        global = moebit_fitting_scale(format, largest);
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

static moebit_status convert(const moebit_import *job, stack *s, int32_t index,
                             const moebit_linear *parts, moebit_error *error)
{
    moebit_tensor values = s->plain;
    values.shape[0] = 1;
    if (!s->values && !(s->values = calloc((size_t)moebit_count_elements(&values), sizeof(float))))
        return moebit_error_memory(error);
    values.data = s->values;
    float largest[2] = {0};
    for (int i = 0; i < s->parts.count; i++) {
        moebit_tensor band = moebit_band_of(&values, 0, i, s->parts.count);
        MOEBIT_PROPAGATE(moebit_linear_decode(job->context, &parts[i], &band, &largest[i], error));
    }
    return quantize(job, s, index, moebit_band_of(&values, 0, 0, 1), fmaxf(largest[0], largest[1]),
                    error);
}

static moebit_status keep(const moebit_import *job, const stack *s, int32_t index,
                          const moebit_linear *parts, moebit_error *error)
{
    for (int i = 0; i < s->parts.count; i++) {
        moebit_tensor data = moebit_band_of(s->data, index, i, s->parts.count);
        moebit_tensor scale = moebit_band_of(s->scale, index, i, s->parts.count);
        moebit_linear_store(&parts[i], job->format, &data, &scale);
    }
    int64_t copies = s->global_scale->rank; /* absent, [E] or [E, 2] */
    for (int64_t i = 0; i < copies; i++)
        MOEBIT_PROPAGATE(moebit_usable_scale(
            &parts[i ? s->parts.count - 1 : 0], MOEBIT_ROLE_GLOBAL_SCALE, job->encodes,
            (float *)s->global_scale->data + index * copies + i, error));
    return MOEBIT_OK;
}

moebit_status moebit_import_add(const moebit_import *job, const char *stem, const char *suffix,
                                moebit_tensor *tensor, moebit_error *error)
{
    char name[64];
    snprintf(name, sizeof name, "%s%s%s", job->prefix, stem, suffix);
    return moebit_file_add(job->file, name, tensor, error);
}

/* An absent shape adds nothing. */
static moebit_status add(const moebit_import *job, const stack *s, const char *suffix,
                         moebit_tensor *tensor, moebit_tensor shape, moebit_error *error)
{
    *tensor = shape;
    return moebit_present(tensor) ? moebit_import_add(job, s->parts.name, suffix, tensor, error)
                                  : MOEBIT_OK;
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

static moebit_status add_stack(const moebit_import *job, stack *s, moebit_error *error)
{
    moebit_format format = job->format;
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
        MOEBIT_PROPAGATE(keeps ? keep(job, s, index, parts, error)
                               : convert(job, s, index, parts, error));
    }
    return MOEBIT_OK;
}

moebit_status moebit_import_experts(moebit_import *job, moebit_error *error)
{
    moebit_weights_args *a = &job->weights;
    int64_t experts = job->layer.local + job->layer.shared;
    int64_t hidden = job->hidden, width = job->intermediate;
    moebit_gemm_parts first = moebit_parts_of_gemm(&job->layer, 0);
    stack stacks[] = {
        {first, moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, first.count * width, hidden),
         &a->w13, &a->w13_scale, &a->w13_global_scale, &a->w13_bias, NULL},
        {moebit_parts_of_gemm(&job->layer, 1),
         moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, hidden, width), &a->w2, &a->w2_scale,
         &a->w2_global_scale, &a->w2_bias, NULL},
    };
    moebit_status status = MOEBIT_OK;
    for (int gemm = 0; gemm < 2 && status == MOEBIT_OK; gemm++) {
        status = add_stack(job, &stacks[gemm], error);
        free(stacks[gemm].values);
    }
    return status;
}
