/* Reads every part of a block, and holds config.json against the tensors. */
#include "io/checkpoint/layer.h"

#include "common/options/activations.h"
#include "io/checkpoint/reader.h"
#include "io/checkpoint/scheme.h"
#include "io/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

static moebit_status check_size(const moebit_size *size, int64_t found, moebit_error *error)
{
    return !*size->key || size->value < 0 || size->value == found
               ? MOEBIT_OK
               : invalid("config.json has %s = %" PRId32 ", but the tensors have %" PRId64,
                         size->key, size->value, found);
}

/* The first of the alternatives that exists. If none does, `path` names the first. */
static moebit_status take_any(const moebit_reader *r, const char *names, const moebit_entry **entry,
                              char path[MOEBIT_PATH_SIZE], moebit_error *error)
{
    char name[MOEBIT_WORD_SIZE] = "";
    for (const char *left = names; !*entry && moebit_next_alternative(&left, name);)
        MOEBIT_PROPAGATE(
            moebit_checkpoint_take(r->checkpoint, moebit_reader_path(r, name, path), entry, error));
    moebit_next_alternative(&names, name);
    moebit_reader_path(r, name, path);
    return MOEBIT_OK;
}

/* A layer that routes by a table needs no routing bias. */
static moebit_status take_vectors(const moebit_reader *r, moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    const moebit_model *model = &layer->model;
    char path[MOEBIT_PATH_SIZE];
    MOEBIT_PROPAGATE(take_any(r, model->names.hash_table, &layer->hash_table, path, error));
    if (model->hash_layers.value >= 0 &&
        (layer->block.layer < model->hash_layers.value) != (layer->hash_table != NULL))
        return invalid("config.json has %s = %" PRId32 ", but the tensor %s is %s",
                       model->hash_layers.key, model->hash_layers.value, path,
                       layer->hash_table ? "there" : "missing");
    for (int i = 0; i < MOEBIT_VECTOR_COUNT; i++) {
        MOEBIT_PROPAGATE(take_any(r, model->names.vectors[i], &layer->vectors[i], path, error));
        if (model->names.vectors[i] && !layer->vectors[i] &&
            !(i == MOEBIT_VECTOR_ROUTING_BIAS && layer->hash_table))
            return invalid("the tensor %s is missing", path);
    }
    return take_any(r, model->names.ignored, &(const moebit_entry *){NULL}, path, error);
}

static moebit_status check_vectors(const moebit_stored_layer *layer, moebit_error *error)
{
    const int64_t ONE = 1, EXPERTS = layer->routed;
    const int64_t TOKEN = layer->token_size, HIDDEN = layer->hidden;
#define VECTOR_SHAPE(id, name, rows, cols) {rows, cols},
    const int64_t shapes[][2] = {MOEBIT_VECTORS(VECTOR_SHAPE)};
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    for (int i = 0; i < MOEBIT_VECTOR_COUNT; i++) {
        const moebit_entry *entry = layer->vectors[i];
        int64_t count = shapes[i][0] * shapes[i][1];
        if (entry && (!moebit_is_float(entry->dtype) ||
                      entry->bytes != (size_t)count * moebit_dtype_size(entry->dtype) ||
                      (shapes[i][0] > 1 && entry->shape[0] != shapes[i][0])))
            return invalid("%s is %s %s, not %" PRId64 " x %" PRId64 " floats", entry->name,
                           entry->type, moebit_shape_text(entry->rank, entry->shape, shape),
                           shapes[i][0], shapes[i][1]);
    }
    const moebit_entry *table = layer->hash_table;
    if (table && ((table->dtype != MOEBIT_DTYPE_I32 && table->dtype != MOEBIT_DTYPE_I64) ||
                  table->rank != 2 || !table->bytes || table->shape[1] != layer->model.route.top_k))
        return invalid("%s is %s %s, not %" PRId32 " experts for each token id", table->name,
                       table->type, moebit_shape_text(table->rank, table->shape, shape),
                       layer->model.route.top_k);
    return MOEBIT_OK;
}

