/* Routing: every method and option against the oracle, and ties and NaN by hand. */
#include "common/options/routing_methods.h"
#include "tests/oracle/oracle.h"
#include "tests/support/samples.h"

#include <math.h>

static moebit_route_args route_for(moebit_routing_method method, int top_k, moebit_tensor logits)
{
    moebit_route_args args;
    moebit_route_defaults(&args, sizeof args);
    args.method = method;
    args.top_k = method == MOEBIT_ROUTING_LLAMA4 ? 1 : top_k;
    args.logits = logits;
    return args;
}

static moebit_route_args with_outputs(moebit_route_args args, const char *numerics)
{
    int64_t tokens = rows_of(args.logits.dtype ? args.logits : args.x);
    args.numerics = numerics_of(numerics);
    args.topk_ids = new_matrix(MOEBIT_DTYPE_I32, tokens, args.top_k + args.num_shared_experts);
    args.topk_weights = new_matrix(MOEBIT_DTYPE_F32, tokens, cols_of(args.topk_ids));
    return args;
}

static moebit_route_args routed(moebit_route_args args, const char *numerics)
{
    args = with_outputs(args, numerics);
    assert_ok(moebit_route(context, &args));
    return args;
}

static void assert_same_routes(moebit_route_args got, moebit_route_args want)
{
    assert_same("topk_ids", got.topk_ids, want.topk_ids);
    assert_same("topk_weights", got.topk_weights, want.topk_weights);
}

static moebit_route_args random_route(moebit_routing_method method, sample_kind kind)
{
    int groups = random_between(1, 6), size = random_between(1, 24),
        kept = random_between(1, groups);
    moebit_dtype dtype = RANDOM_OF(MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16);
    moebit_tensor logits = sample(new_matrix(dtype, 6, groups * size), kind);
    moebit_route_args args = route_for(method, random_between(1, kept * size), logits);
    args.n_group = groups, args.topk_group = kept;
    args.num_shared_experts = random_between(0, 2);
    args.routed_scaling_factor = 2.827f;
    args.scoring = RANDOM_CHOICE(scoring);
    args.renormalize = random_between(0, 2) != 0;
    if (random_between(0, 2))
        args.routing_bias = uniform(new_vector(MOEBIT_DTYPE_F32, groups * size), -1.5f, -1);
    if (random_between(0, 3) == 0)
        args.logit_scale = -0.177f;
    if (random_between(0, 3) == 0)
        args.logit_softcap = 0.7f;
    if (random_between(0, 3) == 0)
        args.per_expert_scale = uniform(new_vector(MOEBIT_DTYPE_BF16, groups * size), 0.5f, 2);
    if (method == MOEBIT_ROUTING_GROUPED_TOPK && groups > 1)
        args.group_keys = random_between(0, 2);
    if (!moebit_method_reads(method, MOEBIT_METHOD_GROUPS))
        args.n_group = args.topk_group = 1;
    if (!moebit_method_reads(method, MOEBIT_METHOD_FACTOR))
        args.routed_scaling_factor = 1;
    if (!moebit_method_reads(method, MOEBIT_METHOD_SCORING))
        args.scoring = MOEBIT_SCORING_SOFTMAX;
    if (!moebit_method_reads(method, MOEBIT_METHOD_RENORMALIZE))
        args.renormalize = true;
    if (!moebit_method_reads(method, MOEBIT_METHOD_BIAS))
        args.routing_bias = ABSENT;
    return args;
}

static void assert_matches_oracle(moebit_route_args args, const char *numerics,
                                  const char *spelt_out)
{
    describe("%s, %s", moebit_choice_name("routing_method", (int)args.method), numerics);
    args = with_outputs(args, spelt_out);
    oracle_route(&args);
    assert_same_routes(routed(args, numerics), args);
}

TEST(every_method_and_option_matches_the_oracle)
{
    static const char *const options[] = {
        "",
        "router_sigmoid=tanh sum_order=slot",
        "router_sigmoid=tanh_approx router_exp=approx division=approx",
        "router_sigmoid=exp softmax=reciprocal",
        "router_sigmoid=exp division=approx normalize=divide_first",
        "naive_softmax=chosen weights_type=bf16 bias_type=bf16",
        "score_type=bf16 normalize=factor_first",
        "normalize=scale_first",
    };
    for (int i = 0; i < COUNT(options); i++)
        EACH_CHOICE (routing_method, method)
            for (sample_kind kind = 0; kind < SAMPLE_KINDS; kind++)
                assert_matches_oracle(random_route(method, kind), options[i], options[i]);
}

