/* The layer's other ways in and out: routers, stage ranges, permuted rows and fused norms. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

static layer nvfp4_layer(void)
{
    return new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU);
}

/* Only the arguments that describe the routing, and y. */
static layer bare(layer l)
{
    moebit_moe_args args;
    moebit_moe_defaults(&args, sizeof args);
    args.numerics = l.moe.numerics;
    args.topk_ids = l.moe.topk_ids, args.topk_weights = l.moe.topk_weights;
    args.y = new_like(l.moe.y);
    l.moe = args;
    l.moe.num_experts = LAYER_EXPERTS + 2;
    return l;
}

static moebit_route_args *deepseek_router(int experts)
{
    moebit_route_args *route = scratch(sizeof *route);
    moebit_route_defaults(route, sizeof *route);
    route->method = MOEBIT_ROUTING_DEEPSEEK_V3;
    route->top_k = LAYER_TOP_K, route->n_group = 3, route->topk_group = 2;
    route->routed_scaling_factor = 2.5f;
    route->gate_weight = normal(new_matrix(MOEBIT_DTYPE_BF16, experts, 128), 0.1f);
    route->routing_bias = normal(new_vector(MOEBIT_DTYPE_F32, experts), 0.1f);
    return route;
}

static layer with_router(layer l, const moebit_route_args *route)
{
    l.moe.topk_ids = l.moe.topk_weights = ABSENT;
    l.moe.route = route;
    return l;
}

static layer routed_beforehand(layer l, moebit_route_args route, const char *numerics)
{
    route.numerics = numerics_of(numerics);
    route.x = l.moe.x;
    route.topk_ids = l.moe.topk_ids = new_like(l.moe.topk_ids);
    route.topk_weights = l.moe.topk_weights = new_like(l.moe.topk_weights);
    assert_ok(moebit_route(context, &route));
    return l;
}

TEST(a_router_inside_the_layer_equals_one_before_it)
{
    const char *const presets[] = {"exact", "hopper", "trtllm", "cutedsl"};
    for (int i = 0; i < COUNT(presets); i++) {
        layer l = nvfp4_layer();
        l.weights.num_shared_experts = 1, l.moe.local_expert_offset = 2;
        const moebit_route_args *route = deepseek_router(l.moe.num_experts);
        layer want = run_layer(routed_beforehand(l, *route, presets[i]), presets[i]);
        layer got = run_layer(with_router(l, route), presets[i]);
        assert_same_layer(got, want);
        for (int token = 0; token < LAYER_TOKENS; token++) {
            for (int slot = 0; slot <= LAYER_TOP_K; slot++) {
                bool shared = slot == LAYER_TOP_K;
                assert_bits(get(got.moe.topk_ids_out, token, slot),
                            shared ? 6 : get(want.moe.topk_ids, token, slot));
                assert_bits(get(got.moe.topk_weights_out, token, slot),
                            shared ? 1 : get(want.moe.topk_weights, token, slot));
            }
        }
    }
}

TEST(packed_words_and_wide_ids_equal_the_tuple)
{
    layer l = nvfp4_layer();
    l.moe.topk_weights = converted(normal(l.moe.topk_weights, 1), MOEBIT_DTYPE_BF16);
    layer want = run_layer(l, "");
    l.moe.topk_ids = strided(converted(l.moe.topk_ids, MOEBIT_DTYPE_I64));
    for (int token = 0; token < LAYER_TOKENS; token++)
        for (int slot = 0; slot < LAYER_TOP_K; slot++)
            if (get(l.moe.topk_ids, token, slot) < 0)
                set_code(l.moe.topk_ids, token, slot, (uint64_t)0xffffffff << 32);
    assert_same_layer(run_layer(l, ""), want);

    l.moe.topk_packed = new_like(want.moe.topk_ids);
    for (int i = 0; i < LAYER_TOKENS * LAYER_TOP_K; i++)
        set_code(l.moe.topk_packed, 0, i,
                 get_code(want.moe.topk_ids, 0, i) << 16 | get_code(want.moe.topk_weights, 0, i));
    l.moe.topk_ids = l.moe.topk_weights = ABSENT;
    assert_same_layer(run_layer(l, ""), want);
}