static moebit_status read_router(moebit_reader r, moebit_error *error)
{
    moebit_stored_layer *layer = r.layer;
    r.needs_bias = r.allows_bias = layer->model.router_bias;
    MOEBIT_PROPAGATE(moebit_read_linear(&r, layer->block.router, 0, 0, &layer->router, error));
    int64_t experts = layer->router.rows;
    if (experts > MOEBIT_MAX_EXPERTS)
        return invalid("%" PRId64 " experts exceed the limit of %d", experts, MOEBIT_MAX_EXPERTS);
    layer->routed = (int32_t)experts;
    layer->hidden = layer->token_size = layer->router.cols;
    if (layer->model.divides_logits_by_root)
        layer->model.route.logit_scale *= (float)(1 / sqrt((double)layer->token_size));
    if (layer->hash_table)
        layer->vectors[MOEBIT_VECTOR_ROUTING_BIAS] = NULL;
    MOEBIT_PROPAGATE(check_size(&layer->model.hidden, layer->token_size, error));
    return check_size(&layer->model.experts, experts, error);
}

static moebit_status read_latent(moebit_reader r, moebit_error *error)
{
    moebit_stored_layer *layer = r.layer;
    const moebit_model *model = &layer->model;
    moebit_linear *parts = layer->latent.parts;
    if (model->latent.value < 0)
        return MOEBIT_OK;
    if (!model->names.latent_in || !model->names.latent_out)
        return invalid("the family %.60s needs latent_in and latent_out", model->type);
    r.needs_bias = r.allows_bias = model->latent_bias;
    MOEBIT_PROPAGATE(moebit_read_linear(&r, model->names.latent_in, 0, layer->token_size,
                                        &parts[MOEBIT_PART_UP], error));
    layer->hidden = parts[MOEBIT_PART_UP].rows;
    MOEBIT_PROPAGATE(check_size(&model->latent, layer->hidden, error));
    return moebit_read_linear(&r, model->names.latent_out, layer->token_size, layer->hidden,
                              &parts[MOEBIT_PART_DOWN], error);
}

/* Weights that add up to 1 add a bias of every expert once. */
static moebit_status spread_output_bias(moebit_stored_layer *layer, moebit_error *error)
{
    const moebit_entry *bias = layer->vectors[MOEBIT_VECTOR_OUTPUT_BIAS];
    if (!bias)
        return MOEBIT_OK;
    if (layer->model.route.method != MOEBIT_ROUTING_RENORMALIZE)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%s needs the routing method renormalize", bias->name);
    for (int32_t e = 0; e < layer->routed; e++)
        layer->experts[e].parts[MOEBIT_PART_DOWN].grids[MOEBIT_ROLE_BIAS] = (moebit_grid){
            bias, bias->dtype, .block_rows = 1, .row_step = 1, .block_cols = MOEBIT_WHOLE};
    layer->vectors[MOEBIT_VECTOR_OUTPUT_BIAS] = NULL;
    return MOEBIT_OK;
}

static moebit_status read_routed(moebit_reader r, moebit_error *error)
{
    moebit_stored_layer *layer = r.layer;
    layer->experts = calloc((size_t)layer->routed + MOEBIT_MAX_SLOTS, sizeof *layer->experts);
    if (!layer->experts)
        return moebit_error_memory(error);
    r.needs_bias = layer->model.expert_bias;
    r.allows_bias = !layer->vectors[MOEBIT_VECTOR_OUTPUT_BIAS];
    MOEBIT_PROPAGATE(moebit_read_experts(&r, &layer->model.names.routed, layer->routed,
                                         layer->hidden, layer->experts, error));
    layer->intermediate = moebit_expert_width(layer->experts);
    return check_size(&layer->model.intermediate, layer->intermediate, error);
}

/* transformers saves empty matrices for a shared expert of width 0. */
static moebit_status expect_no_shared(const moebit_reader *r, moebit_error *error)
{
    const moebit_model *model = &r->layer->model;
    const moebit_size *reason =
        model->shared_experts.value > 0 ? &model->shared_size : &model->shared_experts;
    char path[MOEBIT_PATH_SIZE];
    moebit_name_range range =
        moebit_checkpoint_names(r->checkpoint, moebit_reader_path(r, "", path));
    for (const moebit_entry *entry = NULL; range.begin < range.end; range.begin++) {
        MOEBIT_PROPAGATE(moebit_checkpoint_take(r->checkpoint, *range.begin, &entry, error));
        if (entry->bytes)
            return invalid("by its %.100s the layer has no shared expert, but there is %s",
                           *reason->key ? reason->key : "model_type", entry->name);
    }
    return MOEBIT_OK;
}