#define FAST "router_exp=approx division=approx router_sigmoid=exp "
#define TRTLLM FAST "router_sigmoid=tanh_approx naive_softmax=chosen weights_type=bf16 "
#define VLLM "router_sigmoid=exp softmax=reciprocal normalize=factor_first sum_order=slot "

TEST(presets_choose_the_documented_arithmetic)
{
    for (int i = 0; i < 44; i++) {
        moebit_route_args args = random_route(NTH_CHOICE(routing_method, i), SAMPLE_NORMAL);
        assert_matches_oracle(args, "hopper", FAST);
        assert_matches_oracle(args, "blackwell", FAST);
        bool grouped = args.method == MOEBIT_ROUTING_DEEPSEEK_V3 && args.n_group > 1;
        bool on_logits = IS_ONE_OF(args.method, MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID_RENORM,
                                   MOEBIT_ROUTING_LOGIT_BIAS_SIGMOID);
        assert_matches_oracle(args, "trtllm",
                              grouped     ? TRTLLM "bias_type=bf16"
                              : on_logits ? TRTLLM "router_sigmoid=exp"
                                          : TRTLLM);
        const char *vllm = VLLM;
        if (args.method == MOEBIT_ROUTING_DEEPSEEK_V3)
            vllm = grouped ? VLLM "sum_order=butterfly normalize=scale_first"
                           : VLLM "sum_order=butterfly";
        if (args.method == MOEBIT_ROUTING_GROUPED_TOPK && args.n_group > 1)
            vllm = VLLM "normalize=divide_first";
        assert_matches_oracle(args, "cutedsl", vllm);
        assert_matches_oracle(args, "cutlass", vllm);
    }
}

static void assert_route(moebit_routing_method method, const char *numerics, int experts,
                         const float *logits, int top_k, const float *ids, const float *weights)
{
    describe("%s %s", moebit_choice_name("routing_method", (int)method), numerics);
    moebit_tensor row = new_matrix(MOEBIT_DTYPE_F32, 1, experts);
    for (int e = 0; e < experts; e++)
        set_code(row, 0, e, bits_of(logits[e]));
    moebit_route_args args = routed(route_for(method, top_k, row), numerics);
    assert_same("topk_ids", args.topk_ids, matrix_of(MOEBIT_DTYPE_I32, 1, top_k, ids));
    assert_same("topk_weights", args.topk_weights, matrix_of(MOEBIT_DTYPE_F32, 1, top_k, weights));
}

TEST(ties_go_to_the_lower_index)
{
    assert_route(MOEBIT_ROUTING_RENORMALIZE, "", 4, VALUES(1, 3, 3, 2), 2, VALUES(1, 2),
                 VALUES(0.5f, 0.5f));
    assert_route(MOEBIT_ROUTING_SIGMOID, "", 3, VALUES(20, 30, 0), 1, VALUES(0), VALUES(1));
    assert_route(MOEBIT_ROUTING_TOPK_SIGMOID, "", 3, VALUES(20, 30, 0), 1, VALUES(1), VALUES(1));

    moebit_route_args args =
        route_for(MOEBIT_ROUTING_DEEPSEEK_V3, 3,
                  matrix_of(MOEBIT_DTYPE_BF16, 1, 8, VALUES(-9, 2, 0, 1, 1, 0, 0, 1)));
    args.n_group = 4, args.topk_group = 2;
    assert_memory_equal(routed(args, "").topk_ids.data, ((const int32_t[]){3, 4, 2}), 12);
}

TEST(keys_are_in_the_total_order_of_their_bits)
{
    assert_route(MOEBIT_ROUTING_TOPK, "", 6, VALUES(-NAN, -0.0f, -INFINITY, 0, INFINITY, NAN), 6,
                 VALUES(5, 4, 3, 1, 2, 0), VALUES(NAN, INFINITY, 0, -0.0f, -INFINITY, NAN));
}

