/* The experts and channels of a layer that a caller asks for. */
#include "io/checkpoint/layer.h"

#include "common/options/activations.h"

#include <inttypes.h>
#include <math.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

/* The bias of the down projection is added once, with the first channel. */
static moebit_stored_expert some_channels(moebit_stored_expert expert, int64_t first, int64_t count)
{
    moebit_linear *parts = expert.parts;
    parts[MOEBIT_PART_GATE] = moebit_linear_rows(parts[MOEBIT_PART_GATE], first, count);
    parts[MOEBIT_PART_UP] = moebit_linear_rows(parts[MOEBIT_PART_UP], first, count);
    parts[MOEBIT_PART_DOWN] = moebit_linear_cols(parts[MOEBIT_PART_DOWN], first, count);
    if (first > 0)
        parts[MOEBIT_PART_DOWN].grids[MOEBIT_ROLE_BIAS].entry = NULL;
    return expert;
}

static bool same_activation(const moebit_model *model)
{
    return model->activation.kind == model->shared_activation.kind &&
           model->activation.swiglu_limit == model->shared_activation.swiglu_limit;
}

/* Whether the parts of that width keep their bytes in a stack of the routed experts. */
static bool same_form(const moebit_stored_layer *layer)
{
    const moebit_linear *routed = &layer->experts->parts[MOEBIT_PART_UP];
    int32_t block = moebit_format_describe(routed->format)->block;
    for (int part = layer->first_part; part < MOEBIT_PART_COUNT; part++) {
        const moebit_linear *own = &layer->shared_apart.parts[part];
        if ((moebit_is_quantized(own->format) || moebit_is_quantized(routed->format)) &&
            (own->format != routed->format || own->input.format != routed->input.format))
            return false;
    }
    return !block || layer->intermediate % block == 0 ||
           layer->intermediate == moebit_expert_width(&layer->shared_apart);
}

/* An expert S times as wide as the others is the sum of S of their width. */
static void join_shared(moebit_stored_layer *layer, bool converts)
{
    const moebit_model *model = &layer->model;
    int64_t width = layer->intermediate, rows = moebit_expert_width(&layer->shared_apart);
    if (rows % width != 0 || rows / width > MOEBIT_MAX_SLOTS - model->route.top_k ||
        moebit_expert_width(&layer->latent) || moebit_layer_norms_rows(layer) ||
        layer->vectors[MOEBIT_VECTOR_SHARED_NORM] || model->averages ||
        model->apply_routed_scale_to_output || !same_activation(model) ||
        !(converts || same_form(layer)))
        return;
    for (; layer->shared < rows / width; layer->shared++)
        layer->experts[layer->routed + layer->shared] =
            some_channels(layer->shared_apart, layer->shared * width, width);
    layer->shared_apart = (moebit_stored_expert){0};
}

/* A softmax over one expert gives it the weight 1. */
static moebit_stored_layer layer_of_one(const moebit_stored_layer *layer,
                                        moebit_stored_expert *expert,
                                        moebit_nonlinearity activation)
{
    moebit_stored_layer one = {
        .block = layer->block,
        .model = {.type = layer->model.type, .activation = activation, .eps = layer->model.eps},
        .token_size = layer->token_size,
        .hidden = layer->token_size,
        .intermediate = moebit_expert_width(expert),
        .routed = 1,
        .local = 1,
        .first_part = moebit_is_gated(activation.kind) ? MOEBIT_PART_GATE : MOEBIT_PART_UP,
        .experts = expert,
    };
    moebit_route_defaults(&one.model.route, sizeof one.model.route);
    one.model.route.top_k = 1;
    return one;
}

moebit_stored_layer moebit_layer_of_shared(moebit_stored_layer *layer)
{
    return layer_of_one(layer, &layer->shared_apart, layer->model.shared_activation);
}

moebit_stored_layer moebit_layer_of_latent(moebit_stored_layer *layer)
{
    const moebit_nonlinearity identity = {MOEBIT_ACTIVATION_IDENTITY, .swiglu_alpha = 1,
                                          .swiglu_limit = INFINITY};
    return layer_of_one(layer, &layer->latent, identity);
}

