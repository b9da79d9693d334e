/* Weights cut by output rows give the bits of whole ones. */
#include "tests/support/layer.h"
#include "tests/support/samples.h"

TEST(every_format_and_count_of_shards_gives_the_unsplit_bits)
{
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        if (format_pairs[i].weights == MOEBIT_FORMAT_FP8_BLOCK)
            continue;
        const char *preset = i % 2 ? "hopper" : "exact";
        layer whole = run_layer(new_layer(format_pairs[i], NTH_CHOICE(activation, i)), preset),
              l = whole;
        l.weights.shards = 2 << i % 3;
        describe("pair %d in %d shards", i, l.weights.shards);
        assert_same_layer(run_layer(l, preset), whole);
    }
}

TEST(fp8_block_is_cut_between_its_blocks)
{
    layer l = new_layer(format_pairs[7], MOEBIT_ACTIVATION_SILU);
    moebit_weights_args *w = &l.weights;
    moebit_weights *weights = NULL;
    w->shards = 2;
    assert_invalid(moebit_weights_create(context, w, &weights), "the intermediate size (128)");
    w->w13 = normal(new_stack(MOEBIT_DTYPE_E4M3, LAYER_EXPERTS, 512, 256), 3);
    w->w2 = normal(new_stack(MOEBIT_DTYPE_E4M3, LAYER_EXPERTS, 256, 256), 3);
    w->w13_scale = uniform(new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 4, 2), 0.01f, 0.06f);
    w->w2_scale = uniform(new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 2, 2), 0.01f, 0.06f);
    w->w13_bias = ABSENT;
    for (int i = 0; i < 2; i++) {
        w->layout = i ? MOEBIT_WEIGHT_LAYOUT_INTERLEAVED : MOEBIT_WEIGHT_LAYOUT_GATE_UP;
        layer whole = l;
        whole.weights.shards = 1;
        assert_same_layer(run_layer(l, "hopper"), run_layer(whole, "hopper"));
    }
}

/* Fewer threads than shards, as many, and a count that they do not divide. */
TEST(teams_of_any_size_give_the_same_bits)
{
    layer whole =
              run_layer(with_tokens(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), 12), ""),
          l = whole;
    moebit_context *own = context;
    l.weights.shards = 4, l.moe.chunk_tokens = 7;
    for (int threads = 3; threads <= 5; threads++) {
        context = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, threads);
        const layer got = run_layer(l, "");
        moebit_context_destroy(context);
        context = own;
        assert_same_layer(got, whole);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_and_count_of_shards_gives_the_unsplit_bits),
        cmocka_unit_test(fp8_block_is_cut_between_its_blocks),
        cmocka_unit_test(teams_of_any_size_give_the_same_bits),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
