/* A layer with redundant experts, of which the case holds each expert once. */
#include "validate/ops/moe.h"

static moebit_tensor keep_for_slots(moebit_job *job, const moebit_tensor *placement,
                                    int64_t experts, int64_t shared)
{
    int64_t slots = placement->shape[0];
    moebit_tensor keep = moebit_job_host_tensor(
        job, "experts of the slots", moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, slots + shared));
    for (int64_t i = 0; moebit_job_ok(job) && i < slots + shared; i++)
        moebit_element_put(&keep, i,
                           i < slots ? moebit_element_bits(placement, i)
                                     : (uint64_t)(experts + i - slots));
    return keep;
}

static void fill_slots(moebit_job *job, moebit_layer_arguments *layer)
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
        moebit_job_refuse(
            job, "with num_redundant_experts or physical_to_logical the weights hold every logical "
                 "expert once, and there is no keep, expert_map or local_expert_offset");
    if (!moebit_slots_fit(job, experts, redundant))
        return;
    moebit_rebalance_args policy;
    moebit_rebalance_defaults(&policy, sizeof policy);
    moebit_shape_replica_tables(&policy, experts, redundant);
    policy.placement = layer->placement;
    policy.physical_to_logical =
        moebit_job_host_tensor(job, "placement in use", policy.physical_to_logical);
    policy.logical_to_physical =
        moebit_job_host_tensor(job, "slots of the experts", policy.logical_to_physical);
    policy.replica_count = moebit_job_host_tensor(job, "slot counts", policy.replica_count);
    MOEBIT_JOB_CALL(job, moebit_rebalance, &policy);
    if (!moebit_present(&replicas->logical_to_physical))
        replicas->logical_to_physical = policy.logical_to_physical;
    if (!moebit_present(&replicas->replica_count))
        replicas->replica_count = policy.replica_count;
    layer->keep = keep_for_slots(job, &policy.physical_to_logical, experts, shared);
    call->num_experts = (int32_t)(experts + redundant);
}

void moebit_connect_replicas(moebit_job *job, moebit_layer_arguments *layer)
{
    moebit_replicas_args *replicas = &layer->replicas;
    if (moebit_job_ok(job) && (layer->redundant || moebit_present(&layer->placement)))
        fill_slots(job, layer);
    if (!moebit_present(&replicas->logical_to_physical) &&
        !moebit_present(&replicas->replica_count))
        return;
    moebit_job_stage(job, "logical_to_physical", &replicas->logical_to_physical, MOEBIT_DENSE);
    moebit_job_stage(job, "replica_count", &replicas->replica_count, MOEBIT_DENSE);
    layer->call.replicas = replicas;
}
