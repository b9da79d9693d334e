/* The fused layer, which runs when no intermediate is asked for. */
#include "tests/cpu/variants.h"

#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>

static const char *const presets[] = {"exact",  "hopper",  "blackwell",
                                      "trtllm", "cutedsl", "cutlass"};

static moebit_status call_layer(moebit_context *backend, const void *arguments)
{
    const layer *given = arguments;
    moebit_weights *weights = NULL;
    moebit_status status = moebit_weights_create(backend, &given->weights, &weights);
    moebit_moe_args args = given->moe;
    args.weights = weights;
    if (status == MOEBIT_OK)
        status = moebit_moe(backend, &args);
    moebit_weights_destroy(backend, weights);
    return status;
}

static void assert_layers_agree(layer l, const char *numerics)
{
    l.moe.numerics = numerics_of(numerics);
    l.moe.x = fenced(l.moe.x);
    l.moe.y = new_like(l.moe.x);
    l.moe.gemm2 = new_matrix(MOEBIT_DTYPE_BF16, rows_of(l.moe.x) * LAYER_TOP_K, hidden_size(&l));
    assert_all_agree(call_layer, &l, (moebit_tensor *[]){&l.moe.gemm2, &l.moe.y, NULL});
}

/* An NVFP4 layer of other sizes, without biases. */
static layer resized(layer l, int64_t hidden, int64_t width, int64_t tokens)
{
    const int64_t rows = !has_gate(l.weights.activation) ? width : 2 * width;
    moebit_weights_args *w = &l.weights;
    w->w13 = fenced(random_codes(new_stack(MOEBIT_DTYPE_U8, LAYER_EXPERTS, rows, hidden / 2)));
    w->w2 = fenced(random_codes(new_stack(MOEBIT_DTYPE_U8, LAYER_EXPERTS, hidden, width / 2)));
    w->w13_scale = uniform(new_stack(MOEBIT_DTYPE_U8, LAYER_EXPERTS, rows, hidden / 16), 1, 0x20);
    w->w2_scale = uniform(new_stack(MOEBIT_DTYPE_U8, LAYER_EXPERTS, hidden, width / 16), 1, 0x20);
    w->w13_bias = w->w2_bias = ABSENT;
    return with_tokens(l, tokens);
}

TEST(every_format_pair_and_preset)
{
    for (int pair = 0; pair < FORMAT_PAIRS; pair++) {
        const layer l = new_layer(format_pairs[pair], MOEBIT_ACTIVATION_SILU);
        for (int preset = 0; preset < COUNT(presets); preset++) {
            describe("pair %d, %s", pair, presets[preset]);
            assert_layers_agree(l, presets[preset]);
        }
    }
}

static const char *const splits[] = {"marlin_stream_k",
                                     "humming_stream_k",
                                     "marlin warp_split=4x32",
                                     "humming warp_split=4x64 stream_k1=128 split_k=2",
                                     "exact warp_split=2x32 stream_k2=64",
                                     "blackwell stream_k1=64 stream_k2=128 stream_k_sum=bf16"};

/* Tokens that are not finite take the way back. */
TEST(gemms_in_parts)
{
    const format_pair pair = {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_BF16, false};
    const layer l = resized(new_layer(pair, MOEBIT_ACTIVATION_SILU), 624, 80, 3);
    set(l.moe.x, 1, 40, INFINITY);
    set(l.moe.x, 2, 600, 0x1p50f);
    for (int i = 0; i < COUNT(splits); i++) {
        describe("%s", splits[i]);
        assert_layers_agree(l, splits[i]);
    }
}

TEST(every_format_pair_in_parts)
{
    for (int i = 0; i < 2 * FORMAT_PAIRS; i++) {
        const char *split = splits[(i + i / FORMAT_PAIRS * 3) % COUNT(splits)];
        const layer l =
            new_sized_layer(format_pairs[i % FORMAT_PAIRS], MOEBIT_ACTIVATION_SILU, 256, 128);
        describe("pair %d, %s", i % FORMAT_PAIRS, split);
        assert_layers_agree(with_tokens(l, 2), split);
    }
}

/* Gate and up have different scales, which a slice in BF16 takes. */
TEST(shards_in_parts)
{
    const format_pair pair = {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_BF16, false};
    layer l = new_sized_layer(pair, MOEBIT_ACTIVATION_SILU, 256, 256);
    l.weights.shards = 2;
    assert_layers_agree(with_tokens(l, 2), "hopper stream_k1=128 stream_k2=128 stream_k_sum=bf16");
}

