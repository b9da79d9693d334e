/* Ids in host memory that name no expert. The core cannot read those on a device, so the tools also
 * look at a case's before they go there. */
#ifndef MOEBIT_COMMON_LAYER_UNOWNED_IDS_H
#define MOEBIT_COMMON_LAYER_UNOWNED_IDS_H

#include "moebit/tensor.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct moebit_id_fault {
    char message[224]; /* empty if there is none */
} moebit_id_fault;

/* `ids` is I32 or I64 [T, K], and holds words of topk_packed if `packed`. */
static inline moebit_id_fault moebit_find_unowned_id(const moebit_tensor *ids, bool packed,
                                                     int64_t experts)
{
    moebit_id_fault fault = {""};
    const int64_t tokens = moebit_tensor_rows(ids), slots = moebit_tensor_cols(ids);
    const int64_t stride = ids->row_stride ? ids->row_stride : slots;
    for (int64_t token = 0; token < tokens; token++) {
        for (int64_t at = token * stride; at < token * stride + slots; at++) {
            const int64_t word = ids->dtype == MOEBIT_DTYPE_I64 ? ((const int64_t *)ids->data)[at]
                                                                : ((const int32_t *)ids->data)[at];
            const int64_t id = packed ? word >> 16 : word;
            if (id < experts)
                continue;
            (void)snprintf(fault.message, sizeof fault.message,
                           "token %" PRId64 " has the id %" PRId64
                           " in %s, which no rank owns: there are %" PRId64
                           " experts; let num_experts count those of all ranks, or mark an empty "
                           "slot with -1",
                           token, id, packed ? "topk_packed" : "topk_ids", experts);
            return fault;
        }
    }
    return fault;
}

/* `map` is I32 and dense, and `local` counts the routed experts in the weights. */
static inline moebit_id_fault moebit_find_unowned_entry(const moebit_tensor *map, int64_t local)
{
    moebit_id_fault fault = {""};
    const int64_t count = moebit_tensor_rows(map) * moebit_tensor_cols(map);
    for (int64_t id = 0; id < count && !*fault.message; id++)
        if (((const int32_t *)map->data)[id] < -1 || ((const int32_t *)map->data)[id] >= local)
            (void)snprintf(fault.message, sizeof fault.message,
                           "expert_map sends the id %" PRId64 " to the index %" PRId32
                           ", but the weights have %" PRId64
                           " routed experts; mark another rank's expert with -1",
                           id, ((const int32_t *)map->data)[id], local);
    return fault;
}

#endif
