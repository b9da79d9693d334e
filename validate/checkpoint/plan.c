/* The formats and sizes that a layer is imported with. */
#include "validate/checkpoint/import.h"

#include "common/runtime/sized.h"
#include "validate/case/elements.h"
#include "validate/generate/shapes.h"

#include <inttypes.h>
#include <stdio.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

static const char *name_of(moebit_format format)
{
    return moebit_choice_name("format", (int)format);
}

void moebit_checkpoint_defaults(moebit_checkpoint_options *options, size_t size)
{
    moebit_checkpoint_options defaults = {.layer = MOEBIT_ANY_LAYER};
    moebit_sized_write(options, size, &defaults, sizeof defaults);
}

moebit_status moebit_checkpoint_adopt(const moebit_checkpoint_options *given,
                                      moebit_checkpoint_options *options, moebit_error *error)
{
    moebit_checkpoint_defaults(options, sizeof *options);
    return moebit_sized_read(options, sizeof *options, given, error);
}

moebit_status moebit_expect_host(const moebit_context *context, moebit_error *error)
{
    if (!context)
        return invalid("there is no context");
    return moebit_context_settings(context)->backend == MOEBIT_BACKEND_CUDA
               ? moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                  "checkpoints are read with the backends cpu and ref")
               : MOEBIT_OK;
}

static bool has_input_scales(const moebit_stored_layer *layer, int gemm)
{
    moebit_gemm_parts parts = moebit_parts_of_gemm(layer, gemm);
    for (int32_t e = 0; e < layer->routed + layer->shared; e++)
        for (int i = 0; i < parts.count; i++)
            if (moebit_linear_has(&layer->experts[e].parts[parts.first + i],
                                  MOEBIT_ROLE_INPUT_SCALE))
                return true;
    return false;
}

moebit_format moebit_native_act_format(const moebit_stored_layer *layer,
                                       const moebit_linear *linear)
{
    if (linear->act_format || !moebit_is_quantized(linear->format))
        return linear->act_format ? linear->act_format : MOEBIT_FORMAT_BF16;
    bool nvfp4 = linear->format == MOEBIT_FORMAT_NVFP4;
    if (has_input_scales(layer, 0))
        return nvfp4 ? MOEBIT_FORMAT_NVFP4 : MOEBIT_FORMAT_FP8_TENSOR;
    if (linear->format == MOEBIT_FORMAT_FP8_TENSOR)
        return MOEBIT_FORMAT_FP8_TOKEN;
    return nvfp4 ? MOEBIT_FORMAT_BF16 : moebit_usual_act_format(linear->format);
}

static const char *tensor_name(const moebit_linear *linear)
{
    return linear->grids[MOEBIT_ROLE_WEIGHT].entry->name;
}

/* Without a format from the caller, no weight may change its value. */
static moebit_status expect_alike(const moebit_linear *first, const moebit_linear *other,
                                  bool shared, moebit_error *error)
{
    if (!moebit_is_quantized(first->format) && !moebit_is_quantized(other->format))
        return MOEBIT_OK;
    if (first->format != other->format)
        return moebit_error_set(
            error, MOEBIT_UNSUPPORTED,
            "%.300s is %s and %.300s is %s, but a layer has one format; %s"
            "name the format to convert to",
            tensor_name(first), name_of(first->format), tensor_name(other), name_of(other->format),
            shared ? "import them apart, with routed-only and shared-only, or " : "");
    if (!moebit_linear_is(other, other->format))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "the scales of %s do not fall on the blocks of %s; name the format "
                                "to convert to",
                                tensor_name(other), name_of(other->format));
    return MOEBIT_OK;
}

/* `*kept` is a quantized module that keeps its bytes, or NULL if none does. */
static moebit_status settle_format(moebit_import *job, const moebit_linear **kept,
                                   moebit_error *error)
{
    const moebit_stored_layer *layer = &job->layer;
    const moebit_linear *first = &layer->experts[layer->first_local].parts[MOEBIT_PART_UP];
    moebit_format own = moebit_is_quantized(first->format) ? first->format : MOEBIT_FORMAT_BF16;
    job->about.stored_format = first->format;
    job->about.format = job->options.format ? job->options.format : own;
    *kept = NULL;
    for (int32_t i = 0; i < layer->local + layer->shared; i++) {
        for (int part = layer->first_part; part < MOEBIT_PART_COUNT; part++) {
            const moebit_linear *linear =
                &layer->experts[moebit_layer_expert(layer, i)].parts[part];
            if (!job->options.format)
                MOEBIT_PROPAGATE(expect_alike(first, linear, i >= layer->local, error));
            if (!*kept && moebit_is_quantized(linear->format) &&
                moebit_linear_is(linear, job->about.format))
                *kept = linear;
        }
    }
    if (job->options.recipe && *kept)
        return invalid("the weights are %s already, so no recipe applies",
                       name_of(job->about.format));
    return MOEBIT_OK;
}

