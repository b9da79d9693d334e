/* From the caller's loads to the three tables of redundant experts. */
#include "common/balance/placement.h"
#include "common/runtime/arguments.h"
#include "moebit/balance.h"

#include <stdlib.h>

typedef struct rebalancing {
    moebit_rebalance_args args;
    moebit_cluster cluster;
    moebit_replica *slots;
    double *totals;
    float *loads;
    int32_t *to_logical, *to_physical, *counts; /* the outputs, on the host */
} rebalancing;

void moebit_rebalance_defaults(moebit_rebalance_args *args, size_t size)
{
    const moebit_rebalance_args defaults = {.ranks = 1, .nodes = 1, .groups = 1};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool expect_table(moebit_context *context, const char *name, const moebit_tensor *table)
{
    return moebit_expect_tensor(context, name, table, MOEBIT_I32) &&
           moebit_expect_flat(context, name, table, MOEBIT_I32, moebit_elements(table));
}

static bool check_tensors(moebit_context *context, const moebit_rebalance_args *args)
{
    const moebit_tensor *table = &args->logical_to_physical;
    if (!expect_table(context, "physical_to_logical", &args->physical_to_logical) ||
        !expect_table(context, "logical_to_physical", table) ||
        !expect_table(context, "replica_count", &args->replica_count))
        return false;
    const int64_t experts = moebit_elements(&args->replica_count);
    const int64_t slots = moebit_elements(&args->physical_to_logical);
    const unsigned loads = MOEBIT_FLOATS | MOEBIT_INDICES | MOEBIT_OPTIONAL;
    return moebit_expect_range(context, "the number of experts", experts, 1, MOEBIT_MAX_EXPERTS) &&
           moebit_expect_range(context, "the number of slots", slots, experts,
                               MOEBIT_MAX_EXPERTS) &&
           moebit_expect_range(context, "the number of rows of logical_to_physical",
                               moebit_tensor_rows(table), experts, experts) &&
           moebit_expect_range(context, "the width of logical_to_physical",
                               moebit_tensor_cols(table), slots - experts + 1,
                               MOEBIT_MAX_EXPERTS) &&
           moebit_expect_flat(context, "placement", &args->placement,
                              MOEBIT_INDICES | MOEBIT_OPTIONAL, slots) &&
           moebit_expect_tensor(context, "load", &args->load, loads) &&
           moebit_expect_matrix(context, "load", &args->load, loads,
                                moebit_tensor_rows(&args->load),
                                moebit_present(&args->placement) ? slots : experts);
}

static bool check_cluster(moebit_context *context, const moebit_rebalance_args *args,
                          moebit_cluster *cluster)
{
    if (!moebit_expect_range(context, "ranks", args->ranks, 1, INT32_MAX) ||
        !moebit_expect_range(context, "nodes", args->nodes, 1, INT32_MAX) ||
        !moebit_expect_range(context, "groups", args->groups, 1, INT32_MAX))
        return false;
    const bool by_node = args->groups % args->nodes == 0;
    *cluster = (moebit_cluster){(int32_t)moebit_elements(&args->replica_count),
                                (int32_t)moebit_elements(&args->physical_to_logical),
                                by_node ? args->groups : 1, by_node ? args->nodes : 1, args->ranks};
    return moebit_expect_multiple(context, "the number of slots", cluster->slots, args->ranks,
                                  "the ranks") &&
           moebit_expect_multiple(context, "ranks", args->ranks, args->nodes, "the nodes") &&
           moebit_expect_multiple(context, "the number of experts", cluster->experts, args->groups,
                                  "the groups");
}

/* The placement in use, with each expert's replicas numbered in the order of their slots. */
static bool read_placement(moebit_context *context, rebalancing *work)
{
    const int32_t experts = work->cluster.experts;
    const moebit_view given = moebit_fetch(context, &work->args.placement);
    for (int32_t slot = 0; moebit_ok(context) && slot < work->cluster.slots; slot++) {
        const int64_t expert =
            moebit_has(given) ? moebit_load_index(given, 0, slot) : slot % experts;
        if (moebit_expect_range(context, "an entry of placement", expert, 0, experts - 1))
            work->slots[slot] = (moebit_replica){(int32_t)expert, work->counts[expert]++};
    }
    free(given.data);
    for (int32_t expert = 0; moebit_ok(context) && expert < experts; expert++)
        if (work->counts[expert] == 0)
            return moebit_invalid(context, "placement gives expert %d no slot", expert);
    return moebit_ok(context);
}

/* Counts add up exactly in double precision, so the order of steps and ranks cannot matter. */
static bool add_loads(moebit_context *context, rebalancing *work)
{
    const moebit_tensor *load = &work->args.load;
    const int64_t cols = moebit_tensor_cols(load);
    const moebit_view given = moebit_fetch(context, load);
    for (int64_t i = 0; moebit_ok(context) && i < moebit_elements(load); i++) {
        const double value = MOEBIT_ONLY(load->dtype) & MOEBIT_INDICES
                                 ? (double)moebit_load_index(given, i / cols, i % cols)
                                 : moebit_load(given, i / cols, i % cols);
        if (!(value >= 0 && value <= FLT_MAX))
            moebit_fail(context, MOEBIT_INVALID,
                        "load holds %g; it must be finite and not negative", value);
        work->totals[work->slots[i % cols].expert] += value;
    }
    free(given.data);
    for (int32_t expert = 0; expert < work->cluster.experts; expert++)
        work->loads[expert] = (float)fmin(work->totals[expert], FLT_MAX);
    return moebit_ok(context);
}

static void deliver(moebit_context *context, const moebit_tensor *table, const int32_t *entries)
{
    context->backend.copy(context, table->data, entries,
                          (size_t)moebit_elements(table) * sizeof *entries);
}

static void write_tables(moebit_context *context, const rebalancing *work)
{
    const moebit_rebalance_args *args = &work->args;
    const int64_t width = moebit_tensor_cols(&args->logical_to_physical);
    memset(work->to_physical, 0xFF, (size_t)(work->cluster.experts * width) * sizeof(int32_t));
    memset(work->counts, 0, (size_t)work->cluster.experts * sizeof(int32_t));
    for (int32_t slot = 0; slot < work->cluster.slots; slot++) {
        const moebit_replica held = work->slots[slot];
        work->to_logical[slot] = held.expert;
        work->to_physical[held.expert * width + held.number] = slot;
        work->counts[held.expert]++;
    }
    deliver(context, &args->physical_to_logical, work->to_logical);
    deliver(context, &args->logical_to_physical, work->to_physical);
    deliver(context, &args->replica_count, work->counts);
    moebit_wait(context);
}

/* False if memory runs out; other failures are the context's. */
static bool rebalance(moebit_context *context, rebalancing *work)
{
    if (!work->slots || !work->totals || !work->loads || !work->to_logical || !work->to_physical ||
        !work->counts)
        return false;
    if (read_placement(context, work) && moebit_present(&work->args.load) &&
        add_loads(context, work) &&
        !moebit_place_replicas(&work->cluster, work->loads, work->slots))
        return false;
    if (moebit_ok(context))
        write_tables(context, work);
    return true;
}

moebit_status moebit_rebalance(moebit_context *context, const moebit_rebalance_args *args)
{
    rebalancing work;
    moebit_rebalance_defaults(&work.args, sizeof work.args);
    if (!moebit_begin(context, "rebalance") ||
        !moebit_adopt(context, &work.args, sizeof work.args, args) ||
        !check_tensors(context, &work.args) || !check_cluster(context, &work.args, &work.cluster))
        return moebit_end(context);
    const size_t experts = (size_t)work.cluster.experts, slots = (size_t)work.cluster.slots;
    work.slots = calloc(slots, sizeof *work.slots);
    work.totals = calloc(experts, sizeof *work.totals);
    work.loads = calloc(experts, sizeof *work.loads);
    work.to_logical = calloc(slots, sizeof(int32_t));
    work.to_physical =
        calloc((size_t)moebit_elements(&work.args.logical_to_physical), sizeof(int32_t));
    work.counts = calloc(experts, sizeof(int32_t));
    if (!rebalance(context, &work))
        moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "no memory for the tables of %zu slots", slots);
    free(work.slots);
    free(work.totals);
    free(work.loads);
    free(work.to_logical);
    free(work.to_physical);
    free(work.counts);
    return moebit_end(context);
}
