/* The hybrid layer against the arguments that vLLM works out for each of its two kernels. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"
#include "tests/support/samples.h"

#include <math.h>

enum {
    THRESHOLD = 3
};

static whole_layer new_hybrid_layer(const char *numerics)
{
    whole_layer l = new_whole_layer(format_pairs[0], 0, THRESHOLD + 1, numerics);
    l.weights.w13_bias = l.weights.w2_bias = ABSENT;
    l.weights.w13_input_scale = uniform(new_matrix(MOEBIT_DTYPE_F32, EXPERTS, 2), 0.004f, 0.016f);
    l.finalize = new_finalize_args(MOEBIT_FINALIZE_EXPERT_NORM, false, l.tokens, l.hidden);
    l.finalize.weight_before_norm = true;
    l.finalize.residual = l.finalize.residual_out = ABSENT;
    return l;
}

static whole_layer first_tokens(whole_layer l, int64_t tokens)
{
    l.tokens = tokens, l.finalize = with_fresh_outputs(l.finalize, tokens);
    l.moe.x = slice(l.moe.x, 0, tokens), l.moe.topk_ids = slice(l.moe.topk_ids, 0, tokens);
    l.moe.topk_weights = slice(l.moe.topk_weights, 0, tokens);
    return l;
}

static float largest(moebit_tensor scales)
{
    float most = 0;
    for (int64_t i = 0; i < rows_of(scales) * cols_of(scales); i++)
        most = fmaxf(most, get(scales, 0, i));
    return most;
}

static moebit_weights_args static_recipe(const moebit_weights_args *w, moebit_range own)
{
    const float a13 = largest(rows_in(w->w13_input_scale, own)),
                a2 = largest(rows_in(w->w2_input_scale, own));
    moebit_weights_args args;
    moebit_weights_defaults(&args, sizeof args);
    args.w13 = rows_in(w->w13, own), args.w13_scale = rows_in(w->w13_scale, own);
    args.w2 = rows_in(w->w2, own), args.w2_scale = rows_in(w->w2_scale, own);
    args.scale_terms = MOEBIT_SCALE_TERMS_TRTLLM, args.fc1_input_scale = scalar_of(1 / a13);
    args.output1_scale_gate_scalar = new_vector(MOEBIT_DTYPE_F32, own.count);
    args.output1_scale_scalar = new_vector(MOEBIT_DTYPE_F32, own.count);
    args.output2_scale_scalar = new_vector(MOEBIT_DTYPE_F32, own.count);
    for (int64_t e = 0; e < own.count; e++) {
        set(args.output1_scale_gate_scalar, 0, e, a13 * get(w->w13_global_scale, own.first + e, 0));
        set(args.output1_scale_scalar, 0, e, a13 * get(w->w13_global_scale, own.first + e, 1) / a2);
        set(args.output2_scale_scalar, 0, e, a2 * get(w->w2_global_scale, 0, own.first + e));
    }
    return args;
}

static void run_static_path(const whole_layer *l)
{
    moebit_finalize_args sum = l->finalize;
    sum.numerics = numerics_of("trtllm"), sum.weights = l->moe.topk_weights;
    sum.rows = new_stack(MOEBIT_DTYPE_BF16, ranks, l->tokens * TOP_K, l->hidden);
    sum.row_map = new_stack(MOEBIT_DTYPE_I32, ranks, l->tokens, TOP_K);
    EACH_RANK (rank) {
        const moebit_range own = dealt(EXPERTS, ranks, rank);
        layer part = {static_recipe(&l->weights, own), l->moe};
        part.moe.numerics = sum.numerics, part.moe.local_expert_offset = (int32_t)own.first;
        part.moe.last_stage = MOEBIT_STAGE_GEMM2;
        part.moe.gemm2 = slice(sum.rows, rank, 1), part.moe.row_map = slice(sum.row_map, rank, 1);
        run_in_place(&part);
    }
    assert_ok(moebit_finalize(context, &sum));
}

static moebit_parallel hybrid_up_to(int threshold)
{
    moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_HYBRID);
    parallel.token_threshold = threshold;
    return parallel;
}

static void assert_hybrid_gives(const whole_layer *l, moebit_weights *const *weights)
{
    const moebit_parallel parallel = hybrid_up_to(THRESHOLD);
    moebit_finalize_args got[MAX_RANKS];
    EACH_PLAYED (rank) {
        moebit_moe_args args = l->moe;
        moebit_finalize_args finalize = got[rank] = with_fresh_outputs(l->finalize, l->tokens);
        stage_finalize(&finalize);
        stage(&args.x), stage(&args.topk_ids), stage(&args.topk_weights);
        args.weights = weights[rank], args.finalize = &finalize, args.y = finalize.y;
        assert_started(moebit_parallel_moe(comms[rank], &parallel, &args));
    }
    wait_for_all();
    EACH_PLAYED (rank)
        assert_same_outputs(got[rank], l->finalize, (moebit_range){0, l->tokens});
}

TEST(one_copy_of_the_weights_serves_both_sides_of_the_threshold)
{
    const whole_layer l = new_hybrid_layer("deepgemm_nvfp4");
    whole_layer few = first_tokens(l, THRESHOLD), many = l, none = first_tokens(l, 0);
    run_static_path(&few);
    run_unsplit(&many);
    assert_false(same_bits(few.finalize.y, slice(many.finalize.y, 0, THRESHOLD)));

    const moebit_parallel parallel = hybrid_up_to(THRESHOLD);
    moebit_weights *weights[MAX_RANKS];
    EACH_PLAYED (rank)
        assert_started(
            moebit_parallel_weights_create(comms[rank], &parallel, &l.weights, &weights[rank]));
    for (int round = 0; round < 2; round++) {
        describe("round %d on %d ranks", round, ranks);
        assert_hybrid_gives(&few, weights);
        assert_hybrid_gives(&many, weights);
        assert_hybrid_gives(&none, weights);
        few.moe.numerics = many.moe.numerics = numerics_of("trtllm");
    }
    EACH_PLAYED (rank)
        moebit_weights_destroy(device, weights[rank]);
}

TEST(other_presets_change_only_their_input_scales)
{
    whole_layer l = new_hybrid_layer("hopper input_scales=per_expert");
    l.finalize = new_finalize_args(MOEBIT_FINALIZE_TRTLLM, true, l.tokens, l.hidden);
    l.finalize.shared_output = normal(new_like(l.finalize.y), 1);
    run_unsplit(&l);
    l.moe.numerics = numerics_of("hopper");
    assert_split_gives(&l, hybrid_up_to(0));

    /* Without routes the result is the shared term, once. */
    fill(l.moe.topk_ids, -1);
    l.finalize.y = l.finalize.shared_output;
    assert_split_gives(&l, scheme_of(MOEBIT_SCHEME_HYBRID));
}

TEST(other_formats_never_take_the_static_path)
{
    const whole_layer l = new_whole_layer(format_pairs[8], 1, 2, "exact");
    run_unsplit(&l);
    assert_split_gives(&l, hybrid_up_to(THRESHOLD));
}

TEST(the_recipe_cannot_be_given)
{
    const whole_layer l = new_hybrid_layer("input_scales=max");
    moebit_weights *weights[MAX_RANKS];
    moebit_finalize_args got;
    moebit_status started[MAX_RANKS];
    EACH_PLAYED (rank)
        started[rank] = start_split(&l, hybrid_up_to(THRESHOLD), rank, &weights[rank], &got);
    assert_all_fail(started, MOEBIT_INVALID, "chooses input_scales itself");
    EACH_PLAYED (rank)
        moebit_weights_destroy(device, weights[rank]);
}

int test_hybrid(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_copy_of_the_weights_serves_both_sides_of_the_threshold),
        cmocka_unit_test(other_presets_change_only_their_input_scales),
        cmocka_unit_test(other_formats_never_take_the_static_path),
        cmocka_unit_test(the_recipe_cannot_be_given),
    };
    return RUN_ON_CPU(tests);
}
