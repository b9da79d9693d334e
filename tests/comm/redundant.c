/* Redundant experts across ranks: run, gather the loads, rebalance, and run again. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"

/* Each rank counts the routes of its own tokens in its row of `loads`. */
static void run_on_slots(const whole_layer *l, const moebit_rebalance_args *tables,
                         moebit_tensor loads)
{
    moebit_weights *weights[MAX_RANKS];
    moebit_finalize_args got[MAX_RANKS];
    whole_layer placed = *l;
    moebit_replicas_args replicas;
    moebit_replicas_defaults(&replicas, sizeof replicas);
    placed.weights.keep = tables->physical_to_logical.data;
    placed.moe.num_experts = placed.weights.keep_count = (int32_t)cols_of(loads);
    placed.moe.replicas = &replicas;
    fill(loads, 0);
    EACH_PLAYED (rank) {
        replicas.logical_to_physical = tables->logical_to_physical;
        replicas.replica_count = tables->replica_count,
        replicas.expert_load = slice(loads, rank, 1);
        stage(&replicas.logical_to_physical), stage(&replicas.replica_count),
            stage(&replicas.expert_load);
        assert_started(start_split(&placed, scheme_of(MOEBIT_SCHEME_EP_PER_ROUTE), rank,
                                   &weights[rank], &got[rank]));
    }
    wait_for_all();
    EACH_PLAYED (rank) {
        moebit_weights_destroy(device, weights[rank]);
        assert_same_outputs(got[rank], l->finalize,
                            tokens_of(MOEBIT_SCHEME_EP_PER_ROUTE, l->tokens, rank));
    }
}

static moebit_tensor loads_of_all(moebit_tensor loads)
{
    moebit_tensor all = ABSENT;
    EACH_PLAYED (rank) {
        moebit_all_gather_args args;
        moebit_all_gather_defaults(&args, sizeof args);
        args.x = slice(loads, rank, 1), args.y = all = new_like(loads);
        stage(&args.x), stage(&args.y);
        assert_started(moebit_all_gather(comms[rank], &args));
    }
    wait_for_all();
    return all;
}

TEST(rebalancing_gives_the_busiest_expert_more_slots_and_changes_no_row)
{
    enum {
        BUSIEST = EXPERTS - 1,
        SLOTS = 12 /* times 2 where the ranks do not divide it */
    };
    const int slots = SLOTS % ranks ? 2 * SLOTS : SLOTS;
    if (slots % ranks)
        skip();
    whole_layer l = new_whole_layer(format_pairs[0], 0, 12, "deepgemm_nvfp4");
    int routes = 0;
    for (int i = 0; i < l.tokens * TOP_K; i++) {
        if (i % TOP_K == 0)
            set(l.moe.topk_ids, 0, i, BUSIEST);
        routes += get(l.moe.topk_ids, 0, i) >= 0;
    }
    run_unsplit(&l);

    moebit_rebalance_args tables;
    moebit_rebalance_defaults(&tables, sizeof tables);
    tables.ranks = ranks, tables.physical_to_logical = new_vector(MOEBIT_DTYPE_I32, slots);
    tables.logical_to_physical = new_matrix(MOEBIT_DTYPE_I32, EXPERTS, slots - EXPERTS + 1);
    tables.replica_count = new_vector(MOEBIT_DTYPE_I32, EXPERTS);
    float replicas[2];
    for (int round = 0; round < 2; round++) {
        describe("round %d on %d ranks", round, ranks);
        const moebit_tensor loads = new_matrix(MOEBIT_DTYPE_I32, ranks, slots);
        assert_started(moebit_rebalance(device, &tables));
        replicas[round] = get(tables.replica_count, 0, BUSIEST);
        run_on_slots(&l, &tables, loads);
        tables.load = loads_of_all(loads), tables.placement = tables.physical_to_logical;
        int counted = 0;
        for (int i = 0; i < ranks * slots; i++)
            counted += (int)get(tables.load, 0, i);
        assert_int_equal(counted, routes);
    }
    assert_true(replicas[1] > replicas[0]);
}

int test_redundant(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rebalancing_gives_the_busiest_expert_more_slots_and_changes_no_row),
    };
    return RUN_ON_CPU(tests);
}
