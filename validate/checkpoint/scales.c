/* A checkpoint's global and input scales, in either direction. */
#include "validate/checkpoint/import.h"

#include <float.h>
#include <math.h>

float moebit_fitting_scale(moebit_format format, float largest)
{
    float scale = largest / (format == MOEBIT_FORMAT_NVFP4 ? 6.0f * 448 : 448);
    return scale == 0 ? 1 : fmaxf(scale, FLT_MIN);
}

static bool is_encode(const moebit_linear *linear, moebit_role role)
{
    return role == MOEBIT_ROLE_INPUT_SCALE ? linear->input_encodes : linear->encodes;
}

float moebit_stored_scale(const moebit_linear *linear, moebit_role role, bool as_encode)
{
    float stored = moebit_linear_has(linear, role) ? moebit_linear_value(linear, role, 0, 0) : 0;
    return stored == 0 || is_encode(linear, role) == as_encode ? stored : 1 / stored;
}

moebit_status moebit_usable_scale(const moebit_linear *linear, moebit_role role, bool as_encode,
                                  float *scale, moebit_error *error)
{
    *scale = moebit_stored_scale(linear, role, as_encode);
    bool allowed = role == MOEBIT_ROLE_INPUT_SCALE ? *scale >= 0
                                                   : *scale > 0 || !(as_encode || linear->encodes);
    if (isfinite(*scale) && allowed)
        return MOEBIT_OK;
    return moebit_error_set(
        error, MOEBIT_INVALID,
        "%s is %g, with which no layer can run; `moebit lint` lists such scales",
        linear->grids[role].entry->name, moebit_linear_value(linear, role, 0, 0));
}

float moebit_widest_input_scale(const moebit_stored_expert *experts, int32_t count,
                                moebit_gemm_parts parts, bool as_encode)
{
    float widest = 0;
    for (int32_t e = 0; e < count; e++) {
        for (int i = 0; i < parts.count; i++) {
            float scale = moebit_stored_scale(&experts[e].parts[parts.first + i],
                                              MOEBIT_ROLE_INPUT_SCALE, as_encode);
            if (scale > 0 && isfinite(scale) && (widest == 0 || (scale < widest) == as_encode))
                widest = scale;
        }
    }
    return widest;
}

/* An expert that calibration never reached has no scale, or 0. It gets the widest of the others in
 * the case, which leaves their maximum as it is. */
static moebit_status add_input_scales(moebit_import *job, int gemm, moebit_tensor *scales,
                                      moebit_error *error)
{
    const moebit_stored_layer *layer = &job->layer;
    moebit_gemm_parts parts = moebit_parts_of_gemm(layer, gemm);
    int32_t all = layer->routed + layer->shared + layer->shared_elsewhere;
    float widest = moebit_widest_input_scale(layer->experts, all, parts, job->encodes);
    float nearby = moebit_widest_input_scale(layer->experts + layer->first_local, layer->local,
                                             parts, job->encodes);
    if (widest == 0)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "no expert has a usable scale for %s%s_input_scale", job->prefix,
                                parts.name);
    bool single = job->options.widest_input_scales;
    int32_t experts = layer->local + layer->shared, width = gemm == 0 ? 2 : 1;
    *scales = single || gemm ? moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, single ? 1 : experts)
                             : moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, experts, width);
    MOEBIT_PROPAGATE(moebit_import_add(job, parts.name, "_input_scale", scales, error));
    float *values = scales->data;
    values[0] = widest;
    for (int32_t i = 0; i < experts * width && !single; i++) {
        const moebit_stored_expert *expert = &layer->experts[moebit_layer_expert(layer, i / width)];
        MOEBIT_PROPAGATE(moebit_usable_scale(&expert->parts[parts.first + i % parts.count],
                                             MOEBIT_ROLE_INPUT_SCALE, job->encodes, &values[i],
                                             error));
        if (values[i] == 0)
            values[i] = nearby ? nearby : widest;
    }
    return MOEBIT_OK;
}

moebit_status moebit_import_input_scales(moebit_import *job, moebit_error *error)
{
    MOEBIT_PROPAGATE(add_input_scales(job, 0, &job->weights.w13_input_scale, error));
    return add_input_scales(job, 1, &job->weights.w2_input_scale, error);
}