/* The shared expert's gate becomes the router. */
static moebit_status keep_only_shared(moebit_stored_layer *layer, moebit_error *error)
{
    if (!moebit_expert_width(&layer->shared_apart))
        return invalid("the layer has no shared expert");
    moebit_stored_layer one = moebit_layer_of_shared(layer);
    one.experts = layer->experts;
    one.experts[0] = layer->shared_apart;
    one.model.averages = layer->model.averages;
    one.vectors[MOEBIT_VECTOR_ROW_NORM] = layer->vectors[MOEBIT_VECTOR_SHARED_NORM];
    one.router = layer->shared_router;
    if (one.router.rows)
        one.model.route.method = MOEBIT_ROUTING_SIGMOID;
    *layer = one;
    return MOEBIT_OK;
}

static void drop_shared_apart(moebit_stored_layer *layer)
{
    layer->shared_apart = (moebit_stored_expert){0};
    layer->shared_router.rows = 0;
    layer->vectors[MOEBIT_VECTOR_SHARED_NORM] = NULL;
}

/* What a layer adds once goes with expert 0, so that the ranks' results add up to the layer's. */
static void select_experts(moebit_stored_layer *layer, int32_t first, int32_t count)
{
    layer->first_local = first;
    layer->local = count;
    if (first == 0)
        return;
    layer->shared_elsewhere = layer->shared;
    layer->shared = 0;
    drop_shared_apart(layer);
    layer->latent.parts[MOEBIT_PART_DOWN].grids[MOEBIT_ROLE_BIAS].entry = NULL;
}

static moebit_status settle_range(const char *what, int64_t first, int64_t *count, int64_t total,
                                  moebit_error *error)
{
    if (first < 0 || first >= total || *count < 0 || *count > total - first)
        return invalid("%" PRId64 " %s from %" PRId64 " on are not among the layer's %" PRId64,
                       *count, what, first, total);
    *count = *count ? *count : total - first;
    return MOEBIT_OK;
}

/* A shared expert of another width gives the same share of its own. */
static moebit_status select_channels(moebit_stored_layer *layer, int64_t first, int64_t count,
                                     moebit_error *error)
{
    int64_t total = layer->intermediate, apart = moebit_expert_width(&layer->shared_apart);
    if (count < total &&
        (moebit_layer_norms_rows(layer) || layer->vectors[MOEBIT_VECTOR_LATENT_OUT_NORM]))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "the layer normalises sums over all channels, so it has no part "
                                "for some of them");
    if (first * apart % total || count * apart % total)
        return invalid("those of the %" PRId64 " channels are no whole part of the shared "
                       "expert's %" PRId64,
                       total, apart);
    layer->intermediate = count;
    for (int32_t e = 0; e < layer->routed + layer->shared; e++)
        layer->experts[e] = some_channels(layer->experts[e], first, count);
    layer->shared_apart =
        some_channels(layer->shared_apart, first * apart / total, count * apart / total);
    if (first > 0)
        layer->latent.parts[MOEBIT_PART_DOWN].grids[MOEBIT_ROLE_BIAS].entry = NULL;
    return MOEBIT_OK;
}

moebit_status moebit_layer_select(moebit_stored_layer *layer,
                                  const moebit_checkpoint_options *options, moebit_joining joining,
                                  moebit_error *error)
{
    if (options->routed_only && options->shared_only)
        return invalid("routed-only and shared-only exclude each other");
    layer->model.averages &= moebit_expert_width(&layer->shared_apart) > 0;
    if (options->shared_only) {
        MOEBIT_PROPAGATE(keep_only_shared(layer, error));
    } else if (options->routed_only) {
        drop_shared_apart(layer);
    } else if (joining != MOEBIT_JOIN_NEVER) {
        join_shared(layer, joining == MOEBIT_JOIN_ANY_FORMAT);
    }

    int64_t experts = options->expert_count, channels = options->channel_count;
    MOEBIT_PROPAGATE(
        settle_range("experts", options->first_expert, &experts, layer->routed, error));
    MOEBIT_PROPAGATE(
        settle_range("channels", options->first_channel, &channels, layer->intermediate, error));
    select_experts(layer, options->first_expert, (int32_t)experts);
    return select_channels(layer, options->first_channel, channels, error);
}
