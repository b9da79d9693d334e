#include "io/checkpoint/layer.h"

#include "common/options/activations.h"
#include "common/options/routing_methods.h"
#include "io/checkpoint/module.h"
#include "io/checkpoint/scheme.h"
#include "io/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define PATH_SIZE (2 * MOEBIT_NAME_SIZE)

typedef struct reader {
    moebit_checkpoint *checkpoint;
    const moebit_block_names *names;
    moebit_stored_layer *layer;
} reader;

static const char *path_of(const reader *r, const char *owner, const char *name,
                           char path[PATH_SIZE])
{
    snprintf(path, PATH_SIZE, "%s%s%s", r->layer->block.start, owner, name);
    return path;
}

static moebit_status read_module(const reader *r, const char *owner, const char *name,
                                 moebit_module *module, moebit_error *error)
{
    char path[PATH_SIZE];
    return moebit_module_read(r->checkpoint, path_of(r, owner, name, path), module, error);
}

/* `want` is experts, outputs and inputs. Any number of outputs or inputs will do for a 0. */
static moebit_status check_shape(const moebit_module *module, const moebit_linear *linear,
                                 const int64_t want[3], moebit_error *error)
{
    moebit_extents stored;
    MOEBIT_PROPAGATE(moebit_module_extents(module, &stored, error));
    const int64_t got[] = {stored.experts, linear->rows, linear->cols};
    const int64_t expected[] = {want[0], want[1] ? want[1] : got[1], want[2] ? want[2] : got[2]};
    if (memcmp(got, expected, sizeof got) == 0)
        return MOEBIT_OK;
    char texts[2][MOEBIT_SHAPE_TEXT_SIZE];
    return invalid("%s holds %s weights, not %s", module->tensors[MOEBIT_ROLE_WEIGHT]->name,
                   moebit_shape_text(3 - !got[0], got + !got[0], texts[0]),
                   moebit_shape_text(3 - !want[0], expected + !want[0], texts[1]));
}

static moebit_status complete(const reader *r, const moebit_module *module, bool inputs_first,
                              const int64_t want[3], moebit_linear *linear, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_module_linear(r->checkpoint, module, inputs_first, linear, error));
    const char *lacking = moebit_linear_lacks(linear);
    if (lacking)
        return invalid("%s has the type %s, but its %s is missing",
                       module->tensors[MOEBIT_ROLE_WEIGHT]->name,
                       module->tensors[MOEBIT_ROLE_WEIGHT]->type, lacking);
    if (moebit_is_quantized(linear->format))
        MOEBIT_PROPAGATE(moebit_scheme_of_module(r->checkpoint, module->path, linear->format,
                                                 &linear->act_format, error));
    return check_shape(module, linear, want, error);
}

static moebit_status read_linear(const reader *r, const char *owner, const char *name,
                                 int64_t outputs, int64_t inputs, moebit_linear *linear,
                                 moebit_error *error)
{
    moebit_module module;
    MOEBIT_PROPAGATE(read_module(r, owner, name, &module, error));
    return complete(r, &module, false, (int64_t[]){0, outputs, inputs}, linear, error);
}

static moebit_status read_expert(const reader *r, const char *owner, int64_t width,
                                 moebit_stored_expert *expert, moebit_error *error)
{
    int64_t hidden = r->layer->hidden;
    moebit_linear *parts = expert->parts;
    MOEBIT_PROPAGATE(
        read_linear(r, owner, r->names->up, width, hidden, &parts[MOEBIT_PART_UP], error));
    width = parts[MOEBIT_PART_UP].rows;
    if (r->layer->first_part == MOEBIT_PART_GATE)
        MOEBIT_PROPAGATE(
            read_linear(r, owner, r->names->gate, width, hidden, &parts[MOEBIT_PART_GATE], error));
    return read_linear(r, owner, r->names->down, hidden, width, &parts[MOEBIT_PART_DOWN], error);
}

