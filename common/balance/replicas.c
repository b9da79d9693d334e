#include "common/balance/replicas.h"

void moebit_replicas_defaults(moebit_replicas_args *args, size_t size)
{
    const moebit_replicas_args defaults = {.real_tokens = INT32_MAX};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

bool moebit_replicas_check(moebit_context *context, const moebit_replicas_args *given,
                           moebit_replica_tables *tables)
{
    moebit_replicas_args args;
    moebit_replicas_defaults(&args, sizeof args);
    const moebit_tensor *table = &args.logical_to_physical, *load = &args.expert_load;
    if (!moebit_adopt(context, &args, sizeof args, given) ||
        !moebit_expect_tensor(context, "logical_to_physical", table, MOEBIT_I32) ||
        !moebit_expect_tensor(context, "expert_load", load, MOEBIT_I32 | MOEBIT_OPTIONAL))
        return false;
    const int64_t experts = moebit_tensor_rows(table), width = moebit_tensor_cols(table);
    const int64_t slots = moebit_present(load) ? moebit_elements(load) : experts;
    if (!moebit_expect_range(context, "the number of rows of logical_to_physical", experts, 1,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "the width of logical_to_physical", width, 1,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_flat(context, "logical_to_physical", table, MOEBIT_I32, experts * width) ||
        !moebit_expect_flat(context, "replica_count", &args.replica_count, MOEBIT_I32, experts) ||
        !moebit_expect_range(context, "the length of expert_load", slots, experts,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_flat(context, "expert_load", load, MOEBIT_I32 | MOEBIT_OPTIONAL, slots) ||
        !moebit_expect_range(context, "real_tokens", args.real_tokens, 0, INT32_MAX))
        return false;
    *tables = (moebit_replica_tables){
        .slots = table->data,
        .counts = args.replica_count.data,
        .experts = (int32_t)experts,
        .width = (int32_t)width,
        .load = moebit_address_of(load),
        .load_slots = (int32_t)slots,
        .real_tokens = args.real_tokens,
    };
    return true;
}

static void compose(moebit_context *context, const void *opaque)
{
    moebit_slots_job job = *(const moebit_slots_job *)opaque;
    job.route_experts = moebit_take(context, job.rows * job.cols, sizeof *job.route_experts);
    MOEBIT_RUN(context, slots, &job);
}

static bool plan(moebit_context *context, const moebit_replicas_args *args, moebit_slots_job *job)
{
    const moebit_tensor *ids = &args->topk_ids;
    if (!moebit_expect_tensor(context, "topk_ids", ids, MOEBIT_INDICES))
        return false;
    *job = (moebit_slots_job){
        .rows = moebit_tensor_rows(ids),
        .cols = moebit_tensor_cols(ids),
        .top_k = (int32_t)moebit_tensor_cols(ids),
        .ids = moebit_view_of(ids),
        .route_ids = args->physical_ids.data,
    };
    return moebit_replicas_check(context, args, &job->replicas) &&
           moebit_expect_flat(context, "physical_ids", &args->physical_ids, MOEBIT_I32,
                              moebit_elements(ids));
}

moebit_status moebit_choose_replicas(moebit_context *context, const moebit_replicas_args *args)
{
    moebit_replicas_args call;
    moebit_slots_job job;
    moebit_replicas_defaults(&call, sizeof call);
    if (moebit_begin(context, "choose_replicas") &&
        moebit_adopt(context, &call, sizeof call, args) && plan(context, &call, &job))
        moebit_execute(context, compose, &job);
    return moebit_end(context);
}