TEST(nan_and_saturation_give_the_kernels_weights)
{
    assert_route(MOEBIT_ROUTING_RENORMALIZE, "trtllm", 3, VALUES(1, NAN, 2), 2, VALUES(1, 2),
                 VALUES(NAN, NAN));
    assert_route(MOEBIT_ROUTING_RENORMALIZE, "trtllm", 3, VALUES(1, -NAN, 1), 2, VALUES(0, 2),
                 VALUES(0.5f, 0.5f));
    assert_route(MOEBIT_ROUTING_DEFAULT, "trtllm", 3, VALUES(1, 2, INFINITY), 2, VALUES(0, 1),
                 VALUES(NAN, NAN));
    assert_route(MOEBIT_ROUTING_SIGMOID, "trtllm", 3, VALUES(INFINITY, -INFINITY, -NAN), 3,
                 VALUES(2, 0, 1), VALUES(NAN, 1, 0));
    assert_route(MOEBIT_ROUTING_DEEPSEEK_V3, "trtllm", 3, VALUES(-30, -20, -16), 2, VALUES(0, 1),
                 VALUES(0, 0));
}

TEST(the_approximate_division_flushes_subnormal_weights)
{
    const float *logits = VALUES(0, 0, -87);
    assert_route(MOEBIT_ROUTING_RENORMALIZE, "trtllm", 3, logits, 3, VALUES(0, 1, 2),
                 VALUES(0.5f, 0.5f, 0));
}

TEST(a_row_of_garbage_has_distinct_ids_and_touches_no_other_token)
{
    for (int i = 0; i < 88; i++) {
        moebit_route_args args = random_route(NTH_CHOICE(routing_method, i), SAMPLE_NORMAL);
        const char *preset = i % 2 ? "exact" : "trtllm";
        moebit_route_args clean = routed(args, preset);
        moebit_tensor first = random_codes(slice(args.logits, 0, 1));
        for (int e = 0; e < cols_of(first); e += 1 + i % 3)
            set_code(first, 0, e, i % 4 ? UINT32_MAX : get_code(first, 0, e) | 0x7fc07f80);
        args = routed(args, preset);
        assert_same("topk_ids", slice(args.topk_ids, 1, 5), slice(clean.topk_ids, 1, 5));
        assert_same("topk_weights", slice(args.topk_weights, 1, 5),
                    slice(clean.topk_weights, 1, 5));
        bool *seen = scratch((size_t)cols_of(first));
        for (int k = 0; k < args.top_k; k++) {
            uint64_t id = get_code(args.topk_ids, 0, k);
            assert_in_range(id, 0, cols_of(first) - 1);
            assert_false(seen[id]);
            seen[id] = true;
        }
    }
}

TEST(a_gate_is_a_dot_product_and_a_bias)
{
    for (int i = 0; i < 8; i++) {
        const char *numerics = i & 1 ? "accumulate=sm90" : "";
        moebit_route_args args = route_for(MOEBIT_ROUTING_TOPK, 9, ABSENT);
        args.logits_dtype = i & 2 ? MOEBIT_PRECISION_BF16 : MOEBIT_PRECISION_F32;
        args.x = sample(new_matrix(MOEBIT_DTYPE_BF16, 5, 100), SAMPLE_SPREAD);
        args.gate_weight =
            normal(new_matrix(i & 4 ? MOEBIT_DTYPE_F32 : MOEBIT_DTYPE_BF16, 9, 100), 1);
        args.gate_bias = normal(new_vector(MOEBIT_DTYPE_BF16, 9), 1);

        moebit_dot_args dot;
        moebit_dot_defaults(&dot, sizeof dot);
        dot.numerics = numerics_of(numerics);
        dot.a_format = MOEBIT_FORMAT_BF16,
        dot.b_format = i & 4 ? MOEBIT_FORMAT_FP32 : MOEBIT_FORMAT_BF16;
        dot.a = args.x, dot.b = args.gate_weight, dot.d = new_matrix(MOEBIT_DTYPE_F32, 5, 9);
        oracle_dot(&dot);
        moebit_tensor logits = new_matrix(i & 2 ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F32, 5, 9);
        for (int j = 0; j < 5 * 9; j++)
            set(logits, 0, j, get(dot.d, 0, j) + get(args.gate_bias, 0, j % 9));
        assert_same_routes(routed(args, numerics),
                           routed(route_for(MOEBIT_ROUTING_TOPK, 9, logits), ""));
    }
}