static moebit_status check_sizes(const moebit_checkpoint_layer *about, moebit_format format,
                                 moebit_layer_use use, moebit_error *error)
{
    if (!(moebit_layer_use_of(format) & use))
        return invalid("a layer cannot be %s; choose %s", name_of(format),
                       moebit_list_formats(use).text);
    int32_t block = moebit_format_describe(format)->block;
    if (block && (about->hidden_size % block || about->intermediate_size % block))
        return invalid("the hidden and intermediate sizes (%" PRId64 ", %" PRId64
                       ") must be multiples of %" PRId32 " for %s",
                       about->hidden_size, about->intermediate_size, block, name_of(format));
    return MOEBIT_OK;
}

static moebit_status settle_formats(moebit_import *job, moebit_error *error)
{
    const moebit_stored_layer *layer = &job->layer;
    moebit_checkpoint_layer *about = &job->about;
    const moebit_linear *kept = NULL;
    MOEBIT_PROPAGATE(settle_format(job, &kept, error));
    moebit_format native = moebit_native_act_format(
        layer, kept ? kept : &layer->experts[layer->first_local].parts[MOEBIT_PART_UP]);
    about->act_format = kept ? native : moebit_usual_act_format(about->format);
    if (job->options.act_format)
        about->act_format = job->options.act_format;
    else if (job->options.per_token_scale)
        about->act_format = MOEBIT_FORMAT_NVFP4;
    if (job->options.per_token_scale && about->act_format != MOEBIT_FORMAT_NVFP4)
        return invalid("per_token_scale needs nvfp4 activations, not %s",
                       name_of(about->act_format));

    bool fixed = moebit_has_input_scales(about->act_format, job->options.per_token_scale);
    job->encodes = kept && kept->encodes;
    job->copies_input_scales = fixed && about->act_format == native && has_input_scales(layer, 0) &&
                               has_input_scales(layer, 1);
    about->needs_calibration = fixed && !job->copies_input_scales;

    int64_t unit = kept && about->format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_FP8_BLOCK_EXTENT : 1;
    about->hidden_size = moebit_whole_parts(layer->hidden, unit);
    about->intermediate_size = moebit_whole_parts(layer->intermediate, unit);
    MOEBIT_PROPAGATE(check_sizes(about, about->format, MOEBIT_USE_WEIGHTS, error));
    return check_sizes(about, about->act_format, MOEBIT_USE_TOKENS, error);
}

moebit_status moebit_import_plan(moebit_checkpoint *checkpoint,
                                 const moebit_checkpoint_options *options, moebit_import *job,
                                 moebit_error *error)
{
    *job = (moebit_import){0};
    MOEBIT_PROPAGATE(moebit_checkpoint_adopt(options, &job->options, error));
    const moebit_stored_layer *layer = &job->layer;
    MOEBIT_PROPAGATE(moebit_layer_read(checkpoint, &job->options, &job->layer, error));
    job->about = (moebit_checkpoint_layer){
        .layer = layer->block.layer,
        .model_type = layer->model.type,
        .stored_hidden_size = layer->hidden,
        .stored_intermediate_size = layer->intermediate,
        .num_experts = layer->routed,
        .num_local_experts = layer->local,
        .num_shared_experts = layer->shared,
        .top_k = layer->model.route.top_k,
    };
    snprintf(job->about.block, sizeof job->about.block, "%s", layer->block.start);
    return settle_formats(job, error);
}

moebit_status moebit_checkpoint_describe(moebit_checkpoint *checkpoint,
                                         const moebit_checkpoint_options *options,
                                         moebit_checkpoint_layer *layer, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_sized_check(layer, sizeof *layer, error));
    moebit_import job;
    moebit_status status = moebit_import_plan(checkpoint, options, &job, error);
    if (status == MOEBIT_OK)
        moebit_sized_write(layer, layer->size, &job.about, sizeof job.about);
    moebit_layer_free(&job.layer);
    return status;
}