static moebit_status read_separate_experts(const reader *r, moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    for (int32_t e = 0; e < layer->routed; e++) {
        char owner[32];
        snprintf(owner, sizeof owner, "experts.%" PRId32 ".", e);
        MOEBIT_PROPAGATE(read_expert(r, owner, layer->intermediate, &layer->experts[e], error));
        layer->intermediate = layer->experts[e].parts[MOEBIT_PART_UP].rows;
    }
    return MOEBIT_OK;
}

static moebit_status expect_unpaired(const moebit_linear *linear, moebit_error *error)
{
    for (int role = 0; role < MOEBIT_ROLE_COUNT; role++)
        if (linear->grids[role].up_step)
            return invalid(
                "%s has two entries for each expert, but its weights are not gate and up",
                linear->grids[role].entry->name);
    return MOEBIT_OK;
}

static moebit_status read_fused_experts(const reader *r, const moebit_module *first,
                                        moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    moebit_module second;
    moebit_extents a, b;
    MOEBIT_PROPAGATE(read_module(r, "", r->names->fused_down, &second, error));
    MOEBIT_PROPAGATE(moebit_module_extents(first, &a, error));
    MOEBIT_PROPAGATE(moebit_module_extents(&second, &b, error));

    /* One name serves both orientations, and either tensor may be square. */
    int64_t hidden = layer->hidden;
    bool inputs_first = !first->in_blocks && (a.cols * a.packing != hidden || b.rows != hidden);
    bool gated = layer->first_part == MOEBIT_PART_GATE;
    moebit_linear up, down;
    MOEBIT_PROPAGATE(
        complete(r, &second, inputs_first, (int64_t[]){layer->routed, hidden, 0}, &down, error));
    layer->intermediate = down.cols;
    MOEBIT_PROPAGATE(complete(r, first, inputs_first,
                              (int64_t[]){layer->routed, (1 + gated) * down.cols, hidden}, &up,
                              error));
    MOEBIT_PROPAGATE(expect_unpaired(&down, error));
    MOEBIT_PROPAGATE(gated ? MOEBIT_OK : expect_unpaired(&up, error));

    for (int32_t e = 0; e < layer->routed; e++) {
        moebit_linear *parts = layer->experts[e].parts, both = moebit_linear_of_expert(up, e);
        parts[MOEBIT_PART_UP] = both;
        parts[MOEBIT_PART_DOWN] = moebit_linear_of_expert(down, e);
        for (int half = MOEBIT_PART_GATE; gated && half <= MOEBIT_PART_UP; half++)
            parts[half] = moebit_linear_half(both, half, layer->model.interleaved);
    }
    return MOEBIT_OK;
}

static moebit_status check_setting(const reader *r, const char *key, int64_t found,
                                   moebit_error *error)
{
    if (!moebit_checkpoint_setting(r->checkpoint, key))
        return MOEBIT_OK;
    int32_t stated = 0;
    MOEBIT_PROPAGATE(moebit_model_count(r->checkpoint, key, &stated, error));
    return stated == found
               ? MOEBIT_OK
               : invalid("config.json has %s = %" PRId32 ", but the tensors have %" PRId64, key,
                         stated, found);
}

static moebit_status read_routing_bias(const reader *r, moebit_error *error)
{
    char name[PATH_SIZE], shape[MOEBIT_SHAPE_TEXT_SIZE];
    path_of(r, r->names->router, ".e_score_correction_bias", name);
    MOEBIT_PROPAGATE(moebit_checkpoint_take(r->checkpoint, name, &r->layer->routing_bias, error));
    const moebit_entry *bias = r->layer->routing_bias;
    if (!bias)
        return invalid("the tensor %s is missing", name);
    if (!moebit_is_float(bias->dtype) ||
        bias->bytes != (size_t)r->layer->routed * moebit_dtype_size(bias->dtype))
        return invalid("%s is %s %s, not one float for each of %" PRId32 " experts", name,
                       bias->type, moebit_shape_text(bias->rank, bias->shape, shape),
                       r->layer->routed);
    return MOEBIT_OK;
}

