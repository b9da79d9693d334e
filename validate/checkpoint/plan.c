/* The formats and sizes that a layer is imported with. */
#include "validate/checkpoint/import.h"

#include "common/numerics/bits.h"
#include "common/runtime/sized.h"
#include "io/checkpoint/scheme.h"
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
    if (linear->input.format || !moebit_is_quantized(linear->format))
        return linear->input.format ? linear->input.format : MOEBIT_FORMAT_BF16;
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
                                  moebit_error *error)
{
    if (!moebit_is_quantized(first->format) && !moebit_is_quantized(other->format))
        return MOEBIT_OK;
    if (first->format != other->format)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%.300s is %s and %.300s is %s, but experts have one format; name "
                                "the format to convert to",
                                tensor_name(first), name_of(first->format), tensor_name(other),
                                name_of(other->format));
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
    job->stored_format = first->format;
    job->format = job->options.format ? job->options.format : own;
    *kept = NULL;
    for (int32_t i = 0; i < layer->local + layer->shared; i++) {
        for (int part = layer->first_part; part < MOEBIT_PART_COUNT; part++) {
            const moebit_linear *linear =
                &layer->experts[moebit_layer_expert(layer, i)].parts[part];
            if (!job->options.format)
                MOEBIT_PROPAGATE(expect_alike(first, linear, error));
            if (!*kept && moebit_is_quantized(linear->format) &&
                moebit_linear_is(linear, job->format))
                *kept = linear;
        }
    }
    if (job->options.recipe && *kept && !*job->prefix)
        return invalid("the weights are %s already, so no recipe applies", name_of(job->format));
    if (job->options.recipe && job->format == MOEBIT_FORMAT_BF16 && !*job->prefix)
        return invalid("no recipe applies to bf16; give the format to quantize to");
    return MOEBIT_OK;
}

static moebit_status check_sizes(const moebit_import *job, moebit_format format,
                                 moebit_layer_use use, moebit_error *error)
{
    if (!(moebit_layer_use_of(format) & use))
        return invalid("a layer cannot be %s; choose %s", name_of(format),
                       moebit_list_formats(use).text);
    int32_t block = moebit_format_describe(format)->block;
    if (block && (job->hidden % block || job->intermediate % block))
        return invalid("the hidden and %sintermediate sizes (%" PRId64 ", %" PRId64
                       ") must be multiples of %" PRId32 " for %s",
                       job->prefix, job->hidden, job->intermediate, block, name_of(format));
    return MOEBIT_OK;
}

static bool lacks_an_input_scale(const moebit_stored_layer *layer)
{
    for (int32_t e = 0; e < layer->routed + layer->shared; e++)
        for (int part = layer->first_part; part < MOEBIT_PART_COUNT; part++)
            if (!moebit_linear_has(&layer->experts[e].parts[part], MOEBIT_ROLE_INPUT_SCALE))
                return true;
    return false;
}

/* The caller's choice of activations is for the routed experts and weights of their format. BF16
 * suits any. */
static moebit_status settle_formats(const moebit_checkpoint *checkpoint, moebit_import *job,
                                    const moebit_import *routed, moebit_error *error)
{
    const moebit_stored_layer *layer = &job->layer;
    moebit_checkpoint_options *options = &job->options;
    const moebit_linear *kept = NULL;
    MOEBIT_PROPAGATE(settle_format(job, &kept, error));
    if (job->format != routed->format && options->act_format != MOEBIT_FORMAT_BF16) {
        options->act_format = MOEBIT_FORMAT_NONE;
        options->per_token_scale = false;
    }
    const moebit_linear *model =
        kept ? kept : &layer->experts[layer->first_local].parts[MOEBIT_PART_UP];
    moebit_format native = moebit_native_act_format(layer, model);
    moebit_format format = kept ? native : moebit_usual_act_format(job->format);
    if (options->act_format || options->per_token_scale)
        format = options->act_format ? options->act_format : MOEBIT_FORMAT_NVFP4;
    if (options->per_token_scale && format != MOEBIT_FORMAT_NVFP4)
        return invalid("per_token_scale needs nvfp4 activations, not %s", name_of(format));
    job->input =
        (moebit_input_scheme){format, format == native ? model->input.recipe : 0,
                              format == MOEBIT_FORMAT_FP8_BLOCK ? model->input.scale_type : 0};

    bool fixed = moebit_has_input_scales(format, options->per_token_scale);
    if (fixed && format == native && lacks_an_input_scale(layer))
        MOEBIT_PROPAGATE(moebit_checkpoint_expect_whole(checkpoint, error));
    job->encodes = kept && kept->encodes;
    job->copies_input_scales =
        fixed && format == native && has_input_scales(layer, 0) && has_input_scales(layer, 1);
    job->needs_calibration = fixed && !job->copies_input_scales;

    int64_t unit = kept && job->format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_FP8_BLOCK_EXTENT : 1;
    job->hidden = moebit_whole_parts(layer->hidden, unit);
    job->intermediate = moebit_whole_parts(layer->intermediate, unit);
    return MOEBIT_OK;
}

