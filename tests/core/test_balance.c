/* Redundant experts: the policy, the choice of replicas, loads, and the layer on physical slots. */
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>

static moebit_rebalance_args tables_for(int experts, int slots)
{
    moebit_rebalance_args args;
    moebit_rebalance_defaults(&args, sizeof args);
    args.physical_to_logical = new_vector(MOEBIT_DTYPE_I32, slots);
    args.logical_to_physical = new_matrix(MOEBIT_DTYPE_I32, experts, slots - experts + 1);
    args.replica_count = new_vector(MOEBIT_DTYPE_I32, experts);
    return args;
}

static moebit_replicas_args choice_from(const moebit_rebalance_args *tables)
{
    moebit_replicas_args args;
    moebit_replicas_defaults(&args, sizeof args);
    args.logical_to_physical = tables->logical_to_physical,
    args.replica_count = tables->replica_count;
    args.expert_load = new_like(tables->physical_to_logical);
    fill(args.expert_load, 0);
    return args;
}

static void assert_placement(const moebit_rebalance_args *args, const float *want)
{
    assert_ok(moebit_rebalance(context, args));
    assert_same("physical_to_logical", args->physical_to_logical,
                vector_of(MOEBIT_DTYPE_I32, cols_of(args->physical_to_logical), want));
}

/* The example in the README of deepseek-ai/EPLB. */
TEST(the_policy_reproduces_the_published_example)
{
    moebit_rebalance_args args = tables_for(12, 16);
    args.groups = 4, args.nodes = 2, args.ranks = 8;
    args.load =
        vector_of(MOEBIT_DTYPE_F32, 12, VALUES(90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86));
    assert_placement(&args, VALUES(5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1));
}

TEST(ties_go_to_the_first_and_one_item_a_bin_keeps_its_place)
{
    moebit_rebalance_args args = tables_for(4, 6);
    assert_placement(&args, VALUES(0, 1, 2, 3, 0, 1));
    args.load = vector_of(MOEBIT_DTYPE_I32, 4, VALUES(1, 6, 6, 6));
    args.ranks = 6;
    assert_placement(&args, VALUES(0, 1, 2, 3, 1, 2));
    args.ranks = 2; /* by falling load per replica: 3, 1, 2, 1, 2, 0 */
    assert_placement(&args, VALUES(3, 1, 0, 1, 2, 2));
    assert_same("by order of creation", slice(args.logical_to_physical, 1, 1),
                matrix_of(MOEBIT_DTYPE_I32, 1, 3, VALUES(3, 1, -1)));
    args.nodes = 2; /* which does not divide one group */
    assert_placement(&args, VALUES(3, 1, 0, 1, 2, 2));
}

TEST(any_loads_give_tables_that_agree_and_keep_groups_on_their_nodes)
{
    for (int round = 0; round < 60; round++) {
        const int nodes = random_between(1, 3), groups = nodes * random_between(1, 3),
                  size = random_between(1, 5);
        const int experts = groups * size, ranks = nodes * random_between(1, 4);
        const int slots = (experts / ranks + random_between(1, 3)) * ranks;
        moebit_rebalance_args args = tables_for(experts, slots);
        args.nodes = nodes, args.groups = groups, args.ranks = ranks;
        args.load = uniform(new_matrix(MOEBIT_DTYPE_I32, 3, experts), 0, round % 2 ? 2 : 1000);
        assert_ok(moebit_rebalance(context, &args));
        int listed = 0;
        for (int e = 0; e < experts; e++) {
            const int count = (int)get(args.replica_count, 0, e);
            const int node = (int)get(args.logical_to_physical, e - e % size, 0) / (slots / nodes);
            assert_true(count >= 1);
            for (int i = 0; i <= slots - experts; i++) {
                const int slot = (int)get(args.logical_to_physical, e, i);
                assert_true(i < count ? get(args.physical_to_logical, 0, slot) == (float)e &&
                                            slot / (slots / nodes) == node
                                      : slot == -1);
                assert_true(i == 0 || slot < 0 ||
                            slot != (int)get(args.logical_to_physical, e, i - 1));
            }
            listed += count;
        }
        assert_int_equal(listed, slots);
    }
}

TEST(loads_add_up_over_steps_and_replicas)
{
    moebit_rebalance_args args = tables_for(4, 6);
    args.ranks = 2;
    args.placement = args.physical_to_logical =
        vector_of(MOEBIT_DTYPE_I32, 6, VALUES(2, 0, 3, 2, 1, 3));
    assert_placement(&args, VALUES(2, 0, 3, 2, 1, 3));
    args.load =
        strided(matrix_of(MOEBIT_DTYPE_I32, 2, 6, VALUES(1, 0, 1, 2, 5, 0, 3, 1, 1, 0, 1, 4)));
    assert_placement(&args, VALUES(3, 1, 0, 1, 2, 2));
}

