#include "io/checkpoint_layer.h"

#include "io/checkpoint_names.h"
#include "io/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define NAME_BYTES 128 /* within a block */

typedef struct reader {
    moebit_checkpoint *checkpoint;
    const moebit_block_names *names;
    moebit_layer *layer;
    bool gated;
} reader;

/* The block's float tensor `path` + `suffix`; `*entry` is NULL if it is absent and not required. */
static moebit_status take(const reader *r, const char *path, const char *suffix, bool required,
                          const moebit_entry **entry, moebit_error *error)
{
    char name[sizeof r->layer->block + 2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s%s", r->layer->block, path, suffix);
    MOEBIT_PROPAGATE(moebit_checkpoint_take(r->checkpoint, name, entry, error));
    if (!*entry)
        return required ? invalid("the tensor %s is missing", name) : MOEBIT_OK;
    moebit_dtype dtype = (*entry)->dtype;
    if (dtype != MOEBIT_DTYPE_BF16 && dtype != MOEBIT_DTYPE_F16 && dtype != MOEBIT_DTYPE_F32)
        return invalid("%s has the type %s; import reads BF16, F16 and F32", name, (*entry)->type);
    return MOEBIT_OK;
}

/* An extent of 0 in `shape` accepts any that an operation can take. NULL passes. */
static moebit_status check_shape(const moebit_entry *entry, int rank, const int64_t *shape,
                                 moebit_error *error)
{
    if (!entry)
        return MOEBIT_OK;
    char got[MOEBIT_SHAPE_TEXT_SIZE], want[MOEBIT_SHAPE_TEXT_SIZE];
    moebit_shape_text(entry->rank, entry->shape, got);
    if (entry->rank != rank)
        return invalid("%s has the shape %s, but should have %d axes", entry->name, got, rank);
    int64_t expected[3];
    for (int axis = 0; axis < rank; axis++) {
        if (entry->shape[axis] < 1 || entry->shape[axis] > MOEBIT_MAX_EXTENT)
            return invalid("%s has the shape %s, which is empty or too large", entry->name, got);
        expected[axis] = shape[axis] ? shape[axis] : entry->shape[axis];
    }
    if (memcmp(expected, entry->shape, (size_t)rank * sizeof *expected) != 0)
        return invalid("%s has the shape %s, not %s", entry->name, got,
                       moebit_shape_text(rank, expected, want));
    return MOEBIT_OK;
}

/* Matrix `index` of a tensor that is a stack of [rows, cols]. */
static moebit_stored_matrix matrix_at(const moebit_entry *entry, int64_t index, int64_t rows,
                                      int64_t cols)
{
    return (moebit_stored_matrix){entry, index * rows * cols, rows, cols, cols, 1};
}

static moebit_stored_matrix transposed(moebit_stored_matrix m)
{
    return (moebit_stored_matrix){m.entry, m.offset, m.cols, m.col_step, m.rows, m.row_step};
}

static moebit_stored_matrix some_rows(moebit_stored_matrix m, int64_t first, int64_t count,
                                      int64_t every)
{
    m.offset += first * m.row_step;
    m.rows = count;
    m.row_step *= every;
    return m;
}

static moebit_stored_matrix some_cols(moebit_stored_matrix m, int64_t first, int64_t count,
                                      int64_t every)
{
    return transposed(some_rows(transposed(m), first, count, every));
}

static moebit_projection some_outputs(moebit_projection p, int64_t first, int64_t count,
                                      int64_t every)
{
    return (moebit_projection){some_rows(p.weight, first, count, every),
                               some_cols(p.bias, first, count, every)};
}

/* A linear module with its own tensors. An extent of 0 is taken from them. */
static moebit_status read_projection(const reader *r, const char *owner, const char *module,
                                     int64_t outputs, int64_t inputs, moebit_projection *projection,
                                     moebit_error *error)
{
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "%s%s", owner, module);
    const moebit_entry *weight = NULL, *bias = NULL;
    MOEBIT_PROPAGATE(take(r, path, ".weight", true, &weight, error));
    MOEBIT_PROPAGATE(check_shape(weight, 2, (int64_t[]){outputs, inputs}, error));
    MOEBIT_PROPAGATE(take(r, path, ".bias", false, &bias, error));
    MOEBIT_PROPAGATE(check_shape(bias, 1, weight->shape, error));
    projection->weight = matrix_at(weight, 0, weight->shape[0], weight->shape[1]);
    projection->bias = matrix_at(bias, 0, 1, weight->shape[0]);
    return MOEBIT_OK;
}

static moebit_status read_expert(const reader *r, const char *owner, int64_t width,
                                 moebit_stored_expert *expert, moebit_error *error)
{
    int64_t hidden = r->layer->hidden;
    MOEBIT_PROPAGATE(read_projection(r, owner, r->names->up, width, hidden, &expert->up, error));
    width = expert->up.weight.rows;
    if (r->gated)
        MOEBIT_PROPAGATE(
            read_projection(r, owner, r->names->gate, width, hidden, &expert->gate, error));
    return read_projection(r, owner, r->names->down, hidden, width, &expert->down, error);
}

