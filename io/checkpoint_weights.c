/* From stored matrices to a case's tensors, one expert at a time. */
#include "io/checkpoint_import.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* One GEMM's weights for all experts. */
typedef struct stack {
    const char *name;
    int parts; /* projections, one above the other */
    int64_t rows, cols;
    moebit_tensor *data, *scale, *global_scale, *bias;
} stack;

typedef struct writer {
    moebit_context *context;
    const moebit_layer *layer;
    moebit_file *file;
    moebit_format format;
    moebit_numerics numerics;
    void *stored; /* room for one projection */
    float *wide;  /* and for one expert's gate and up */
} writer;

moebit_status moebit_import_status(const moebit_context *context, moebit_status status,
                                   moebit_error *error)
{
    return status == MOEBIT_OK ? MOEBIT_OK
                               : moebit_error_set(error, status, "%s", moebit_last_error(context));
}

moebit_status moebit_convert(moebit_context *context, moebit_tensor from, moebit_tensor to,
                             moebit_error *error)
{
    moebit_dequantize_args args;
    moebit_dequantize_defaults(&args, sizeof args);
    args.format = from.dtype == MOEBIT_DTYPE_BF16  ? MOEBIT_FORMAT_BF16
                  : from.dtype == MOEBIT_DTYPE_F16 ? MOEBIT_FORMAT_FP16
                                                   : MOEBIT_FORMAT_FP32;
    args.data = from;
    args.y = to;
    return moebit_import_status(context, moebit_dequantize(context, &args), error);
}

float moebit_largest_magnitude(const float *values, int64_t count)
{
    float largest = 0;
    for (int64_t i = 0; i < count && isfinite(largest); i++)
        if (!(fabsf(values[i]) <= largest))
            largest = fabsf(values[i]);
    return largest;
}

float moebit_fitting_scale(moebit_format format, float largest)
{
    float scale = largest / (format == MOEBIT_FORMAT_NVFP4 ? 6.0f * 448 : 448);
    return scale == 0 ? 1 : fmaxf(scale, FLT_MIN);
}

static moebit_status widen(const writer *w, const moebit_stored_matrix *matrix, float *to,
                           moebit_error *error)
{
    moebit_stored_matrix_copy(matrix, w->stored);
    MOEBIT_PROPAGATE(moebit_convert(
        w->context, moebit_tensor_2d(w->stored, matrix->entry->dtype, matrix->rows, matrix->cols),
        moebit_tensor_2d(to, MOEBIT_DTYPE_F32, matrix->rows, matrix->cols), error));
    if (!isfinite(moebit_largest_magnitude(to, matrix->rows * matrix->cols)))
        return moebit_error_set(error, MOEBIT_INVALID, "%s holds a NaN or an infinity",
                                matrix->entry->name);
    return MOEBIT_OK;
}

static moebit_tensor matrix_of(const moebit_tensor *tensor, int64_t expert)
{
    if (!tensor->dtype)
        return *tensor;
    int64_t rows = tensor->shape[1], cols = tensor->shape[2];
    size_t offset = (size_t)(expert * rows * cols) * moebit_dtype_size(tensor->dtype);
    return moebit_tensor_2d((char *)tensor->data + offset, tensor->dtype, rows, cols);
}

/* Gate and up get one global scale, since several kernels have only one. */
static moebit_status quantize(const writer *w, const stack *s, int32_t expert, moebit_error *error)
{
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.numerics = &w->numerics;
    args.format = w->format;
    args.block_rows = w->format == MOEBIT_FORMAT_FP8_BLOCK ? 128 : 1;
    args.x = moebit_tensor_2d(w->wide, MOEBIT_DTYPE_F32, s->rows, s->cols);
    args.data = matrix_of(s->data, expert);
    args.scale = matrix_of(s->scale, expert);
    float global_scale = 1, reported = 1;
    if (s->global_scale->dtype) {
        global_scale =
            moebit_fitting_scale(w->format, moebit_largest_magnitude(w->wide, s->rows * s->cols));
        int64_t copies = s->global_scale->rank;
        for (int64_t i = 0; i < copies; i++)
            ((float *)s->global_scale->data)[expert * copies + i] = global_scale;
        args.global_decode_scale = moebit_tensor_1d(&global_scale, MOEBIT_DTYPE_F32, 1);
    }
    if (w->format == MOEBIT_FORMAT_FP8_TENSOR)
        args.scale = moebit_tensor_1d(&reported, MOEBIT_DTYPE_F32, 1);
    return moebit_import_status(w->context, moebit_quantize(w->context, &args), error);
}

static moebit_status add(const writer *w, const stack *s, const char *suffix, moebit_tensor *tensor,
                         moebit_tensor shape, moebit_error *error)
{
    char name[32];
    snprintf(name, sizeof name, "%s%s", s->name, suffix);
    *tensor = shape;
    return moebit_file_add(w->file, name, tensor, error);
}

