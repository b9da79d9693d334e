/* Each scheme against its definition, which is put together from layers of one rank. */
#include "tests/comm/split.h"
#include "tests/comm/suites.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"

#define NVFP4 format_pairs[0]

static const moebit_finalize_variant one_rank_variants[] = {
    MOEBIT_FINALIZE_TRTLLM, MOEBIT_FINALIZE_CUTEDSL_ATOMIC, MOEBIT_FINALIZE_EXPERT_NORM,
    MOEBIT_FINALIZE_BOUNDARY};

static void assert_per_route_is_unsplit(const whole_layer *l)
{
    run_unsplit(l);
    assert_split_gives(l, scheme_of(MOEBIT_SCHEME_EP_PER_ROUTE));
    assert_split_gives(l, scheme_of(MOEBIT_SCHEME_SP_PER_ROUTE));
}

TEST(per_route_gives_one_ranks_bits_in_every_format)
{
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        describe("format pair %d on %d ranks", i, ranks);
        const whole_layer l = new_whole_layer(format_pairs[i], i % 2, 5, "exact");
        assert_per_route_is_unsplit(&l);
    }
}

TEST(per_route_gives_one_ranks_bits_under_any_numerics_and_finalize)
{
    static const char *const numerics[] = {"hopper",
                                           "trtllm shared_sum=separate",
                                           "cutedsl",
                                           "cutlass",
                                           "exact bias2=after",
                                           "exact bias2=after combine_dtype=mxfp8",
                                           "exact combine=atomic atomic_order=expert",
                                           "deepgemm_nvfp4",
                                           "cutedsl_wire combine_dtype=nvfp4"};
    whole_layer l = new_whole_layer(NVFP4, 2, 4, "exact");
    for (int i = 0; i < COUNT(numerics); i++) {
        describe("%s on %d ranks", numerics[i], ranks);
        l.moe.numerics = numerics_of(numerics[i]);
        l.finalize = new_finalize_args(MOEBIT_FINALIZE_TRTLLM, i % 2, l.tokens, l.hidden);
        assert_per_route_is_unsplit(&l);
    }
    EACH_CHOICE (finalize_variant, variant) {
        describe("variant %d on %d ranks", variant, ranks);
        l.moe.numerics = numerics_of(variant % 2 ? "exact" : "exact bias2=after");
        l.moe.router_weight_on_input = NTH_CHOICE(router_weight_on_input, variant);
        l.finalize = new_finalize_args((moebit_finalize_variant)variant, false, l.tokens, l.hidden);
        l.finalize.shared_output = normal(new_like(l.finalize.y), 1);
        assert_per_route_is_unsplit(&l);
    }
}

TEST(per_route_takes_a_router_quantized_tokens_and_no_tokens)
{
    whole_layer l = new_whole_layer(NVFP4, 1, 9, "exact");
    l.moe.topk_ids = l.moe.topk_weights = ABSENT;
    l.moe.apply_routed_scale_to_output = true;
    l.route.method = MOEBIT_ROUTING_DEEPSEEK_V3;
    l.route.top_k = TOP_K;
    l.route.routed_scaling_factor = 2.5f;
    l.route.logits = normal(new_matrix(MOEBIT_DTYPE_F32, l.tokens, EXPERTS), 1);
    assert_per_route_is_unsplit(&l);

    const moebit_quantize_args x =
        quantized(quantize_args_for(MOEBIT_FORMAT_NVFP4, l.moe.x, "exact"));
    l.moe.first_stage = MOEBIT_STAGE_GEMM1;
    l.moe.x = ABSENT, l.moe.x_data = x.data, l.moe.x_scale = x.scale;
    assert_per_route_is_unsplit(&l);
    l.moe.x_scale_layout = MOEBIT_SCALE_LAYOUT_128X4;
    l.moe.x_scale = swizzled(x.scale, MOEBIT_SCALE_LAYOUT_128X4);
    assert_split_gives(&l, scheme_of(MOEBIT_SCHEME_SP_PER_ROUTE));

    l = new_whole_layer(NVFP4, 1, 0, "exact");
    EACH_CHOICE (scheme, scheme)
        if (scheme != MOEBIT_SCHEME_HYBRID) /* see hybrid.c */
            assert_split_gives(&l, scheme_of(scheme));
}

