/* A block's tensors that belong to no expert: the router's, and the norms' weights. */
#include "validate/checkpoint/import.h"

#include "validate/case/elements.h"

/* A router keeps its float type, or is decoded to F32. A layer without one gets zeros. */
static moebit_status add_router(const moebit_layer_import *all, const char *name,
                                const moebit_linear *router, moebit_tensor *tensor,
                                moebit_error *error)
{
    bool plain = router->rows && !moebit_is_quantized(router->format);
    *tensor =
        moebit_tensor_2d(NULL, plain ? router->grids[MOEBIT_ROLE_WEIGHT].dtype : MOEBIT_DTYPE_F32,
                         router->rows ? router->rows : 1, all->about.hidden_size);
    MOEBIT_PROPAGATE(moebit_file_add(all->routed.file, name, tensor, error));
    if (plain)
        moebit_linear_copy(router, MOEBIT_ROLE_WEIGHT, 1, 1, tensor);
    return plain || !router->rows
               ? MOEBIT_OK
               : moebit_linear_decode(all->routed.context, router, tensor, &(float){0}, error);
}

/* Copies `rows` from `first` on of an entry that has `total`; with 0 rows, all as a vector. */
static moebit_status add_copy(const moebit_import *job, const char *name, const moebit_entry *entry,
                              int64_t first, int64_t rows, int64_t total, moebit_tensor *tensor,
                              moebit_error *error)
{
    if (!entry)
        return MOEBIT_OK;
    size_t size = moebit_dtype_size(entry->dtype);
    int64_t cols = (int64_t)(entry->bytes / size) / total;
    *tensor = rows ? moebit_tensor_2d(NULL, entry->dtype, rows, cols)
                   : moebit_tensor_1d(NULL, entry->dtype, cols);
    MOEBIT_PROPAGATE(moebit_file_add(job->file, name, tensor, error));
    memcpy(tensor->data, (const char *)entry->data + (size_t)(first * cols) * size,
           (size_t)moebit_count_bytes(tensor));
    return MOEBIT_OK;
}

/* Only the norm of the experts' rows has a gain_center of its own in a case. */
static moebit_status add_center(const moebit_import *job, const char *name, moebit_tensor *gain,
                                moebit_error *error)
{
    if (!moebit_present(gain) || job->layer.model.gain_center == 0)
        return MOEBIT_OK;
    moebit_tensor wide = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, gain->shape[0]);
    MOEBIT_PROPAGATE(moebit_file_add(job->file, "wide", &wide, error));
    for (int64_t i = 0; i < wide.shape[0]; i++)
        ((float *)wide.data)[i] =
            (float)moebit_element_value(gain, i) + job->layer.model.gain_center;
    *gain = wide;
    MOEBIT_PROPAGATE(moebit_file_add(job->file, name, gain, error));
    memcpy(gain->data, wide.data, (size_t)moebit_count_bytes(gain));
    moebit_file_remove(job->file, "wide");
    return MOEBIT_OK;
}

static moebit_status add_vectors(moebit_layer_import *all, moebit_error *error)
{
#define VECTOR_NAME(id, name, ...) #name,
    static const char *const names[] = {MOEBIT_VECTORS(VECTOR_NAME)};
    const moebit_import *job = &all->routed;
    const moebit_stored_layer *layer = &job->layer;
    moebit_tensor added[MOEBIT_VECTOR_COUNT] = {0};
    for (int i = 0; i < MOEBIT_VECTOR_COUNT; i++) {
        bool each = i == MOEBIT_VECTOR_EXPERT_NORM;
        MOEBIT_PROPAGATE(add_copy(job, names[i], layer->vectors[i], each ? layer->first_local : 0,
                                  each ? layer->local : i == MOEBIT_VECTOR_SHARED_NORM,
                                  each ? layer->routed : 1, &added[i], error));
        if (i == MOEBIT_VECTOR_GATE_NORM || i == MOEBIT_VECTOR_LATENT_IN_NORM ||
            i == MOEBIT_VECTOR_LATENT_OUT_NORM)
            MOEBIT_PROPAGATE(add_center(job, names[i], &added[i], error));
    }
    all->route.routing_bias = added[MOEBIT_VECTOR_ROUTING_BIAS];
    all->route.per_expert_scale = added[MOEBIT_VECTOR_PER_EXPERT_SCALE];
    all->route.gate_norm_weight = added[MOEBIT_VECTOR_GATE_NORM];
    all->latent_in_norm_weight = added[MOEBIT_VECTOR_LATENT_IN_NORM];
    return MOEBIT_OK;
}

moebit_status moebit_import_router(moebit_layer_import *all, moebit_error *error)
{
    const moebit_import *job = &all->routed;
    const moebit_stored_layer *layer = &job->layer;
    moebit_route_args *route = &all->route;
    *route = layer->model.route;
    if (layer->router.format != MOEBIT_FORMAT_BF16)
        route->logits_dtype = MOEBIT_PRECISION_F32;
    MOEBIT_PROPAGATE(add_router(all, "gate_weight", &layer->router, &route->gate_weight, error));
    MOEBIT_PROPAGATE(add_copy(job, "gate_bias", layer->router.grids[MOEBIT_ROLE_BIAS].entry, 0, 0,
                              1, &route->gate_bias, error));
    if (layer->shared_router.rows)
        MOEBIT_PROPAGATE(add_router(all, "shared_gate_weight", &layer->shared_router,
                                    &(moebit_tensor){0}, error));
    int64_t rows = all->about.hash_table_rows;
    MOEBIT_PROPAGATE(
        add_copy(job, "hash_table", layer->hash_table, 0, rows, rows, &route->hash_table, error));
    return add_vectors(all, error);
}