static moebit_status read_separate_experts(const reader *r, moebit_error *error)
{
    moebit_layer *layer = r->layer;
    for (int32_t e = 0; e < layer->routed; e++) {
        char owner[32];
        snprintf(owner, sizeof owner, "experts.%" PRId32 ".", e);
        MOEBIT_PROPAGATE(read_expert(r, owner, layer->intermediate, &layer->experts[e], error));
        layer->intermediate = layer->experts[e].up.weight.rows;
    }
    return MOEBIT_OK;
}

static moebit_projection fused_projection(const moebit_entry *weight, const moebit_entry *bias,
                                          int32_t expert, bool inputs_first)
{
    moebit_stored_matrix matrix = matrix_at(weight, expert, weight->shape[1], weight->shape[2]);
    matrix = inputs_first ? transposed(matrix) : matrix;
    return (moebit_projection){matrix, matrix_at(bias, expert, 1, matrix.rows)};
}

static moebit_status read_fused_experts(const reader *r, const moebit_entry *up,
                                        moebit_error *error)
{
    moebit_layer *layer = r->layer;
    const moebit_entry *down = NULL, *up_bias = NULL, *down_bias = NULL;
    MOEBIT_PROPAGATE(take(r, r->names->fused_down, "", true, &down, error));
    MOEBIT_PROPAGATE(take(r, r->names->fused_up, "_bias", false, &up_bias, error));
    MOEBIT_PROPAGATE(take(r, r->names->fused_down, "_bias", false, &down_bias, error));
    int64_t experts = layer->routed, hidden = layer->hidden, halves = r->gated ? 2 : 1;
    MOEBIT_PROPAGATE(check_shape(up, 3, (int64_t[]){experts, 0, 0}, error));
    MOEBIT_PROPAGATE(check_shape(down, 3, (int64_t[]){experts, 0, 0}, error));

    /* One name serves both orientations, and either tensor may be square. */
    bool inputs_first = up->shape[2] != hidden || down->shape[1] != hidden;
    int64_t width = layer->intermediate = down->shape[inputs_first ? 1 : 2];
    int64_t outputs = halves * width;
    MOEBIT_PROPAGATE(check_shape(up, 3,
                                 inputs_first ? (int64_t[]){experts, hidden, outputs}
                                              : (int64_t[]){experts, outputs, hidden},
                                 error));
    MOEBIT_PROPAGATE(
        check_shape(down, 3, (int64_t[]){experts, 0, inputs_first ? hidden : 0}, error));
    MOEBIT_PROPAGATE(check_shape(up_bias, 2, (int64_t[]){experts, outputs}, error));
    MOEBIT_PROPAGATE(check_shape(down_bias, 2, (int64_t[]){experts, hidden}, error));

    for (int32_t e = 0; e < layer->routed; e++) {
        moebit_stored_expert *expert = &layer->experts[e];
        moebit_projection both = expert->up = fused_projection(up, up_bias, e, inputs_first);
        expert->down = fused_projection(down, down_bias, e, inputs_first);
        if (r->gated) {
            int64_t every = layer->model.interleaved ? 2 : 1;
            expert->gate = some_outputs(both, 0, width, every);
            expert->up = some_outputs(both, layer->model.interleaved ? 1 : width, width, every);
        }
    }
    return MOEBIT_OK;
}

/* An expert S times as wide as the others is the sum of S of their width. */
static moebit_status read_shared_experts(const reader *r, moebit_error *error)
{
    moebit_layer *layer = r->layer;
    char start[sizeof layer->block + NAME_BYTES];
    snprintf(start, sizeof start, "%s%s", layer->block, r->names->shared);
    if (!moebit_checkpoint_leftover(r->checkpoint, start))
        return MOEBIT_OK;
    moebit_stored_expert wide = {0};
    MOEBIT_PROPAGATE(read_expert(r, r->names->shared, 0, &wide, error));
    int64_t width = layer->intermediate, count = wide.up.weight.rows / width;
    if (count * width != wide.up.weight.rows || count > MOEBIT_MAX_SLOTS)
        return invalid("the shared expert's width (%" PRId64
                       ") is not 1 to %d times the routed experts' (%" PRId64 ")",
                       wide.up.weight.rows, MOEBIT_MAX_SLOTS, width);
    for (; layer->shared < count; layer->shared++) {
        moebit_stored_expert *expert = &layer->experts[layer->routed + layer->shared];
        int64_t first = layer->shared * width;
        expert->gate = some_outputs(wide.gate, first, width, 1);
        expert->up = some_outputs(wide.up, first, width, 1);
        expert->down.weight = some_cols(wide.down.weight, first, width, 1);
        if (first == 0)
            expert->down.bias = wide.down.bias;
    }
    return MOEBIT_OK;
}