TEST(sqrtsoftplus_scores_are_rounded_once_before_the_root)
{
    moebit_tensor logits = uniform(new_matrix(MOEBIT_DTYPE_F32, 40, 64), -8, 8);
    uniform(slice(logits, 0, 8), -110, 110);
    moebit_route_args args = route_for(MOEBIT_ROUTING_GROUPED_TOPK, 64, logits);
    args.scoring = MOEBIT_SCORING_SQRTSOFTPLUS, args.renormalize = false;
    assert_matches_oracle(args, "", "");
}

TEST(a_hash_table_makes_the_choice)
{
    EACH_CHOICE (scoring, scoring) {
        moebit_route_args args = route_for(MOEBIT_ROUTING_GROUPED_TOPK, 3,
                                           normal(new_matrix(MOEBIT_DTYPE_F32, 5, 8), 2));
        args.scoring = scoring, args.routed_scaling_factor = 1.5f;
        args.hash_table =
            strided(matrix_of(MOEBIT_DTYPE_I64, 3, 3, VALUES(7, 0, 2, 1, -1, 4, 5, 5, -1)));
        args.token_ids = matrix_of(MOEBIT_DTYPE_I32, 1, 5, VALUES(2, 0, -1, 1, -1));
        assert_matches_oracle(args, "", "");
        assert_same("topk_ids", routed(args, "").topk_ids,
                    matrix_of(MOEBIT_DTYPE_I32, 5, 3,
                              VALUES(5, 5, -1, 7, 0, 2, -1, -1, -1, 1, -1, 4, -1, -1, -1)));
    }
}

TEST(a_gate_may_read_the_norm_of_its_input)
{
    moebit_route_args args = route_for(MOEBIT_ROUTING_TOPK, 9, ABSENT);
    args.x = normal(new_matrix(MOEBIT_DTYPE_BF16, 5, 96), 3);
    args.gate_weight = normal(new_matrix(MOEBIT_DTYPE_BF16, 9, 96), 1);
    moebit_route_args plain = args;
    moebit_norm_args norm;
    moebit_norm_defaults(&norm, sizeof norm);
    norm.numerics = numerics_of("");
    norm.x = converted(args.x, MOEBIT_DTYPE_F32);
    norm.weight = args.gate_norm_weight = normal(new_vector(MOEBIT_DTYPE_BF16, 96), 1);
    norm.eps = args.gate_norm_eps = 0.25f;
    norm.y = plain.x = new_like(norm.x);
    oracle_norm(&norm);
    assert_same_routes(routed(args, ""), routed(plain, ""));
}

TEST(outputs_may_be_strided_and_of_other_types)
{
    moebit_route_args plain = routed(random_route(MOEBIT_ROUTING_MINIMAX2, SAMPLE_NORMAL), ""),
                      args = plain;
    args.logits = strided(args.logits);
    args.topk_ids = strided(new_like(converted(args.topk_ids, MOEBIT_DTYPE_I64)));
    args.topk_weights = strided(new_like(converted(args.topk_weights, MOEBIT_DTYPE_BF16)));
    assert_ok(moebit_route(context, &args));
    assert_same("topk_ids", args.topk_ids, converted(plain.topk_ids, MOEBIT_DTYPE_I64));
    assert_same("topk_weights", args.topk_weights,
                converted(plain.topk_weights, MOEBIT_DTYPE_BF16));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_method_and_option_matches_the_oracle),
        cmocka_unit_test(presets_choose_the_documented_arithmetic),
        cmocka_unit_test(ties_go_to_the_lower_index),
        cmocka_unit_test(keys_are_in_the_total_order_of_their_bits),
        cmocka_unit_test(nan_and_saturation_give_the_kernels_weights),
        cmocka_unit_test(the_approximate_division_flushes_subnormal_weights),
        cmocka_unit_test(a_row_of_garbage_has_distinct_ids_and_touches_no_other_token),
        cmocka_unit_test(a_gate_is_a_dot_product_and_a_bias),
        cmocka_unit_test(sqrtsoftplus_scores_are_rounded_once_before_the_root),
        cmocka_unit_test(a_hash_table_makes_the_choice),
        cmocka_unit_test(a_gate_may_read_the_norm_of_its_input),
        cmocka_unit_test(outputs_may_be_strided_and_of_other_types),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
