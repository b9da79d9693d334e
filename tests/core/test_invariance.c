/* What must not move a bit: the batch, chunks, threads, and the caller's floating-point state. */
#include "tests/support/calls.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <fenv.h>
#include <math.h>

enum {
    TOKENS = 21
};

static const char *const presets[] = {"exact",  "hopper",  "blackwell",
                                      "trtllm", "cutedsl", "cutlass"};

/* Spread tokens with an Inf or a NaN in some, over every format pair and preset in turn. */
static layer layer_number(int i)
{
    describe("pair %d, %s", i % FORMAT_PAIRS, presets[i % 6]);
    layer l =
        with_tokens(new_layer(format_pairs[i % FORMAT_PAIRS], NTH_CHOICE(activation, i)), TOKENS);
    sample(l.moe.x, SAMPLE_SPREAD);
    set(l.moe.x, 3, 17, INFINITY);
    set(l.moe.x, 8, 0, NAN);
    l.moe.numerics = numerics_of(presets[i % 6]);
    return l;
}

static moebit_tensor output_of(layer l)
{
    l.moe.y = new_like(l.moe.x);
    run_in_place(&l);
    return l.moe.y;
}

static layer some_tokens(layer l, const int32_t *tokens, int count)
{
    l.moe.x = gathered(l.moe.x, tokens, count);
    l.moe.topk_ids = gathered(l.moe.topk_ids, tokens, count);
    l.moe.topk_weights = gathered(l.moe.topk_weights, tokens, count);
    return l;
}

TEST(a_token_does_not_depend_on_the_batch)
{
    const int32_t tokens[] = {20, 4, 4, 9, 0, 13, 7};
    for (int i = 0; i < 18; i++) {
        layer l = layer_number(i);
        moebit_tensor y = output_of(l);
        for (int count = 0; count <= COUNT(tokens); count = 2 * count + 1)
            assert_same("y", output_of(some_tokens(l, tokens, count)), gathered(y, tokens, count));
    }
}

TEST(chunks_strides_and_writing_over_x_change_no_bit)
{
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        layer l = layer_number(i), whole = run_layer(l, presets[i % 6]);
        l.moe.chunk_tokens = 1 + i;
        assert_same_layer(run_layer(l, presets[i % 6]), whole);
        l.moe.y = l.moe.x = strided(l.moe.x);
        l.moe.topk_ids = strided(l.moe.topk_ids), l.moe.topk_weights = strided(l.moe.topk_weights);
        run_in_place(&l);
        assert_same("y", l.moe.y, whole.moe.y);
    }
}

TEST(all_tokens_may_go_to_one_expert_or_to_none)
{
    layer l = layer_number(0);
    fill(l.moe.topk_ids, 2);
    moebit_tensor y = output_of(l);
    const int32_t last[] = {TOKENS - 1};
    assert_same("y", output_of(some_tokens(l, last, 1)), gathered(y, last, 1));

    fill(l.moe.topk_ids, -1), fill(l.moe.topk_weights, NAN), fill(y, 0);
    assert_same("y", output_of(l), y);
}

static moebit_tensor output_with_threads(layer l, int threads)
{
    moebit_context *usual = context;
    context = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, threads);
    moebit_tensor y = output_of(l);
    moebit_context_destroy(context);
    context = usual;
    return y;
}

TEST(the_thread_count_changes_no_bit)
{
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        layer l = layer_number(i);
        assert_same("y", output_with_threads(l, 2 + i % 4), output_of(l));
    }
}

static void set_state(int rounding, bool flushing)
{
#ifdef _OPENMP
#pragma omp parallel num_threads(3)
#endif
    {
        fesetround(rounding);
        set_flushing(flushing);
    }
    /* LLVM's OpenMP restores the calling thread's state. */
    fesetround(rounding);
    set_flushing(flushing);
}

TEST(the_callers_rounding_and_flush_modes_change_no_bit)
{
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        layer l = layer_number(i);
        moebit_tensor want = output_of(l);
        moebit_tensor x = sample(new_matrix(MOEBIT_DTYPE_F32, 300, 128), SAMPLE_EXTREME);
        moebit_quantize_args codes = quantized(quantize_args_for(NTH_OF(i, SCALED_FORMATS), x, ""));

        set_state(modes[i % 3], true);
        moebit_tensor got = output_of(l), threaded = output_with_threads(l, 3);
        moebit_quantize_args got_codes = quantized(codes);
        int rounding_after = fegetround();
        volatile float tiny = 0x1p-126f, halved = tiny / 2;
        set_state(FE_TONEAREST, false);

        assert_int_equal(rounding_after, modes[i % 3]);
#if defined(__x86_64__) || defined(__aarch64__)
        assert_bits(halved, 0);
#else
        (void)halved;
#endif
        assert_same("y", got, want);
        assert_same("y of three threads", threaded, want);
        assert_same("data", got_codes.data, codes.data);
        assert_same("scale", got_codes.scale, codes.scale);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_does_not_depend_on_the_batch),
        cmocka_unit_test(chunks_strides_and_writing_over_x_change_no_bit),
        cmocka_unit_test(all_tokens_may_go_to_one_expert_or_to_none),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(the_callers_rounding_and_flush_modes_change_no_bit),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
