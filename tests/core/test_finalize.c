/* Finalize: every variant against the oracle, and orders and skipped routes by hand. */
#include "tests/oracle/oracle.h"
#include "tests/support/samples.h"

#include <math.h>

enum {
    TOKENS = 5,
    SLOTS = 6,
    ROWS = 20,
    HIDDEN = 200
};

static moebit_finalize_args finalized(moebit_finalize_args args)
{
    args.y = new_like(args.y);
    args.residual_out = new_like(args.residual_out);
    args.norm_out = new_like(args.norm_out);
    assert_ok(moebit_finalize(context, &args));
    return args;
}

static void add_norms(moebit_finalize_args *args)
{
    moebit_tensor weight = normal(new_vector(args->y.dtype, HIDDEN), 1);
    if (args->variant != MOEBIT_FINALIZE_EXPERT_NORM) {
        args->residual = normal(new_like(args->y), 1);
        args->residual_out = new_like(args->y), args->norm_out = new_like(args->y);
        args->routed_scale = random_between(0, 1) ? 2.827f : 1;
    }
    if (args->variant == MOEBIT_FINALIZE_BOUNDARY) {
        args->post_eps = random_between(0, 1) ? 1e-5f : MOEBIT_NO_NORM;
        args->post_weight = args->post_eps > 0 ? normal(new_like(weight), 1) : ABSENT;
        args->next_eps = 1e-3f;
        args->next_weight = random_between(0, 1) ? weight : ABSENT;
        args->branch_scale = 0.3f, args->residual_scale = random_between(0, 1) ? 1.1f : 1;
        return;
    }
    args->norm_weight = weight;
    if (finalizes_alone(args->variant)) {
        args->norm_variant = RANDOM_OF(MOEBIT_NORM_SINGLE_ROUNDING, MOEBIT_NORM_ROUND_THEN_WEIGHT);
        args->residual_rounding = RANDOM_OF(MOEBIT_ORDER_BEFORE, MOEBIT_ORDER_AFTER);
    }
    if (args->norm_variant != MOEBIT_NORM_ROUND_THEN_WEIGHT)
        args->gain_center = 0.5f;
    args->weight_before_norm = args->variant == MOEBIT_FINALIZE_EXPERT_NORM && random_between(0, 1);
}

static moebit_finalize_args random_finalize(moebit_finalize_variant variant, sample_kind kind)
{
    bool has_ranks = finalizes_over_ranks(variant);
    int ranks = has_ranks ? random_between(1, 5) : 1;
    moebit_dtype dtype = RANDOM_OF(MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16);
    moebit_finalize_args args;
    moebit_finalize_defaults(&args, sizeof args);
    args.variant = variant;
    args.rows = sample(new_stack(dtype, ranks, ROWS, HIDDEN + 8), kind);
    args.row_map = uniform(new_stack(MOEBIT_DTYPE_I32, ranks, TOKENS, SLOTS), -4, ROWS + 2);
    if (random_between(0, 3)) {
        args.weights =
            normal(new_matrix(RANDOM_OF(MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16), TOKENS, SLOTS), 1);
        set(args.weights, 0, 1, 0);
    }
    if (!IS_ONE_OF(variant, MOEBIT_FINALIZE_EXPERT_NORM, MOEBIT_FINALIZE_BOUNDARY) &&
        random_between(0, 1))
        args.shared_output = normal(new_stack(dtype, ranks, TOKENS, HIDDEN), 1);
    args.y = new_matrix(dtype, TOKENS, HIDDEN);
    if (!finalizes_alone(variant) || random_between(0, 1))
        add_norms(&args);
    return args;
}

static void assert_matches_oracle(moebit_finalize_args args, const char *numerics)
{
    describe("%s %s", moebit_choice_name("finalize_variant", (int)args.variant), numerics);
    args.numerics = numerics_of(numerics);
    oracle_finalize(&args);
    moebit_finalize_args got = finalized(args);
    assert_same("y", got.y, args.y);
    assert_same("residual_out", got.residual_out, args.residual_out);
    assert_same("norm_out", got.norm_out, args.norm_out);
    if (args.norm_out.dtype) {
        got.y = got.residual_out = ABSENT;
        assert_same("norm_out alone", finalized(got).norm_out, args.norm_out);
    }
}

