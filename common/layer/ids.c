/* Experts that a caller of the unsplit layer names, and that exist nowhere. */
#include "common/layer/ids.h"

#include "common/layer/unowned_ids.h"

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

static bool expect_no(moebit_context *context, moebit_id_fault fault)
{
    return !*fault.message || moebit_invalid(context, "%s", fault.message);
}

bool moebit_moe_check_ids(moebit_context *context, const moebit_moe_plan *plan, bool reads_tensors)
{
    const moebit_moe_args *args = &plan->args;
    if (args->route && !check_router_width(context, plan))
        return false;
    if (!reads_tensors || context->backend.device_memory)
        return true;
    const int32_t local = args->weights->experts - args->weights->shared_experts;
    if (moebit_present(&args->expert_map) &&
        !expect_no(context, moebit_find_unowned_entry(&args->expert_map, local)))
        return false;
    const bool packed = moebit_present(&args->topk_packed);
    const int64_t experts = args->replicas ? plan->replicas.experts : plan->num_experts;
    if (args->route)
        return moebit_route_check_hashed_ids(context, &plan->route);
    return expect_no(context, moebit_find_unowned_id(packed ? &args->topk_packed : &args->topk_ids,
                                                     packed, experts));
}