static moebit_status add_stack(const writer *w, const stack *s, bool two_scales,
                               moebit_error *error)
{
    const moebit_format_traits *traits = moebit_format_describe(w->format);
    int64_t experts = w->layer->routed + w->layer->shared;
    MOEBIT_PROPAGATE(add(
        w, s, "", s->data,
        moebit_tensor_3d(NULL, traits->dtype, experts, s->rows, s->cols / traits->packing), error));
    if (traits->block) {
        int64_t rows = w->format == MOEBIT_FORMAT_FP8_BLOCK ? s->rows / 128 : s->rows;
        MOEBIT_PROPAGATE(
            add(w, s, "_scale", s->scale,
                moebit_tensor_3d(NULL, traits->scale_dtype, experts, rows, s->cols / traits->block),
                error));
    }
    if (w->format != MOEBIT_FORMAT_NVFP4 && w->format != MOEBIT_FORMAT_FP8_TENSOR)
        return MOEBIT_OK;
    return add(w, s, "_global_scale", s->global_scale,
               two_scales ? moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, experts, 2)
                          : moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, experts),
               error);
}

/* The bias tensor appears with the first expert that has one, and is zero for the others. */
static moebit_status add_expert(const writer *w, const stack *s, int32_t expert,
                                const moebit_projection *parts, moebit_error *error)
{
    int64_t experts = w->layer->routed + w->layer->shared, height = s->rows / s->parts;
    for (int part = 0; part < s->parts; part++) {
        MOEBIT_PROPAGATE(widen(w, &parts[part].weight, w->wide + part * height * s->cols, error));
        if (!parts[part].bias.entry)
            continue;
        if (!s->bias->dtype)
            MOEBIT_PROPAGATE(add(w, s, "_bias", s->bias,
                                 moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, experts, s->rows),
                                 error));
        float *bias = (float *)s->bias->data + expert * s->rows + part * height;
        MOEBIT_PROPAGATE(widen(w, &parts[part].bias, bias, error));
    }
    return quantize(w, s, expert, error);
}

static moebit_status add_experts(const writer *w, moebit_weights_args *a, moebit_error *error)
{
    const moebit_layer *layer = w->layer;
    int halves = layer->experts[0].gate.weight.entry ? 2 : 1;
    const stack w13 = {"w13",   halves,        halves * layer->intermediate, layer->hidden,
                       &a->w13, &a->w13_scale, &a->w13_global_scale,         &a->w13_bias};
    const stack w2 = {"w2",
                      1,
                      layer->hidden,
                      layer->intermediate,
                      &a->w2,
                      &a->w2_scale,
                      &a->w2_global_scale,
                      &a->w2_bias};
    MOEBIT_PROPAGATE(add_stack(w, &w13, true, error));
    MOEBIT_PROPAGATE(add_stack(w, &w2, false, error));
    for (int32_t e = 0; e < layer->routed + layer->shared; e++) {
        const moebit_stored_expert *expert = &layer->experts[e];
        const moebit_projection gate_up[] = {expert->gate, expert->up};
        MOEBIT_PROPAGATE(add_expert(w, &w13, e, &gate_up[2 - halves], error));
        MOEBIT_PROPAGATE(add_expert(w, &w2, e, &expert->down, error));
    }
    return MOEBIT_OK;
}

/* The quantizers that published checkpoints come from, where `exact` has another. */
static moebit_recipe usual_recipe(moebit_format format)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return MOEBIT_RECIPE_MODELOPT;
    return format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_RECIPE_DEEPGEMM : 0;
}

moebit_status moebit_import_experts(moebit_context *context, const moebit_layer *layer,
                                    moebit_recipe recipe, moebit_file *file,
                                    moebit_weights_args *weights, moebit_error *error)
{
    size_t bytes = (size_t)(layer->hidden * layer->intermediate) * sizeof(float);
    writer w = {context, layer, file, weights->format, {0}, malloc(bytes), malloc(2 * bytes)};
    moebit_numerics_defaults(&w.numerics, sizeof w.numerics);
    w.numerics.recipe = recipe ? recipe : usual_recipe(w.format);
    moebit_status status =
        w.stored && w.wide ? add_experts(&w, weights, error) : moebit_error_memory(error);
    free(w.stored);
    free(w.wide);
    return status;
}

/* Unquantized, in the type that it is stored in. */
static moebit_status add_as_stored(moebit_file *file, const char *name,
                                   const moebit_stored_matrix *matrix, moebit_tensor *tensor,
                                   moebit_error *error)
{
    const moebit_entry *entry = matrix->entry;
    if (!entry)
        return MOEBIT_OK;
    *tensor = entry->rank == 1 ? moebit_tensor_1d(NULL, entry->dtype, matrix->cols)
                               : moebit_tensor_2d(NULL, entry->dtype, matrix->rows, matrix->cols);
    MOEBIT_PROPAGATE(moebit_file_add(file, name, tensor, error));
    moebit_stored_matrix_copy(matrix, tensor->data);
    return MOEBIT_OK;
}

moebit_status moebit_import_router(const moebit_layer *layer, moebit_file *file,
                                   moebit_route_args *route, moebit_error *error)
{
    *route = layer->model.route;
    if (layer->router.weight.entry->dtype != MOEBIT_DTYPE_BF16)
        route->logits_dtype = MOEBIT_PRECISION_F32;
    MOEBIT_PROPAGATE(
        add_as_stored(file, "gate_weight", &layer->router.weight, &route->gate_weight, error));
    MOEBIT_PROPAGATE(
        add_as_stored(file, "gate_bias", &layer->router.bias, &route->gate_bias, error));
    return add_as_stored(file, "routing_bias", &layer->routing_bias, &route->routing_bias, error);
}