/* The parts that lack its interval multiply it by zero. */
TEST(an_infinite_block_scale_in_parts)
{
    const format_pair pair = {MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, false};
    const layer l = new_sized_layer(pair, MOEBIT_ACTIVATION_SILU, 128, 256);
    for (int expert = 0; expert < LAYER_EXPERTS; expert++)
        set(l.weights.w2_scale, expert, 0, INFINITY);
    assert_layers_agree(with_tokens(l, 2), "hopper stream_k2=128");
}

/* The activation itself is compared, since quantizing it hides its low bits. */
TEST(every_activation)
{
    static const char *const rules[] = {
        "exact",          "hopper", "cutedsl", "cutlass", "sigmoid=tanh_approx tanh=approx",
        "sigmoid=ex2_div"};
    EACH_CHOICE (activation, kind) {
        layer l = resized(new_layer(format_pairs[0], kind), 16, 48, 40);
        assert_layers_agree(l, "exact");
        for (int round = 0; round < COUNT(rules) * SAMPLE_KINDS; round++) {
            describe("activation %d, %s", kind, rules[round / SAMPLE_KINDS]);
            const layer all = with_layer_outputs(l, rules[round / SAMPLE_KINDS]);
            layer one = l;
            one.moe.numerics = all.moe.numerics;
            one.moe.first_stage = one.moe.last_stage = MOEBIT_STAGE_ACTIVATION;
            one.moe.gemm1 = fenced(sample(all.moe.gemm1, (sample_kind)(round % SAMPLE_KINDS)));
            one.moe.activation = all.moe.activation;
            assert_all_agree(call_layer, &one, (moebit_tensor *[]){&one.moe.activation, NULL});
        }
    }
}

TEST(any_multiple_of_the_block)
{
    static const int64_t sizes[][3] = {{16, 16, 9}, {48, 80, 1}, {560, 208, 1}, {208, 560, 3}};
    for (int i = 0; i < COUNT(sizes); i++) {
        describe("size %d", i);
        const layer l = resized(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), sizes[i][0],
                                sizes[i][1], sizes[i][2]);
        for (int preset = 0; preset < 3; preset++)
            assert_layers_agree(l, presets[preset]);
    }
}

TEST(an_expert_with_several_tiles_beside_empty_ones)
{
    layer l = resized(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), 128, 32, 150);
    for (int64_t token = 0; token < 150; token++) {
        set(l.moe.topk_ids, token, 0, 2);
        set(l.moe.topk_ids, token, 1, token == 7 ? 0 : -1);
        set(l.moe.topk_ids, token, 2, -1);
    }
    sample(l.moe.x, SAMPLE_NONFINITE);
    assert_layers_agree(l, "hopper");
    assert_layers_agree(l, "accumulate=sm80");
}

TEST(the_router_weight_on_the_input)
{
    for (int pair = 0; pair < FORMAT_PAIRS; pair++) {
        layer l = new_layer(format_pairs[pair], MOEBIT_ACTIVATION_SILU);
        describe("pair %d", pair);
        l.moe.router_weight_on_input =
            pair % 3 == 2 ? MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR : MOEBIT_WEIGHT_ON_INPUT_X;
        assert_layers_agree(l, "exact");
    }
}

TEST(prepared_weights_grow_by_a_quarter_at_most)
{
    for (int64_t size = 112; size <= 1040; size += 112) {
        describe("size %d", (int)size);
        const layer l = resized(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), size, size, 1);
        moebit_weights *weights = NULL;
        assert_int_equal(moebit_weights_create(variants[0], &l.weights, &weights), MOEBIT_OK);
        assert_in_range(moebit_weights_bytes(weights), 1,
                        LAYER_EXPERTS * (3 * size * size * 9 / 16 * 5 / 4 + 512 /* of scales */));
        moebit_weights_destroy(variants[0], weights);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_pair_and_preset),
        cmocka_unit_test(gemms_in_parts),
        cmocka_unit_test(every_format_pair_in_parts),
        cmocka_unit_test(shards_in_parts),
        cmocka_unit_test(an_infinite_block_scale_in_parts),
        cmocka_unit_test(every_activation),
        cmocka_unit_test(any_multiple_of_the_block),
        cmocka_unit_test(an_expert_with_several_tiles_beside_empty_ones),
        cmocka_unit_test(the_router_weight_on_the_input),
        cmocka_unit_test(prepared_weights_grow_by_a_quarter_at_most),
    };
    return RUN_AGAINST_REF(tests);
}