/* The rounded sum over some routed experts, and over the shared ones if `shared`. */
static moebit_tensor partial_sum(whole_layer l, moebit_range routed, bool shared,
                                 bool own_input_scales)
{
    int32_t keep[EXPERTS + 2];
    moebit_tensor map = new_vector(MOEBIT_DTYPE_I32, EXPERTS);
    fill(map, -1);
    l.weights.keep_count = 0;
    for (int32_t id = 0; id < routed.count; id++) {
        set(map, 0, routed.first + id, (float)id);
        keep[l.weights.keep_count++] = (int32_t)routed.first + id;
    }
    for (int i = 0; i < l.weights.num_shared_experts; i++)
        keep[l.weights.keep_count++] = EXPERTS + i;
    l.weights.keep = keep;
    l.weights.input_scales_of_all = !own_input_scales;
    l.weights.num_shared_experts *= shared;
    l.moe.expert_map = map;
    l.finalize.y = new_like(l.finalize.y);
    l.finalize.residual_out = l.finalize.norm_out = ABSENT;
    l.finalize.post_weight = l.finalize.next_weight = ABSENT;
    l.finalize.branch_scale = l.finalize.residual_scale = 1;
    l.finalize.post_eps = l.finalize.next_eps = MOEBIT_NO_NORM;
    run_unsplit(&l);
    return l.finalize.y;
}

static void expect_ep(const whole_layer *l, bool fp8)
{
    whole_layer bare = *l;
    bare.finalize.routed_scale = 1;
    moebit_tensor partials[MAX_RANKS], shared = ABSENT, sum = new_like(l->finalize.y);
    if (l->weights.num_shared_experts)
        shared = partial_sum(bare, (moebit_range){0, 0}, true, false);
    bare.finalize.shared_output = ABSENT;
    EACH_RANK (rank) {
        partials[rank] = partial_sum(bare, dealt(EXPERTS, ranks, rank), false, false);
        partials[rank] = fp8 ? converted(partials[rank], MOEBIT_DTYPE_E4M3) : partials[rank];
    }
    for (int token = 0; token < l->tokens; token++) {
        int targets[TOP_K];
        for (int slot = 0; slot < TOP_K; slot++)
            targets[slot] = target_of(l->moe.topk_ids, token, slot, EXPERTS);
        for (int col = 0; col < l->hidden; col++) {
            float terms[TOP_K];
            for (int slot = 0; slot < TOP_K; slot++)
                terms[slot] = targets[slot] < 0 ? 0 : get(partials[targets[slot]], token, col);
            set(sum, token, col, combined(terms, TOP_K));
            set(sum, token, col, get(sum, token, col) * l->finalize.routed_scale);
            if (shared.dtype)
                set(sum, token, col, get(sum, token, col) + get(shared, token, col));
        }
    }
    finish_by_norms(l->finalize, sum);
}

TEST(ep_and_sp_add_the_ranks_rounded_sums_in_the_combines_order)
{
    for (int i = 0; i < 2 * COUNT(one_rank_variants); i++) {
        describe("case %d on %d ranks", i, ranks);
        const bool plain = i % 2;
        whole_layer l = new_whole_layer(format_pairs[i / 2 % 3], !plain, 7, "exact");
        l.finalize = new_finalize_args(one_rank_variants[i / 2], plain, l.tokens, l.hidden);
        if (i == 0)
            l.finalize.shared_output = normal(new_like(l.finalize.y), 1);
        moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_EP);
        parallel.fp8_combine = i == 2;
        expect_ep(&l, parallel.fp8_combine);
        assert_split_gives(&l, parallel);
        parallel.scheme = MOEBIT_SCHEME_SP;
        assert_split_gives(&l, parallel);
    }
}

/* Of each of the `runs` into which an axis falls, the share `part` of 8 eighths. */
static moebit_tensor cut(moebit_tensor whole, int axis, int runs, moebit_range part)
{
    moebit_tensor like = whole;
    const int64_t run = whole.shape[axis] / runs, kept = run * part.count / 8;
    like.shape[axis] = runs * kept;
    const moebit_tensor made = new_like(like);
    const bool by_cols = axis == whole.rank - 1;
    for (int64_t row = 0; row < rows_of(made); row++) {
        for (int64_t col = 0; col < cols_of(made); col++) {
            const int64_t at = by_cols ? col : row;
            const int64_t from = at / kept * run + run * part.first / 8 + at % kept;
            set_code(made, row, col, get_code(whole, by_cols ? row : from, by_cols ? from : col));
        }
    }
    return made;
}