TEST(every_variant_matches_the_oracle)
{
    static const char *const options[] = {
        "norm_tree=block256",
        "norm_tree=expert_norm rsqrt=approx rank_sum=two_lanes atomic_order=slot",
        "norm_tree=boundary rank_sum=switch combine=atomic atomic_order=slot_reversed",
        "norm_tree=block256 combine=rounded combine_dtype=nvfp4",
        "norm_tree=block256 combine_dtype=mxfp8 norm_mean=rcp",
    };
    const sample_kind kinds[] = {SAMPLE_NORMAL, SAMPLE_TIES, SAMPLE_SPREAD, SAMPLE_NONFINITE};
    EACH_CHOICE (finalize_variant, variant)
        for (int i = 0; i < 40; i++)
            assert_matches_oracle(random_finalize(variant, kinds[i % 4]), options[i % 5]);
}

TEST(an_atomic_sum_takes_its_order_from_the_caller)
{
    for (int i = 0; i < 4; i++) {
        moebit_finalize_args args = random_finalize(MOEBIT_FINALIZE_CUTEDSL_ATOMIC, SAMPLE_NORMAL);
        args.arrival = uniform(new_matrix(MOEBIT_DTYPE_I32, TOKENS, SLOTS), -5, 5);
        assert_matches_oracle(args, "norm_tree=block256");
    }
}

/* One token and one column. */
static float sum_of(const char *numerics, const float rows[3], const float map[3],
                    const float weights[3])
{
    moebit_finalize_args args;
    moebit_finalize_defaults(&args, sizeof args);
    args.numerics = numerics_of(numerics);
    args.rows = matrix_of(MOEBIT_DTYPE_BF16, 3, 1, rows);
    args.row_map = matrix_of(MOEBIT_DTYPE_I32, 1, 3, map);
    args.weights = matrix_of(MOEBIT_DTYPE_F32, 1, 3, weights);
    args.y = new_matrix(MOEBIT_DTYPE_BF16, 1, 1);
    return get(finalized(args).y, 0, 0);
}

TEST(the_order_and_the_type_of_the_sum_show)
{
    const float *rows = VALUES(1, 1, 256), *map = VALUES(2, 0, 1), *ones = VALUES(1, 1, 1);
    assert_bits(sum_of("", rows, map, ones), 258);
    assert_bits(sum_of("combine=atomic", rows, map, ones), 258);
    assert_bits(sum_of("combine=atomic atomic_order=slot", rows, map, ones), 256);
    assert_bits(sum_of("combine=atomic atomic_order=slot_reversed", rows, map, ones), 258);
    assert_bits(sum_of("", VALUES(0x1p24f, 1, -0x1p24f), VALUES(0, 1, 2), ones), 0);
    assert_bits(sum_of("", VALUES(0x1p24f, 1, -0x1p24f), VALUES(0, 2, 1), ones), 1);
}

TEST(a_skipped_route_is_not_multiplied_by_zero)
{
    assert_bits(sum_of("", VALUES(NAN, 3, INFINITY), VALUES(-1, 1, 3), VALUES(NAN, 2, NAN)), 6);
    assert_bits(sum_of("", VALUES(NAN, 3, INFINITY), VALUES(-1, 1, 2), VALUES(NAN, 2, 0)), NAN);
    assert_bits(sum_of("", VALUES(1, 1, 1), VALUES(-1, -1, -7), VALUES(-1, -1, -1)), 0);
    assert_bits(sum_of("", VALUES(-0.0f, -0.0f, -0.0f), VALUES(0, 1, 2), VALUES(1, 1, 1)), 0);
}

TEST(only_the_fast_math_kernels_flush_subnormals)
{
    const float *rows = VALUES(0x1p-130f, 0, 0), *map = VALUES(0, -1, -1),
                *weights = VALUES(0x1p10f, 1, 1);
    assert_bits(sum_of("exact", rows, map, weights), 0x1p-120f);
    assert_bits(sum_of("cutedsl", rows, map, weights), 0x1p-120f);
    assert_bits(sum_of("trtllm", rows, map, weights), 0);
    assert_bits(sum_of("subnormals=flush", rows, map, weights), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_variant_matches_the_oracle),
        cmocka_unit_test(an_atomic_sum_takes_its_order_from_the_caller),
        cmocka_unit_test(the_order_and_the_type_of_the_sum_show),
        cmocka_unit_test(a_skipped_route_is_not_multiplied_by_zero),
        cmocka_unit_test(only_the_fast_math_kernels_flush_subnormals),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