static moebit_status check_setting(const reader *r, const char *key, int64_t found,
                                   moebit_error *error)
{
    int32_t stated = (int32_t)found;
    MOEBIT_PROPAGATE(moebit_model_count(r->checkpoint, key, &stated, error));
    return stated == found
               ? MOEBIT_OK
               : invalid("config.json has %s = %" PRId32 ", but the tensors have %" PRId64, key,
                         stated, found);
}

static moebit_status read_router(const reader *r, moebit_error *error)
{
    moebit_layer *layer = r->layer;
    MOEBIT_PROPAGATE(read_projection(r, "", r->names->router, 0, 0, &layer->router, error));
    int64_t experts = layer->router.weight.rows;
    if (experts > MOEBIT_MAX_EXPERTS)
        return invalid("%" PRId64 " experts exceed the limit of %d", experts, MOEBIT_MAX_EXPERTS);
    layer->routed = (int32_t)experts;
    layer->hidden = layer->router.weight.cols;
    MOEBIT_PROPAGATE(check_setting(r, "hidden_size", layer->hidden, error));
    const char *const counts[] = {"n_routed_experts", "num_local_experts", "num_experts"};
    for (size_t i = 0; i < sizeof counts / sizeof counts[0]; i++)
        MOEBIT_PROPAGATE(check_setting(r, counts[i], experts, error));

    moebit_routing_method method = layer->model.route.method;
    if (method != MOEBIT_ROUTING_DEEPSEEK_V3 && method != MOEBIT_ROUTING_GROUPED_TOPK)
        return MOEBIT_OK;
    const moebit_entry *bias = NULL;
    MOEBIT_PROPAGATE(take(r, r->names->router, ".e_score_correction_bias", true, &bias, error));
    layer->routing_bias = matrix_at(bias, 0, 1, experts);
    return check_shape(bias, 1, &experts, error);
}

static moebit_status read_block(const reader *r, moebit_error *error)
{
    moebit_layer *layer = r->layer;
    MOEBIT_PROPAGATE(read_router(r, error));
    layer->experts = calloc((size_t)layer->routed + MOEBIT_MAX_SLOTS, sizeof *layer->experts);
    if (!layer->experts)
        return moebit_error_memory(error);
    const moebit_entry *fused = NULL;
    MOEBIT_PROPAGATE(take(r, r->names->fused_up, "", false, &fused, error));
    MOEBIT_PROPAGATE(fused ? read_fused_experts(r, fused, error) : read_separate_experts(r, error));
    if (r->names->shared)
        MOEBIT_PROPAGATE(read_shared_experts(r, error));

    /* Ignoring a part of the block would give another layer than the model's. */
    const char *unknown = moebit_checkpoint_leftover(r->checkpoint, layer->block);
    return unknown ? invalid("the layer has a tensor that import does not know: %.300s", unknown)
                   : MOEBIT_OK;
}

moebit_status moebit_layer_read(moebit_checkpoint *checkpoint, int64_t index, const char *prefix,
                                moebit_layer *layer, moebit_error *error)
{
    *layer = (moebit_layer){0};
    MOEBIT_PROPAGATE(moebit_model_read(checkpoint, &layer->model, error));
    reader r = {checkpoint, NULL, layer, layer->model.activation != MOEBIT_ACTIVATION_RELU2};
    MOEBIT_PROPAGATE(moebit_block_find(checkpoint, index, prefix, &r.names, layer->block,
                                       sizeof layer->block, error));
    const json_t *quantization = moebit_checkpoint_setting(checkpoint, "quantization_config");
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    moebit_status status = read_block(&r, error);
    if (status == MOEBIT_INVALID && method) {
        char note[128];
        snprintf(note, sizeof note, "the checkpoint is quantized already (%.40s)", method);
        moebit_error_prefix(error, note);
    }
    return status;
}

void moebit_layer_free(moebit_layer *layer)
{
    free(layer->experts);
    layer->experts = NULL;
}

void moebit_stored_matrix_copy(const moebit_stored_matrix *matrix, void *to)
{
    size_t size = moebit_dtype_size(matrix->entry->dtype);
    /* A transposed matrix is read in bands of columns, so that cache lines are used whole. */
    int64_t band = matrix->col_step == 1 ? matrix->cols : 64;
    int64_t run = matrix->col_step == 1 ? matrix->cols : 1;
    for (int64_t first = 0; first < matrix->cols; first += band) {
        for (int64_t row = 0; row < matrix->rows; row++) {
            for (int64_t col = first; col < first + band && col < matrix->cols; col += run) {
                int64_t from = matrix->offset + row * matrix->row_step + col * matrix->col_step;
                memcpy((char *)to + (size_t)(row * matrix->cols + col) * size,
                       (const char *)matrix->entry->data + (size_t)from * size, (size_t)run * size);
            }
        }
    }
}
