/* A layer with redundant experts, of which the case holds each expert once. */
#include "validate/ops/moe/moe.h"

static moebit_tensor keep_for_slots(moebit_runner *runner, const moebit_tensor *placement,
                                    int64_t experts, int64_t shared)
{
    int64_t slots = placement->shape[0];
    moebit_tensor keep = moebit_runner_host_tensor(
        runner, "experts of the slots", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, slots + shared));
    for (int64_t i = 0; moebit_runner_ok(runner) && i < slots + shared; i++)
        moebit_element_put(&keep, i,
                           i < slots ? moebit_element_bits(placement, i)
                                     : (uint64_t)(experts + i - slots));
    return keep;
}

static void fill_slots(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_moe_args *call = &layer->call;
    moebit_replicas_args *replicas = &layer->replicas;
    int64_t shared = layer->weights.num_shared_experts,
            experts = layer->weights.w13.shape[0] - shared;
    int64_t redundant = layer->redundant;
    if (moebit_present(&layer->placement) && redundant == 0)
        redundant = moebit_count_elements(&layer->placement) - experts;
    if (moebit_present(&layer->keep) || moebit_present(&call->expert_map) ||
        call->local_expert_offset || (call->num_experts && call->num_experts != experts))
        moebit_runner_refuse(
            runner,
            "with num_redundant_experts or physical_to_logical the weights hold every logical "
            "expert once, and there is no keep, expert_map or local_expert_offset");
    if (!moebit_slots_fit(runner, experts, redundant))
        return;
    moebit_rebalance_args policy;
    moebit_rebalance_defaults(&policy, sizeof policy);
    moebit_shape_replica_tables(&policy, experts, redundant);
    policy.placement = layer->placement;
    policy.physical_to_logical =
        moebit_runner_host_tensor(runner, "placement in use", policy.physical_to_logical);
    policy.logical_to_physical =
        moebit_runner_host_tensor(runner, "slots of the experts", policy.logical_to_physical);
    policy.replica_count = moebit_runner_host_tensor(runner, "slot counts", policy.replica_count);
    MOEBIT_RUNNER_CALL(runner, moebit_rebalance, &policy);
    if (!moebit_present(&replicas->logical_to_physical))
        replicas->logical_to_physical = policy.logical_to_physical;
    if (!moebit_present(&replicas->replica_count))
        replicas->replica_count = policy.replica_count;
    layer->keep = keep_for_slots(runner, &policy.physical_to_logical, experts, shared);
    call->num_experts = (int32_t)(experts + redundant);
}

void moebit_connect_replicas(moebit_runner *runner, moebit_layer_arguments *layer)
{
    moebit_replicas_args *replicas = &layer->replicas;
    if (moebit_runner_ok(runner) && (layer->redundant || moebit_present(&layer->placement)))
        fill_slots(runner, layer);
    if (!moebit_present(&replicas->logical_to_physical) &&
        !moebit_present(&replicas->replica_count))
        return;
    moebit_runner_stage(runner, "logical_to_physical", &replicas->logical_to_physical,
                        MOEBIT_DENSE);
    moebit_runner_stage(runner, "replica_count", &replicas->replica_count, MOEBIT_DENSE);
    layer->call.replicas = replicas;
}