/* Like the router, the projections are never quantized here, and so never calibrated. */
static moebit_status plan_latent(const moebit_checkpoint *checkpoint, moebit_layer_import *all,
                                 moebit_error *error)
{
    moebit_import *job = &all->latent;
    *job = (moebit_import){"latent_", all->routed.options,
                           .layer = moebit_layer_of_latent(&all->routed.layer)};
    const moebit_linear *parts = job->layer.experts->parts;
    bool alike = parts[MOEBIT_PART_UP].format == parts[MOEBIT_PART_DOWN].format;
    if (job->options.format && (job->options.format == MOEBIT_FORMAT_BF16 || !alike))
        job->options.format = MOEBIT_FORMAT_BF16;
    else
        job->options.format = MOEBIT_FORMAT_NONE;
    MOEBIT_PROPAGATE(settle_formats(checkpoint, job, &all->routed, error));
    if (job->needs_calibration)
        job->input = (moebit_input_scheme){.format = MOEBIT_FORMAT_BF16};
    job->needs_calibration = false;
    return MOEBIT_OK;
}

/* Sets that meet in one space are padded alike. A norm would count the padding. */
static moebit_status settle_sizes(moebit_layer_import *all, moebit_error *error)
{
    moebit_import *routed = &all->routed, *outer = all->latent.format ? &all->latent : routed;
    const moebit_stored_layer *layer = &routed->layer;
    outer->hidden = all->shared.hidden = moebit_most(outer->hidden, all->shared.hidden);
    if (all->latent.format)
        routed->hidden = outer->intermediate = moebit_most(routed->hidden, outer->intermediate);
    for (int i = 0; i < MOEBIT_VECTOR_COUNT; i++)
        if (layer->vectors[i] && i != MOEBIT_VECTOR_ROUTING_BIAS &&
            i != MOEBIT_VECTOR_PER_EXPERT_SCALE &&
            (outer->hidden != layer->token_size || routed->hidden != layer->hidden))
            return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                    "the norm %s cannot take rows that are padded to whole blocks; "
                                    "name the format to convert to",
                                    layer->vectors[i]->name);
    const moebit_import *const sets[] = {routed, &all->shared, &all->latent};
    for (int i = 0; i < 3; i++) {
        if (!sets[i]->format)
            continue;
        MOEBIT_PROPAGATE(check_sizes(sets[i], sets[i]->format, MOEBIT_USE_WEIGHTS, error));
        MOEBIT_PROPAGATE(check_sizes(sets[i], sets[i]->input.format, MOEBIT_USE_TOKENS, error));
    }
    return MOEBIT_OK;
}

static void describe(moebit_layer_import *all)
{
    const moebit_import *routed = &all->routed;
    const moebit_stored_layer *layer = &routed->layer;
    all->about = (moebit_checkpoint_layer){
        .layer = layer->block.layer,
        .model_type = layer->model.type,
        .hidden_size = all->latent.format ? all->latent.hidden : routed->hidden,
        .intermediate_size = routed->intermediate,
        .stored_hidden_size = layer->token_size,
        .stored_intermediate_size = layer->intermediate,
        .num_experts = layer->routed,
        .num_local_experts = layer->local,
        .num_shared_experts = layer->shared,
        .top_k = layer->model.route.top_k,
        .stored_format = routed->stored_format,
        .format = routed->format,
        .act_format = routed->input.format,
        .needs_calibration = routed->needs_calibration || all->shared.needs_calibration,
        .latent_size = all->latent.intermediate,
        .shared_intermediate_size = all->shared.intermediate,
        .hash_table_rows = layer->hash_table ? layer->hash_table->shape[0] : 0,
        .shared_format = all->shared.format,
    };
    snprintf(all->about.block, sizeof all->about.block, "%s", layer->block.start);
}

moebit_status moebit_import_plan(moebit_checkpoint *checkpoint,
                                 const moebit_checkpoint_options *options, moebit_layer_import *all,
                                 moebit_error *error)
{
    moebit_import *routed = &all->routed;
    *all = (moebit_layer_import){.routed.prefix = ""};
    moebit_checkpoint_options wanted;
    MOEBIT_PROPAGATE(moebit_checkpoint_adopt(options, &wanted, error));
    moebit_joining joining = wanted.format ? MOEBIT_JOIN_ANY_FORMAT : MOEBIT_JOIN_IF_ALIKE;
    MOEBIT_PROPAGATE(moebit_layer_read(checkpoint, &wanted, &routed->layer, error));
    MOEBIT_PROPAGATE(moebit_layer_select(&routed->layer, &wanted, joining, error));
    routed->options = wanted;
    MOEBIT_PROPAGATE(settle_formats(checkpoint, routed, routed, error));
    if (moebit_expert_width(&routed->layer.shared_apart)) {
        all->shared = (moebit_import){"shared_", routed->options,
                                      .layer = moebit_layer_of_shared(&routed->layer)};
        MOEBIT_PROPAGATE(settle_formats(checkpoint, &all->shared, routed, error));
    }
    if (moebit_expert_width(&routed->layer.latent))
        MOEBIT_PROPAGATE(plan_latent(checkpoint, all, error));
    MOEBIT_PROPAGATE(settle_sizes(all, error));
    describe(all);
    return MOEBIT_OK;
}

moebit_status moebit_checkpoint_describe(moebit_checkpoint *checkpoint,
                                         const moebit_checkpoint_options *options,
                                         moebit_checkpoint_layer *layer, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_sized_check(layer, sizeof *layer, error));
    moebit_layer_import all;
    moebit_status status = moebit_import_plan(checkpoint, options, &all, error);
    if (status == MOEBIT_OK)
        moebit_sized_write(layer, layer->size, &all.about, sizeof all.about);
    moebit_layer_free(&all.routed.layer);
    return status;
}