/* The weighted sum of some slots of a finished run, rounded. */
static moebit_finalize_args sum_of_slots(const layer *l, int first, int end)
{
    moebit_finalize_args args;
    moebit_finalize_defaults(&args, sizeof args);
    args.numerics = l->moe.numerics;
    args.rows = l->moe.gemm2, args.weights = l->moe.topk_weights_out;
    args.row_map = new_like(l->moe.topk_ids_out);
    int slots = (int)cols_of(args.row_map);
    for (int i = 0; i < LAYER_TOKENS * slots; i++) {
        float id = get(l->moe.topk_ids_out, 0, i);
        bool local = i % slots >= LAYER_TOP_K ||
                     (id >= 0 && id < (float)(LAYER_EXPERTS - l->weights.num_shared_experts));
        set(args.row_map, 0, i, local && i % slots >= first && i % slots < end ? (float)i : -1);
    }
    args.y = new_like(l->moe.y);
    return args;
}

static void assert_shared_experts_are_added_last(const layer *l, float routed_scale)
{
    moebit_finalize_args shared = sum_of_slots(l, LAYER_TOP_K, INT32_MAX),
                         routed = sum_of_slots(l, 0, LAYER_TOP_K);
    oracle_finalize(&shared);
    routed.routed_scale = routed_scale, routed.shared_output = shared.y;
    oracle_finalize(&routed);
    assert_same("y", l->moe.y, routed.y);
}

TEST(shared_experts_may_be_summed_apart_and_escape_the_routed_scale)
{
    layer l = nvfp4_layer();
    l.weights.num_shared_experts = 2;
    layer apart = run_layer(l, "shared_sum=separate");
    assert_shared_experts_are_added_last(&apart, 1);

    moebit_route_args *route = deepseek_router(l.moe.num_experts);
    l = with_router(l, route);
    l.moe.apply_routed_scale_to_output = true;
    layer scaled = run_layer(l, "");
    assert_shared_experts_are_added_last(&scaled, 2.5f);
    route->routed_scaling_factor = 1;
    assert_same("topk_weights_out", scaled.moe.topk_weights_out,
                run_layer(l, "").moe.topk_weights_out);
}

TEST(fused_norms_equal_a_finalize_of_the_rows)
{
    const moebit_finalize_variant variants[] = {MOEBIT_FINALIZE_TRTLLM, MOEBIT_FINALIZE_EXPERT_NORM,
                                                MOEBIT_FINALIZE_BOUNDARY,
                                                MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE};
    for (int i = 0; i < COUNT(variants); i++) {
        describe("%s", moebit_choice_name("finalize_variant", (int)variants[i]));
        layer l = run_layer(nvfp4_layer(), "rsqrt=approx");
        moebit_finalize_args want = sum_of_slots(&l, 0, LAYER_TOP_K);
        want.variant = variants[i];
        moebit_tensor weight = normal(new_vector(MOEBIT_DTYPE_BF16, 128), 1);
        if (want.variant == MOEBIT_FINALIZE_BOUNDARY)
            want.post_eps = want.next_eps = 1e-5f, want.next_weight = weight,
            want.branch_scale = 0.7f;
        else
            want.norm_weight = weight, want.norm_variant = MOEBIT_NORM_SINGLE_ROUNDING;
        if (want.variant != MOEBIT_FINALIZE_EXPERT_NORM) {
            want.residual = normal(new_like(want.y), 1);
            want.residual_out = new_like(want.y), want.norm_out = new_like(want.y);
        }
        oracle_finalize(&want);

        moebit_finalize_args got = want;
        got.rows = got.row_map = got.weights = got.y = ABSENT;
        got.residual_out = new_like(want.residual_out), got.norm_out = new_like(want.norm_out);
        moebit_tensor x = l.moe.x;
        l = bare(l);
        l.moe.x = x, l.moe.finalize = &got, l.moe.chunk_tokens = 2;
        run_in_place(&l);
        assert_same("y", l.moe.y, want.y);
        assert_same("residual_out", got.residual_out, want.residual_out);
        assert_same("norm_out", got.norm_out, want.norm_out);
    }
}

/* The tensors that a stage writes. */
static int products_of(moebit_moe_args *m, int stage, moebit_tensor *products[3])
{
    moebit_tensor *all[][3] = {
        {&m->x},          {&m->x_data, &m->x_scale, &m->x_token_scale}, {&m->gemm1},
        {&m->activation}, {&m->h, &m->h_scale, &m->h_token_scale},      {&m->gemm2},
        {&m->y}};
    int count = 0;
    for (; count < 3 && all[stage + 1][count]; count++)
        products[count] = all[stage + 1][count];
    return count;
}