static moebit_status read_router(const reader *r, moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    MOEBIT_PROPAGATE(read_linear(r, "", r->names->router, 0, 0, &layer->router, error));
    int64_t experts = layer->router.rows;
    if (experts > MOEBIT_MAX_EXPERTS)
        return invalid("%" PRId64 " experts exceed the limit of %d", experts, MOEBIT_MAX_EXPERTS);
    layer->routed = (int32_t)experts;
    layer->hidden = layer->router.cols;
    MOEBIT_PROPAGATE(check_setting(r, "hidden_size", layer->hidden, error));
    const char *const counts[] = {"n_routed_experts", "num_local_experts", "num_experts"};
    for (size_t i = 0; i < sizeof counts / sizeof counts[0]; i++)
        MOEBIT_PROPAGATE(check_setting(r, counts[i], experts, error));

    moebit_routing_method method = layer->model.route.method;
    return moebit_method_reads(method, MOEBIT_METHOD_BIAS) ? read_routing_bias(r, error)
                                                           : MOEBIT_OK;
}

static moebit_status read_block(const reader *r, moebit_stored_expert *shared, moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    MOEBIT_PROPAGATE(read_router(r, error));
    layer->experts = calloc((size_t)layer->routed + MOEBIT_MAX_SLOTS, sizeof *layer->experts);
    if (!layer->experts)
        return moebit_error_memory(error);
    moebit_module fused;
    MOEBIT_PROPAGATE(read_module(r, "", r->names->fused_up, &fused, error));
    MOEBIT_PROPAGATE(fused.tensors[MOEBIT_ROLE_WEIGHT] ? read_fused_experts(r, &fused, error)
                                                       : read_separate_experts(r, error));
    char path[PATH_SIZE];
    if (r->names->shared &&
        moebit_checkpoint_leftover(r->checkpoint, path_of(r, "", r->names->shared, path)))
        MOEBIT_PROPAGATE(read_expert(r, r->names->shared, 0, shared, error));
    const moebit_entry *foreign = NULL;
    if (r->names->foreign)
        MOEBIT_PROPAGATE(moebit_checkpoint_take(
            r->checkpoint, path_of(r, "", r->names->foreign, path), &foreign, error));

    /* Ignoring a part of the block would give another layer than the model's. */
    const char *unknown = moebit_checkpoint_leftover(r->checkpoint, layer->block.start);
    return unknown ? invalid("the layer has a tensor that moebit does not know: %s", unknown)
                   : MOEBIT_OK;
}

moebit_status moebit_layer_read(moebit_checkpoint *checkpoint,
                                const moebit_checkpoint_options *options,
                                moebit_stored_layer *layer, moebit_error *error)
{
    *layer = (moebit_stored_layer){0};
    moebit_checkpoint_rewind(checkpoint);
    MOEBIT_PROPAGATE(moebit_scheme_check(checkpoint, error));
    MOEBIT_PROPAGATE(
        moebit_block_find(checkpoint, options->layer, options->prefix, &layer->block, error));
    const reader r = {checkpoint, layer->block.names, layer};
    MOEBIT_PROPAGATE(moebit_model_read(checkpoint, r.names->model_type, &layer->model, error));
    layer->first_part =
        moebit_is_gated(layer->model.activation) ? MOEBIT_PART_GATE : MOEBIT_PART_UP;
    moebit_stored_expert shared = {0};
    MOEBIT_PROPAGATE(read_block(&r, &shared, error));
    return moebit_layer_select(layer, &shared, options, error);
}

void moebit_layer_free(moebit_stored_layer *layer)
{
    free(layer->experts);
    layer->experts = NULL;
}