/* In eighths: NVFP4 weights have that many blocks, and other formats are only halved. */
static whole_layer sliced(whole_layer l, int slices, int slice)
{
    const moebit_range part = dealt(8, slices, slice);
    const int runs = l.weights.layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP ? 2 : 1;
    moebit_weights_args *w = &l.weights;
    w->w13 = cut(w->w13, 1, runs, part);
    w->w13_scale = w->w13_scale.dtype ? cut(w->w13_scale, 1, runs, part) : ABSENT;
    w->w13_bias = cut(w->w13_bias, 1, runs, part);
    w->w2 = cut(w->w2, 2, 1, part);
    if (moebit_format_describe(w->format)->block)
        w->w2_scale = cut(w->w2_scale, 2, 1, part);
    w->w2_bias = slice == 0 ? w->w2_bias : ABSENT;
    return l;
}

static void expect_all_reduce(const whole_layer *l, int slices, bool own_input_scales)
{
    const int shares = ranks / slices;
    const moebit_tensor sum = new_matrix(MOEBIT_DTYPE_F32, l->tokens, l->hidden);
    const bool stepwise = l->finalize.variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE;
    fill(sum, 0);
    EACH_RANK (rank) {
        whole_layer own = slices > 1 ? sliced(*l, slices, rank / shares) : *l;
        own.finalize.shared_output = rank == 0 ? own.finalize.shared_output : ABSENT;
        const moebit_tensor partial = partial_sum(own, dealt(EXPERTS, shares, rank % shares),
                                                  rank % shares == 0, own_input_scales);
        const moebit_tensor total = stepwise ? new_like(partial) : sum;
        for (int64_t i = 0; i < l->tokens * l->hidden; i++) {
            const int64_t token = i / l->hidden, col = i % l->hidden;
            set(total, token, col, get(sum, token, col) + get(partial, token, col));
            set(sum, token, col, get(total, token, col));
        }
    }
    moebit_finalize_args finalize = l->finalize;
    finalize.residual_rounding = stepwise ? MOEBIT_ORDER_BEFORE : finalize.residual_rounding;
    finish_by_norms(finalize, converted(sum, MOEBIT_DTYPE_BF16));
}

TEST(tep_adds_the_ranks_rounded_sums_in_rank_order)
{
    for (int i = 0; i <= COUNT(one_rank_variants); i++) {
        describe("case %d on %d ranks", i, ranks);
        whole_layer l = new_whole_layer(NVFP4, i % 3, 5, "exact");
        l.finalize = new_finalize_args(
            i < COUNT(one_rank_variants) ? one_rank_variants[i] : MOEBIT_FINALIZE_TRTLLM_ALLREDUCE,
            i == 1, l.tokens, l.hidden);
        l.finalize.shared_output = normal(new_like(l.finalize.y), 1);
        moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_TEP);
        parallel.rank_input_scales = i % 2 == 0;
        expect_all_reduce(&l, 1, parallel.rank_input_scales);
        assert_split_gives(&l, parallel);
    }
}

/* Only the first rank has the shared slots. */
TEST(tep_takes_arrival_times_with_shared_experts)
{
    whole_layer l = new_whole_layer(NVFP4, 1, 5, "exact atomic_order=slot_reversed");
    l.finalize.variant = MOEBIT_FINALIZE_CUTEDSL_ATOMIC;
    expect_all_reduce(&l, 1, false);
    l.moe.numerics = numerics_of("exact");
    l.finalize.arrival = new_matrix(MOEBIT_DTYPE_I32, l.tokens, TOP_K + 1);
    for (int i = 0; i < l.tokens * (TOP_K + 1); i++)
        set(l.finalize.arrival, 0, i, (float)-i);
    assert_split_gives(&l, scheme_of(MOEBIT_SCHEME_TEP));
}