static moebit_status read_shared(moebit_reader r, moebit_error *error)
{
    moebit_stored_layer *layer = r.layer;
    const moebit_model *model = &layer->model;
    const moebit_size *count = &model->shared_experts, *size = &model->shared_size;
    if (model->names.shared_router)
        MOEBIT_PROPAGATE(moebit_read_linear(&r, model->names.shared_router, 1, layer->token_size,
                                            &layer->shared_router, error));
    char owner[MOEBIT_WORD_SIZE] = "", next[MOEBIT_WORD_SIZE], path[MOEBIT_PATH_SIZE];
    for (const char *list = model->names.shared_owner; moebit_next_alternative(&list, next);)
        if (!*owner || moebit_checkpoint_leftover(r.checkpoint, moebit_reader_path(&r, next, path)))
            memcpy(owner, next, sizeof owner);
    r.owner = owner;
    r.needs_bias = r.allows_bias = model->shared_bias;
    if (count->value <= 0 || size->value == 0) {
        layer->shared_router.rows = 0;
        return *owner ? expect_no_shared(&r, error) : MOEBIT_OK;
    }
    MOEBIT_PROPAGATE(moebit_read_experts(&r, &model->names.shared, 0, layer->token_size,
                                         &layer->shared_apart, error));
    int64_t width = moebit_expert_width(&layer->shared_apart);
    bool sized = *size->key && size->value > 0;
    int64_t each = sized ? size->value : layer->intermediate;
    if ((sized || *count->key) && width != each * count->value)
        return invalid("by %s in config.json the shared expert's width is %" PRId64
                       ", but the tensors have %" PRId64,
                       sized ? size->key : count->key, each * count->value, width);
    const char *unknown =
        moebit_checkpoint_leftover(r.checkpoint, moebit_reader_path(&r, "", path));
    return unknown ? invalid("the layer has a tensor that moebit does not know: %s", unknown)
                   : MOEBIT_OK;
}

/* Ignoring a part of the block would give another layer than the model's. */
static moebit_status expect_all_read(const moebit_reader *r, const char *within,
                                     moebit_error *error)
{
    char path[MOEBIT_PATH_SIZE];
    const char *name =
        moebit_checkpoint_leftover(r->checkpoint, moebit_reader_path(r, within, path));
    if (name)
        return invalid("the layer has a tensor that moebit does not know: %s", name);
    name = moebit_checkpoint_unindexed(r->checkpoint, path);
    return name ? invalid("the index is out of date: it lacks %.400s", name) : MOEBIT_OK;
}

static moebit_status read_block(const moebit_reader *r, moebit_error *error)
{
    moebit_stored_layer *layer = r->layer;
    MOEBIT_PROPAGATE(take_vectors(r, error));
    MOEBIT_PROPAGATE(read_router(*r, error));
    MOEBIT_PROPAGATE(read_latent(*r, error));
    MOEBIT_PROPAGATE(read_routed(*r, error));
    MOEBIT_PROPAGATE(read_shared(*r, error));
    MOEBIT_PROPAGATE(check_vectors(layer, error));
    MOEBIT_PROPAGATE(spread_output_bias(layer, error));
    if (strlen(layer->block.start) > layer->block.layer_length)
        return expect_all_read(r, "", error);
    /* The parts lie directly in the layer, beside its attention. */
    char router[MOEBIT_WORD_SIZE + 1];
    snprintf(router, sizeof router, "%.*s.", (int)strcspn(layer->block.router, "."),
             layer->block.router);
    MOEBIT_PROPAGATE(expect_all_read(r, router, error));
    return expect_all_read(r, "experts.", error);
}

moebit_status moebit_layer_read(moebit_checkpoint *checkpoint,
                                const moebit_checkpoint_options *options,
                                moebit_stored_layer *layer, moebit_error *error)
{
    *layer = (moebit_stored_layer){0};
    moebit_checkpoint_rewind(checkpoint);
    MOEBIT_PROPAGATE(moebit_scheme_check(checkpoint, error));
    moebit_config config = moebit_config_of(checkpoint, options->prefix);
    moebit_family family;
    MOEBIT_PROPAGATE(moebit_family_find(checkpoint, &config, &family, error));
    MOEBIT_PROPAGATE(moebit_block_find(checkpoint, &family, options->layer, options->prefix,
                                       &layer->block, error));
    config = moebit_config_of_layer(config, layer->block.layer);
    MOEBIT_PROPAGATE(moebit_model_read(&family, &config, &layer->model, error));
    layer->first_part =
        moebit_is_gated(layer->model.activation.kind) ? MOEBIT_PART_GATE : MOEBIT_PART_UP;
    return read_block(&(moebit_reader){checkpoint, layer, .owner = ""}, error);
}

void moebit_layer_free(moebit_stored_layer *layer)
{
    free(layer->experts);
    layer->experts = NULL;
}
