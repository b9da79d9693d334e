/* Experts that a caller of the unsplit layer names, and that exist nowhere. */
#include "common/layer/ids.h"

#include <inttypes.h>

static bool check_router_width(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const int32_t local = args->weights->experts - args->weights->shared_experts;
    const bool is_one_rank = args->num_experts != 0 || args->local_expert_offset != 0 ||
                             args->replicas || moebit_present(&args->expert_map);
    return is_one_rank || plan->num_experts == local ||
           moebit_invalid(context,
                          "the router has %d experts, but the weights have %d; if they are one "
                          "rank's part, say so with num_experts",
                          plan->num_experts, local);
}

static bool check_given_ids(moebit_context *context, const moebit_moe_plan *plan)
{
    const moebit_moe_args *args = &plan->args;
    const bool packed = moebit_present(&args->topk_packed);
    const moebit_tensor *ids = packed ? &args->topk_packed : &args->topk_ids;
    const int64_t experts = args->replicas ? plan->replicas.experts : plan->num_experts;
    for (int64_t token = 0; token < plan->tokens; token++) {
        for (int64_t slot = 0; slot < plan->top_k; slot++) {
            const int64_t at = token * moebit_stride(ids) + slot;
            const int64_t word = ids->dtype == MOEBIT_DTYPE_I64 ? ((const int64_t *)ids->data)[at]
                                                                : ((const int32_t *)ids->data)[at];
            const int64_t id = packed ? word >> 16 : word;
            if (id >= experts)
                return moebit_invalid(context,
                                      "token %" PRId64 " has the id %" PRId64
                                      " in %s, which no rank owns: there are %" PRId64
                                      " experts; let num_experts count those of all ranks, or mark "
                                      "an empty slot with -1",
                                      token, id, packed ? "topk_packed" : "topk_ids", experts);
        }
    }
    return true;
}

bool moebit_moe_check_ids(moebit_context *context, const moebit_moe_plan *plan, bool reads_tensors)
{
    if (plan->args.route)
        return check_router_width(context, plan);
    return !reads_tensors || context->backend.device_memory || check_given_ids(context, plan);
}
