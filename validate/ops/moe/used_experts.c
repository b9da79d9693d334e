#include "validate/ops/moe/moe.h"

/* The ids of all routes, in host memory. */
static moebit_tensor routed_ids(moebit_runner *runner, const moebit_layer_arguments *layer,
                                moebit_tensor slots)
{
    moebit_tensor ids = {0};
    if (!moebit_layer_routes(layer)) {
        const char *name = moebit_present(&layer->call.topk_ids) ? "topk_ids" : "topk_packed";
        runner->status = moebit_file_view(runner->file, name, &ids, runner->error);
        return ids;
    }
    moebit_route_args route = layer->route;
    route.routed_scaling_factor = 1; /* it changes no id, and may be meant for the output */
    if (moebit_present(&route.gate_weight) && !moebit_present(&route.x))
        route.x = layer->call.x;
    ids = moebit_runner_host_tensor(runner, "routed ids", slots);
    route.topk_ids = moebit_runner_scratch(runner, "topk_ids_out", slots);
    slots.dtype = MOEBIT_DTYPE_F32;
    route.topk_weights = moebit_runner_scratch(runner, "topk_weights_out", slots);
    MOEBIT_RUNNER_CALL(runner, moebit_route, &route);
    if (moebit_count_elements(&slots) > 0)
        MOEBIT_RUNNER_CALL(runner, moebit_copy, ids.data, route.topk_ids.data,
                           moebit_count_bytes(&ids));
    return ids;
}

static int64_t count_experts(const moebit_layer_arguments *layer, int64_t local)
{
    if (layer->call.num_experts)
        return layer->call.num_experts;
    if (moebit_present(&layer->route.logits))
        return moebit_tensor_cols(&layer->route.logits);
    if (moebit_present(&layer->route.gate_weight))
        return moebit_tensor_rows(&layer->route.gate_weight);
    return moebit_present(&layer->call.expert_map) ? layer->call.expert_map.shape[0]
                                                   : layer->call.local_expert_offset + local;
}

/* Each id's index in the whole weights, or -1. False if the case's placement is not sound. */
static bool place_experts(const moebit_moe_args *call, int64_t local, const moebit_tensor *map)
{
    const moebit_tensor *given = &call->expert_map;
    int64_t experts = map->shape[0];
    if (moebit_present(given) ? given->dtype != MOEBIT_DTYPE_I32 || given->rank != 1 ||
                                    given->shape[0] != experts || call->local_expert_offset
                              : call->local_expert_offset + local > experts)
        return false;
    int32_t *places = map->data;
    for (int64_t id = 0; id < experts; id++) {
        int64_t place =
            moebit_present(given) ? ((int32_t *)given->data)[id] : id - call->local_expert_offset;
        places[id] = place >= 0 && place < local ? (int32_t)place : -1;
    }
    return true;
}

/* Sets `used` to 1 for the experts that are reached. Whether there is any. */
static bool mark_used(const moebit_tensor *ids, bool packed, const moebit_tensor *map,
                      int32_t *used)
{
    bool any = false;
    for (int64_t route = 0; route < moebit_count_elements(ids); route++) {
        double id = packed ? moebit_packed_id(ids, route) : moebit_element_value(ids, route);
        int32_t place =
            id >= 0 && id < (double)map->shape[0] ? ((int32_t *)map->data)[(int64_t)id] : -1;
        if (place >= 0)
            used[place] = any = true;
    }
    return any;
}

static moebit_tensor host_indices(moebit_runner *runner, const char *name, int64_t count)
{
    return moebit_runner_host_tensor(runner, name, moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, count));
}

void moebit_keep_used_experts(moebit_runner *runner, moebit_layer_arguments *layer,
                              moebit_tensor slots)
{
    int64_t total = layer->weights.w13.shape[0];
    int64_t local = total - layer->weights.num_shared_experts;
    int64_t experts = count_experts(layer, local);
    if (moebit_present(&layer->keep) || layer->call.replicas || layer->call.tile_tokens_dim ||
        local < 1 || total > MOEBIT_MAX_EXPERTS || experts > MOEBIT_MAX_EXPERTS)
        return;
    moebit_tensor ids = routed_ids(runner, layer, slots);
    moebit_tensor map = host_indices(runner, "narrowed expert_map", experts);
    moebit_tensor keep = host_indices(runner, "kept experts", total);
    int32_t *renamed = host_indices(runner, "renamed experts", total).data;
    if (!moebit_runner_ok(runner) || !moebit_is_index(ids.dtype) ||
        !place_experts(&layer->call, local, &map))
        return;

    /* The experts keep their order, on which an atomic sum depends. */
    int32_t count = 0;
    bool any = mark_used(&ids, moebit_present(&layer->call.topk_packed), &map, renamed);
    for (int32_t place = 0; place < total; place++) {
        bool kept = renamed[place] || place >= local || (place == 0 && !any);
        if (kept)
            ((int32_t *)keep.data)[count] = place;
        renamed[place] = kept ? count++ : -1;
    }
    for (int32_t *place = map.data; place < (int32_t *)map.data + experts; place++)
        *place = *place < 0 ? -1 : renamed[*place];

    layer->keep = moebit_tensor_1d(keep.data, keep.dtype, count);
    layer->weights.input_scales_of_all = true;
    layer->call.expert_map = map;
    layer->call.num_experts = (int32_t)experts;
    layer->call.local_expert_offset = 0;
}
