/* Redundant experts: the choice of replicas, and rebalancing. */
#include "validate/ops/ops.h"

#include <inttypes.h>

#define MOST_LOAD 200

typedef struct arguments {
    moebit_replicas_args choice;
    moebit_rebalance_args policy;
    moebit_tensor placement; /* that the choice's tables came from */
    int32_t experts, redundant;
} arguments;

static const moebit_field redundancy_fields[] = {
    {MOEBIT_INTEGER("num_redundant_experts", redundant), .flags = MOEBIT_REQUIRED,
     .samples = "0 1 4 7"},
    {0},
};

static const moebit_field choice_fields[] = {
    {MOEBIT_INTEGER("real_tokens", choice.real_tokens), .samples = "0 3"},
    {MOEBIT_INPUT("topk_ids", choice.topk_ids), .flags = MOEBIT_REQUIRED | MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("logical_to_physical", choice.logical_to_physical),
     .flags = MOEBIT_REQUIRED | MOEBIT_AS_I32 | MOEBIT_DENSE},
    {MOEBIT_INPUT("replica_count", choice.replica_count),
     .flags = MOEBIT_REQUIRED | MOEBIT_AS_I32 | MOEBIT_DENSE},
    {MOEBIT_INPUT("physical_to_logical", placement), .flags = MOEBIT_AS_I32 | MOEBIT_ON_HOST},
    {MOEBIT_OUTPUT("topk_ids"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("expert_load"), .flags = MOEBIT_DENSE | MOEBIT_PARTIAL},
    {0},
};

static const moebit_field policy_fields[] = {
    {MOEBIT_INTEGER("num_experts", experts), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INTEGER("ranks", policy.ranks), .samples = "2 4 6"},
    {MOEBIT_INTEGER("nodes", policy.nodes), .samples = "2"},
    {MOEBIT_INTEGER("groups", policy.groups), .samples = "2 3 4"},
    {MOEBIT_INPUT("expert_load", policy.load)},
    {MOEBIT_INPUT("physical_to_logical", policy.placement), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("physical_to_logical"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("logical_to_physical"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("replica_count"), .flags = MOEBIT_DENSE},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_replicas_defaults(&args->choice, sizeof args->choice);
    moebit_rebalance_defaults(&args->policy, sizeof args->policy);
}

bool moebit_slots_fit(moebit_runner *runner, int64_t experts, int64_t redundant)
{
    if (experts < 1 || redundant < 0 || experts + redundant > MOEBIT_MAX_EXPERTS)
        moebit_runner_refuse(runner,
                             "%" PRId64 " experts in %" PRId64
                             " slots: each needs a slot, and there can be 1 to %d",
                             experts, experts + redundant, MOEBIT_MAX_EXPERTS);
    return moebit_runner_ok(runner);
}

void moebit_shape_replica_tables(moebit_rebalance_args *policy, int64_t experts, int64_t redundant)
{
    policy->physical_to_logical = moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts + redundant);
    policy->logical_to_physical = moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, experts, redundant + 1);
    policy->replica_count = moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts);
}

/* The choice reads only the two tables, so a placement beside them must say the same. */
static void check_placement(moebit_runner *runner, const moebit_tensor *placement)
{
    moebit_tensor table, counts;
    if (!moebit_present(placement) || !moebit_runner_ok(runner) ||
        moebit_file_view(runner->file, "logical_to_physical", &table, NULL) != MOEBIT_OK ||
        moebit_file_view(runner->file, "replica_count", &counts, NULL) != MOEBIT_OK)
        return;
    const int64_t width = moebit_tensor_cols(&table);
    for (int64_t at = 0; at < moebit_count_elements(&table); at++) {
        const int64_t expert = at / width;
        const double slot = moebit_element_value(&table, at);
        if ((double)(at % width) >= moebit_element_value(&counts, expert))
            continue;
        if (slot < 0 || slot >= (double)moebit_count_elements(placement) ||
            moebit_element_value(placement, (int64_t)slot) != (double)expert)
            moebit_runner_refuse(
                runner, "physical_to_logical and logical_to_physical disagree on slot %.0f", slot);
    }
}

static void choose(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_replicas_args *call = &args->choice;
    int64_t experts = moebit_tensor_rows(&call->logical_to_physical);
    if (!moebit_slots_fit(runner, experts, args->redundant))
        return;
    call->physical_ids = moebit_runner_output(
        runner, "out.topk_ids", moebit_matrix_like(&call->topk_ids, MOEBIT_DTYPE_I32), 0);
    call->expert_load = moebit_runner_output(
        runner, "out.expert_load",
        moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts + args->redundant), 0);
    MOEBIT_RUNNER_CALL(runner, moebit_choose_replicas, call);
    check_placement(runner, &args->placement);
}

static void rebalance(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_rebalance_args *call = &args->policy;
    if (!moebit_slots_fit(runner, args->experts, args->redundant))
        return;
    moebit_shape_replica_tables(call, args->experts, args->redundant);
    call->physical_to_logical =
        moebit_runner_output(runner, "out.physical_to_logical", call->physical_to_logical, 0);
    call->logical_to_physical =
        moebit_runner_output(runner, "out.logical_to_physical", call->logical_to_physical, 0);
    call->replica_count = moebit_runner_output(runner, "out.replica_count", call->replica_count, 0);
    MOEBIT_RUNNER_CALL(runner, moebit_rebalance, call);
}