TEST(tp_slices_every_expert_alone_or_with_ep)
{
    for (int slices = ranks; slices > 0; slices /= 2) {
        describe("%d slices on %d ranks", slices, ranks);
        whole_layer l = new_whole_layer(format_pairs[slices % 2], 1, 5, "exact");
        l.weights.layout = slices == 2 ? MOEBIT_WEIGHT_LAYOUT_INTERLEAVED : l.weights.layout;
        l.finalize = new_finalize_args(MOEBIT_FINALIZE_TRTLLM, false, l.tokens, l.hidden);
        expect_all_reduce(&l, slices, false);
        l.weights.w13 = strided(l.weights.w13);
        moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_TP);
        parallel.tp_size = slices == ranks ? 0 : slices;
        assert_split_gives(&l, parallel);
    }
}

/* Two blocks along the intermediate size, where the usual layer has one. */
static void widen_fp8_block(whole_layer *l)
{
    moebit_weights_args *w = &l->weights;
    w->w13 = normal(new_stack(MOEBIT_DTYPE_E4M3, EXPERTS, 512, l->hidden), 3);
    w->w2 = normal(new_stack(MOEBIT_DTYPE_E4M3, EXPERTS, l->hidden, 256), 3);
    w->w13_scale = uniform(new_stack(MOEBIT_DTYPE_F32, EXPERTS, 4, l->hidden / 128), 0.01f, 0.06f);
    w->w2_scale = uniform(new_stack(MOEBIT_DTYPE_F32, EXPERTS, l->hidden / 128, 2), 0.01f, 0.06f);
    w->w13_bias = normal(new_matrix(MOEBIT_DTYPE_F32, EXPERTS, 512), 0.5f);
}

/* Each half must hold a whole group of 128. */
static void widen_int4(whole_layer *l)
{
    const format_pair pair = {l->weights.format, l->weights.act_format, false};
    l->weights = new_sized_layer(pair, MOEBIT_ACTIVATION_SILU, l->hidden, 256).weights;
    multiply_experts(&l->weights, EXPERTS);
}

TEST(every_format_can_be_halved)
{
    for (int i = 2; i < FORMAT_PAIRS && ranks % 2 == 0; i++) {
        describe("format pair %d on %d ranks", i, ranks);
        whole_layer l = new_whole_layer(format_pairs[i], 0, 2, "exact");
        if (l.weights.format == MOEBIT_FORMAT_FP8_BLOCK)
            widen_fp8_block(&l);
        if (moebit_format_describe(l.weights.format)->packing == 2 &&
            moebit_format_describe(l.weights.format)->block == 128)
            widen_int4(&l);
        expect_all_reduce(&l, 2, false);
        moebit_parallel parallel = scheme_of(MOEBIT_SCHEME_TEP);
        parallel.tp_size = 2;
        assert_split_gives(&l, parallel);
    }
}

/* The same slots hold copies of other experts, and ids name the slots. */
TEST(keep_places_any_expert_in_any_slot)
{
    static const int32_t slots[EXPERTS + 1] = {3, 3, 9, 0, 5, 1, 9, 9, 2, 10, 7, EXPERTS};
    whole_layer l = new_whole_layer(NVFP4, 1, 6, "exact");
    l.weights.keep = slots;
    l.weights.keep_count = COUNT(slots);
    l.weights.input_scales_of_all = true;
    assert_per_route_is_unsplit(&l);
}

int test_schemes(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(per_route_gives_one_ranks_bits_in_every_format),
        cmocka_unit_test(per_route_gives_one_ranks_bits_under_any_numerics_and_finalize),
        cmocka_unit_test(per_route_takes_a_router_quantized_tokens_and_no_tokens),
        cmocka_unit_test(ep_and_sp_add_the_ranks_rounded_sums_in_the_combines_order),
        cmocka_unit_test(tep_adds_the_ranks_rounded_sums_in_rank_order),
        cmocka_unit_test(tep_takes_arrival_times_with_shared_experts),
        cmocka_unit_test(tp_slices_every_expert_alone_or_with_ep),
        cmocka_unit_test(every_format_can_be_halved),
        cmocka_unit_test(keep_places_any_expert_in_any_slot),
    };
    return RUN_ON_CPU(tests);
}