static void check_range(layer whole, moebit_stage first, moebit_stage last)
{
    describe("stages %d to %d", first, last);
    layer part = bare(whole);
    part.moe.y = ABSENT;
    part.moe.first_stage = first, part.moe.last_stage = last, part.moe.chunk_tokens = 2;
    moebit_tensor *ours[3], *theirs[3];
    products_of(&whole.moe, (int)first - 1, theirs);
    for (int i = products_of(&part.moe, (int)first - 1, ours); i-- > 0;)
        *ours[i] = copy_of(*theirs[i]);
    int count = products_of(&whole.moe, (int)last, theirs);
    for (int i = products_of(&part.moe, (int)last, ours); i-- > 0;)
        *ours[i] = new_like(*theirs[i]);
    run_in_place(&part);
    for (int i = 0; i < count; i++)
        assert_same("the last stage's result", *ours[i], *theirs[i]);
}

TEST(any_range_of_stages_continues_from_the_one_before)
{
    const int pairs[] = {0, 1, 7};
    const char *const presets[] = {"cutlass", "cutedsl", "trtllm"};
    for (int i = 0; i < COUNT(pairs); i++) {
        layer whole =
            run_layer(new_layer(format_pairs[pairs[i]], MOEBIT_ACTIVATION_SILU), presets[i]);
        for (moebit_stage first = 0; first <= MOEBIT_STAGE_FINALIZE; first++)
            for (moebit_stage last = first; last <= MOEBIT_STAGE_FINALIZE; last++)
                check_range(whole, first, last);
    }
}

TEST(quantized_tokens_may_have_swizzled_scales)
{
    for (int i = 0; i < 4; i++) {
        layer whole = run_layer(
                  with_tokens(new_layer(format_pairs[i / 2 * 2], MOEBIT_ACTIVATION_SILU), 35),
                  "hopper"),
              l = bare(whole);
        l.moe.first_stage = MOEBIT_STAGE_GEMM1, l.moe.chunk_tokens = 9;
        l.moe.x_scale_layout = i % 2 ? MOEBIT_SCALE_LAYOUT_8X4 : MOEBIT_SCALE_LAYOUT_128X4;
        l.moe.x_data = strided(whole.moe.x_data);
        l.moe.x_scale = swizzled(whole.moe.x_scale, l.moe.x_scale_layout);
        run_in_place(&l);
        assert_same("y", l.moe.y, whole.moe.y);
    }
}

TEST(the_unfinalized_triple_has_permuted_rows)
{
    enum {
        TILE = 8,
        ROUTES = LAYER_TOKENS * LAYER_TOP_K
    };
    layer whole = run_layer(nvfp4_layer(), "trtllm"), l = bare(whole);
    l.moe.x = whole.moe.x, l.moe.y = ABSENT;
    l.moe.last_stage = MOEBIT_STAGE_GEMM2, l.moe.tile_tokens_dim = TILE, l.moe.chunk_tokens = 2;
    l.moe.gemm2 =
        new_matrix(MOEBIT_DTYPE_BF16, moebit_permuted_rows(ROUTES, LAYER_EXPERTS, TILE), 128);
    l.moe.row_map = new_like(l.moe.topk_ids);
    run_in_place(&l);

    moebit_permute_args permute;
    moebit_permute_defaults(&permute, sizeof permute);
    permute.num_experts = LAYER_EXPERTS, permute.tile_tokens_dim = TILE;
    permute.topk_ids = l.moe.topk_ids, permute.row_map = new_like(l.moe.row_map);
    permute.expert_offsets = new_vector(MOEBIT_DTYPE_I32, LAYER_EXPERTS + 1);
    assert_ok(moebit_permute(context, &permute));
    assert_same("row_map", l.moe.row_map, permute.row_map);

    moebit_finalize_args finalize = sum_of_slots(&whole, 0, LAYER_TOP_K);
    finalize.rows = l.moe.gemm2, finalize.row_map = l.moe.row_map;
    assert_ok(moebit_finalize(context, &finalize));
    assert_same("y", finalize.y, whole.moe.y);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_router_inside_the_layer_equals_one_before_it),
        cmocka_unit_test(packed_words_and_wide_ids_equal_the_tuple),
        cmocka_unit_test(shared_experts_may_be_summed_apart_and_escape_the_routed_scale),
        cmocka_unit_test(fused_norms_equal_a_finalize_of_the_rows),
        cmocka_unit_test(any_range_of_stages_continues_from_the_one_before),
        cmocka_unit_test(quantized_tokens_may_have_swizzled_scales),
        cmocka_unit_test(the_unfinalized_triple_has_permuted_rows),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
