/* The experts and channels of a layer that a caller asks for. */
#include "io/checkpoint/layer.h"

#include <inttypes.h>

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

/* An expert S times as wide as the others is the sum of S of their width. */
static moebit_status split_shared(moebit_stored_layer *layer, const moebit_stored_expert *wide,
                                  moebit_error *error)
{
    int64_t width = layer->intermediate, rows = wide->parts[MOEBIT_PART_UP].rows;
    if (rows % width != 0 || rows / width >= MOEBIT_MAX_SLOTS)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "the shared expert's width (%" PRId64
                                ") is not 1 to %d times the routed experts' (%" PRId64
                                "); import them apart, with routed-only and shared-only",
                                rows, MOEBIT_MAX_SLOTS - 1, width);
    for (; layer->shared < rows / width; layer->shared++)
        layer->experts[layer->routed + layer->shared] =
            some_channels(*wide, layer->shared * width, width);
    return MOEBIT_OK;
}

/* A softmax over one expert gives it the weight 1. */
static moebit_status keep_only_shared(moebit_stored_layer *layer,
                                      const moebit_stored_expert *shared, moebit_error *error)
{
    layer->intermediate = shared->parts[MOEBIT_PART_UP].rows;
    if (layer->intermediate == 0)
        return invalid("the layer has no shared expert");
    layer->routed = 1;
    layer->experts[0] = *shared;
    layer->router = (moebit_linear){0};
    layer->routing_bias = NULL;
    layer->model.router_weight_on_input = MOEBIT_WEIGHT_ON_INPUT_NONE;
    moebit_route_defaults(&layer->model.route, sizeof layer->model.route);
    layer->model.route.top_k = 1;
    return MOEBIT_OK;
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

moebit_status moebit_layer_select(moebit_stored_layer *layer, const moebit_stored_expert *shared,
                                  const moebit_checkpoint_options *options, moebit_error *error)
{
    if (options->routed_only && options->shared_only)
        return invalid("routed-only and shared-only exclude each other");
    if (options->shared_only)
        MOEBIT_PROPAGATE(keep_only_shared(layer, shared, error));
    else if (!options->routed_only)
        MOEBIT_PROPAGATE(split_shared(layer, shared, error));

    int64_t experts = options->expert_count, channels = options->channel_count;
    MOEBIT_PROPAGATE(
        settle_range("experts", options->first_expert, &experts, layer->routed, error));
    MOEBIT_PROPAGATE(
        settle_range("channels", options->first_channel, &channels, layer->intermediate, error));
    layer->first_local = options->first_expert;
    layer->local = (int32_t)experts;
    layer->intermediate = channels;
    for (int32_t e = 0; e < layer->routed + layer->shared; e++)
        layer->experts[e] = some_channels(layer->experts[e], options->first_channel, channels);
    return MOEBIT_OK;
}