static bool slots_fit(moebit_generator *generator, int64_t experts, int64_t redundant)
{
    if (experts + redundant > MOEBIT_MAX_EXPERTS && moebit_generator_ok(generator))
        generator->status = moebit_error_set(generator->error, MOEBIT_INVALID,
                                             "there can be at most %d slots", MOEBIT_MAX_EXPERTS);
    return moebit_generator_ok(generator);
}

void moebit_make_placement(moebit_generator *generator, int64_t experts, int64_t redundant)
{
    if (!slots_fit(generator, experts, redundant))
        return;
    moebit_random random = moebit_tensor_stream(generator, "physical_to_logical");
    moebit_tensor placement =
        moebit_make_zeros(generator, "physical_to_logical",
                          moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, experts + redundant));
    for (int64_t slot = 0; slot < moebit_count_elements(&placement); slot++) {
        int64_t other = moebit_random_between(&random, 0, slot);
        int64_t expert = slot < experts ? slot : moebit_random_between(&random, 0, experts - 1);
        moebit_element_put(&placement, slot, moebit_element_bits(&placement, other));
        moebit_element_put(&placement, other, (uint64_t)expert);
    }
}

void moebit_make_replica_tables(moebit_generator *generator, int64_t experts, int64_t redundant)
{
    if (!slots_fit(generator, experts, redundant))
        return;
    moebit_rebalance_args policy;
    moebit_rebalance_defaults(&policy, sizeof policy);
    moebit_shape_replica_tables(&policy, experts, redundant);
    policy.logical_to_physical =
        moebit_make_zeros(generator, "logical_to_physical", policy.logical_to_physical);
    policy.replica_count = moebit_make_zeros(generator, "replica_count", policy.replica_count);
    policy.placement = policy.physical_to_logical =
        moebit_made_tensor(generator, "physical_to_logical");
    if (moebit_generator_ok(generator))
        generator->status = moebit_context_status(generator->converter,
                                                  moebit_rebalance(generator->converter, &policy),
                                                  generator->error);
}

static void make_choice(moebit_generator *generator, void *given)
{
    arguments *args = given;
    int64_t experts = generator->shape.experts;
    if (!moebit_key_given(generator, "num_redundant_experts"))
        args->redundant = (int32_t)moebit_parts(experts, 8);
    moebit_make_placement(generator, experts, args->redundant);
    moebit_make_replica_tables(generator, experts, args->redundant);
    moebit_make_ids(generator, "topk_ids",
                    moebit_tensor_2d(NULL, moebit_draw_index_type(generator), generator->tokens,
                                     generator->shape.top_k),
                    experts);
}

static void make_loads(moebit_generator *generator, void *given)
{
    arguments *args = given;
    moebit_rebalance_args *call = &args->policy;
    if (args->experts == 0)
        args->experts = generator->shape.experts * (generator->randomized ? call->groups : 1);
    if (generator->randomized)
        call->ranks *= call->nodes;
    if (!moebit_key_given(generator, "num_redundant_experts"))
        args->redundant = (int32_t)moebit_parts(args->experts, 8);
    if (call->ranks > 0 &&
        (generator->randomized || !moebit_key_given(generator, "num_redundant_experts")))
        args->redundant =
            (int32_t)(moebit_whole_parts((int64_t)args->experts + args->redundant, call->ranks) -
                      args->experts);
    bool placed = moebit_draw_one_in(generator, 2, false);
    if (placed)
        moebit_make_placement(generator, args->experts, args->redundant);
    if (moebit_draw_one_in(generator, 8, false) ||
        !slots_fit(generator, args->experts, args->redundant))
        return;
    moebit_tensor load =
        moebit_tensor_2d(NULL, moebit_draw_index_type(generator), generator->tokens,
                         args->experts + (placed ? args->redundant : 0));
    load = moebit_make_zeros(generator, "expert_load", load);
    moebit_random random = moebit_tensor_stream(generator, "expert_load");
    for (int64_t i = 0; i < moebit_count_elements(&load); i++)
        moebit_element_put(&load, i, (uint64_t)moebit_random_between(&random, 0, MOST_LOAD));
}

static bool reads_whole_batch(const moebit_file *file, const void *args,
                              const moebit_numerics *numerics)
{
    (void)file, (void)args, (void)numerics;
    return true;
}

const moebit_operation moebit_replicas_operation = {
    .name = "balance",
    .kind = "replicas",
    .arguments_size = sizeof(arguments),
    .groups = {{redundancy_fields, 0}, {choice_fields, 0}},
    .rounds = 60,
    .defaults = defaults,
    .run = choose,
    .make = make_choice,
    .reads_whole_batch = reads_whole_batch,
};

const moebit_operation moebit_rebalance_operation = {
    .name = "balance",
    .kind = "rebalance",
    .arguments_size = sizeof(arguments),
    .groups = {{redundancy_fields, 0}, {policy_fields, 0}},
    .rounds = 60,
    .defaults = defaults,
    .run = rebalance,
    .make = make_loads,
    .reads_whole_batch = reads_whole_batch,
};