TEST(bad_policies_are_refused_and_write_nothing)
{
    const moebit_rebalance_args good = tables_for(4, 6);
    moebit_rebalance_args args = good;
    args.ranks = 4;
    assert_invalid(moebit_rebalance(context, &args), "the number of slots (6)");
    args = good, args.groups = 3;
    assert_invalid(moebit_rebalance(context, &args), "the number of experts (4)");
    args = good, args.ranks = 3, args.nodes = 2;
    assert_invalid(moebit_rebalance(context, &args), "ranks (3)");
    args = good, args.load = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(1, NAN, 2, 3));
    assert_invalid(moebit_rebalance(context, &args), "finite and not negative");
    args = good, args.placement = vector_of(MOEBIT_DTYPE_I32, 6, VALUES(0, 1, 3, 3, 1, 0));
    assert_invalid(moebit_rebalance(context, &args), "expert 2 no slot");
    set(args.placement, 0, 5, 4);
    assert_invalid(moebit_rebalance(context, &args), "an entry of placement (4)");
    assert_untouched("physical_to_logical", good.physical_to_logical);
    assert_untouched("replica_count", good.replica_count);
}

TEST(a_token_takes_the_replica_that_its_index_hashes_to)
{
    moebit_rebalance_args tables = tables_for(3, 7);
    tables.placement = vector_of(MOEBIT_DTYPE_I32, 7, VALUES(1, 0, 1, 2, 1, 2, 2));
    assert_ok(moebit_rebalance(context, &tables));
    set(tables.replica_count, 0, 0, 0); /* counts as 1 */
    moebit_replicas_args args = choice_from(&tables);
    args.topk_ids = uniform(new_matrix(MOEBIT_DTYPE_I64, 50, 3), -2.5f, 4.5f);
    args.physical_ids = new_matrix(MOEBIT_DTYPE_I32, 50, 3), args.real_tokens = 41;
    moebit_tensor want = new_like(args.physical_ids), load = copy_of(args.expert_load);
    for (uint64_t i = 0; i < 150; i++) {
        const int id = (int)get(args.topk_ids, 0, (int64_t)i);
        const uint64_t hash = i / 3 * 2654435769U % (UINT64_C(1) << 32);
        const float slot = id < 0 || id > 2
                               ? -1
                               : get(tables.logical_to_physical, id, id ? (int64_t)(hash % 3) : 0);
        set(want, 0, (int64_t)i, slot);
        if (slot >= 0 && i / 3 < 41)
            set(load, 0, (int64_t)slot, get(load, 0, (int64_t)slot) + 2);
    }
    for (int step = 0; step < 2; step++)
        assert_ok(moebit_choose_replicas(context, &args));
    assert_same("physical_ids", args.physical_ids, want);
    assert_same("expert_load", args.expert_load, load);
}

/* Every per-expert tensor differs, so one that stayed behind would show. */
TEST(scales_move_with_their_weights_through_a_rebalancing)
{
    layer l = with_tokens(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), 9);
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.02f, 0.09f, 0.03f, 0.05f));
    l.weights.swiglu_limit.per_expert = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(1, 2, 0.5f, 3));
    l.moe.num_experts = 0;
    l.moe.topk_ids = uniform(l.moe.topk_ids, -1.5f, LAYER_EXPERTS - 0.6f);
    const moebit_tensor want = run_layer(l, "deepgemm_nvfp4").moe.y;
    moebit_rebalance_args tables = tables_for(LAYER_EXPERTS, 8);
    tables.ranks = 2;
    for (int step = 0; step < 3; step++) {
        assert_ok(moebit_rebalance(context, &tables));
        moebit_replicas_args alone = choice_from(&tables), inside = choice_from(&tables);
        alone.topk_ids = l.moe.topk_ids, alone.physical_ids = new_like(l.moe.topk_ids);
        assert_ok(moebit_choose_replicas(context, &alone));

        layer got = with_layer_outputs(l, "deepgemm_nvfp4");
        got.weights.keep = tables.physical_to_logical.data, got.weights.keep_count = 8;
        got.moe.replicas = &inside, got.moe.chunk_tokens = 4;
        if (step == 1) { /* which routes twice */
            got.moe.tile_tokens_dim = 1;
            got.moe.row_map = new_like(l.moe.topk_ids);
        }
        run_in_place(&got);
        assert_same("y", got.moe.y, want);
        assert_same("topk_ids_out", got.moe.topk_ids_out, alone.physical_ids);
        assert_same("expert_load", inside.expert_load, alone.expert_load);
        tables.load = inside.expert_load, tables.placement = tables.physical_to_logical;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_policy_reproduces_the_published_example),
        cmocka_unit_test(ties_go_to_the_first_and_one_item_a_bin_keeps_its_place),
        cmocka_unit_test(any_loads_give_tables_that_agree_and_keep_groups_on_their_nodes),
        cmocka_unit_test(loads_add_up_over_steps_and_replicas),
        cmocka_unit_test(bad_policies_are_refused_and_write_nothing),
        cmocka_unit_test(a_token_takes_the_replica_that_its_index_hashes_to),
        cmocka_unit_test(scales_move_with_their_weights_through_a_rebalancing),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
