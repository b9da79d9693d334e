/* The same experts, given in other layouts, scale terms and subsets, give the same bits. */
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>

static void arrange(const moebit_weights_args *w, bool gated, moebit_tensor *data,
                    moebit_tensor *scale, moebit_tensor *bias)
{
    moebit_arrange_args args;
    moebit_arrange_defaults(&args, sizeof args);
    args.layout = w->layout, args.format = w->format, args.gated = gated;
    args.epilogue_tile_m = w->epilogue_tile_m, args.block_bytes = w->block_bytes;
    args.data = *data, args.scale = *scale, args.bias = *bias;
    args.arranged_data = *data = new_like(*data);
    args.arranged_scale = *scale = new_like(*scale); /* these sizes need no padding */
    args.arranged_bias = *bias = new_like(*bias);
    assert_ok(moebit_arrange(context, &args));
}

TEST(prepared_layouts_give_the_bits_of_plain_ones)
{
    const int pairs[] = {0, 2, 5, 6, 7, 8, 9};
    for (int i = 0; i < COUNT(pairs); i++) {
        bool gated = i != 1;
        layer plain = run_layer(new_layer(format_pairs[pairs[i]],
                                          gated ? MOEBIT_ACTIVATION_SILU : MOEBIT_ACTIVATION_RELU2),
                                "");
        bool fp8_block = plain.weights.format == MOEBIT_FORMAT_FP8_BLOCK;
        EACH_CHOICE (weight_layout, layout) {
            if (layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP)
                continue;
            bool trtllm = layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM;
            if (fp8_block && !trtllm && layout != MOEBIT_WEIGHT_LAYOUT_CUTLASS)
                continue;
            describe("pair %d, %s", pairs[i], moebit_choice_name("weight_layout", (int)layout));
            layer l = plain;
            moebit_weights_args *w = &l.weights;
            w->layout = layout;
            w->epilogue_tile_m = fp8_block && trtllm ? 64 : 128;
            w->block_bytes = trtllm && pairs[i] >= 7 ? 128 : 0;
            arrange(w, gated, &w->w13, &w->w13_scale, &w->w13_bias);
            arrange(w, false, &w->w2, &w->w2_scale, &w->w2_bias);
            assert_same_layer(run_layer(l, ""), plain);
        }
    }
}

TEST(weights_may_be_strided_and_dropped_after_preparation)
{
    layer want = run_layer(new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU), ""),
          l = with_layer_outputs(want, "");
    moebit_weights_args *w = &l.weights;
    moebit_tensor *tensors[] = {&w->w13, &w->w13_scale, &w->w13_bias, &w->w13_global_scale,
                                &w->w2,  &w->w2_scale,  &w->w2_bias};
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = strided(*tensors[i]);
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, w, &weights));
    for (int i = 0; i < COUNT(tensors); i++)
        random_codes(*tensors[i]);
    l.moe.weights = weights;
    assert_ok(moebit_moe(context, &l.moe));
    moebit_weights_destroy(context, weights);
    assert_same_layer(l, want);
}

/* Per expert: a * b / c in fp32. An absent tensor is 1, and `b_col` picks gate or up. */
static moebit_tensor combined(moebit_tensor a, moebit_tensor b, int b_col, moebit_tensor c)
{
    moebit_tensor result = new_vector(MOEBIT_DTYPE_F32, LAYER_EXPERTS);
    for (int e = 0; e < LAYER_EXPERTS; e++) {
        float factor = !b.dtype ? 1 : b.rank == 2 ? get(b, e, b_col) : get(b, 0, e);
        set(result, 0, e, (a.dtype ? get(a, 0, 0) : 1) * factor / (c.dtype ? get(c, 0, 0) : 1));
    }
    return result;
}

static moebit_tensor reciprocals(moebit_tensor tensor)
{
    moebit_tensor result = new_like(tensor);
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        set(result, 0, i, 1 / get(tensor, 0, i));
    return result;
}

/* One global scale for gate and up, as the folded forms need. */
static layer layer_to_fold(moebit_activation activation)
{
    layer l = new_layer(format_pairs[0], activation);
    for (int e = 0; e < LAYER_EXPERTS; e++)
        set(l.weights.w13_global_scale, e, 1, get(l.weights.w13_global_scale, e, 0));
    if (activation == MOEBIT_ACTIVATION_SITU)
        l.weights.swiglu_limit.value = 1.3f;
    return l;
}

static layer without_checkpoint_scales(layer l, moebit_scale_terms terms)
{
    moebit_weights_args *w = &l.weights;
    w->scale_terms = terms;
    w->fc1_input_scale = reciprocals(w->w13_input_scale);
    w->w13_global_scale = w->w2_global_scale = w->w13_input_scale = w->w2_input_scale = ABSENT;
    return l;
}

TEST(alphas_give_the_bits_of_checkpoint_terms)
{
    for (int cutlass = 0; cutlass < 2; cutlass++) {
        layer plain = layer_to_fold(MOEBIT_ACTIVATION_SWIGLU_OAI);
        const moebit_weights_args *w = &plain.weights;
        layer l = without_checkpoint_scales(plain, cutlass ? MOEBIT_SCALE_TERMS_CUTLASS
                                                           : MOEBIT_SCALE_TERMS_CUTEDSL);
        l.weights.w1_alpha = combined(w->w13_input_scale, w->w13_global_scale, 0, ABSENT);
        l.weights.w2_alpha = combined(w->w2_input_scale, w->w2_global_scale, 0, ABSENT);
        l.weights.fc2_input_scale = reciprocals(w->w2_input_scale);
        const char *preset = cutlass ? "cutlass" : "cutedsl";
        assert_same_layer(run_layer(l, preset), run_layer(plain, preset));
    }
}

static moebit_tensor divided_by_expert(moebit_tensor tensor, moebit_tensor divisors)
{
    moebit_tensor result = new_like(tensor);
    for (int e = 0; e < LAYER_EXPERTS; e++)
        for (int64_t col = 0; col < cols_of(tensor); col++)
            set(result, e, col, get(tensor, e, col) / get(divisors, 0, e));
    return result;
}

static void divide_parameter(moebit_parameter *parameter, float usual, moebit_tensor divisors)
{
    moebit_tensor values = new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 1);
    fill(values, parameter->value);
    *parameter = (moebit_parameter){usual, divided_by_expert(values, divisors)};
}

/* As a caller of TRT-LLM-gen prepares its arguments. */
static layer in_trtllm_terms(layer plain)
{
    const moebit_weights_args *w = &plain.weights;
    layer l = without_checkpoint_scales(plain, MOEBIT_SCALE_TERMS_TRTLLM);
    moebit_tensor first = combined(w->w13_input_scale, w->w13_global_scale, 0, ABSENT);
    moebit_tensor second = combined(w->w2_input_scale, w->w2_global_scale, 0, ABSENT);
    l.weights.output1_scale_gate_scalar = first;
    l.weights.output2_scale_scalar = second;
    l.weights.output1_scale_scalar =
        !is_linear_in_up(w->activation)
            ? combined(ABSENT, ABSENT, 0, w->w2_input_scale)
            : combined(w->w13_input_scale, w->w13_global_scale, 1, w->w2_input_scale);
    l.weights.w13_bias = divided_by_expert(w->w13_bias, first);
    l.weights.w2_bias = divided_by_expert(w->w2_bias, second);
    if (isfinite(w->swiglu_limit.value))
        divide_parameter(&l.weights.swiglu_limit, INFINITY, first);
    if (w->swiglu_beta.value != 0)
        divide_parameter(&l.weights.swiglu_beta, 0, first);
    return l;
}

TEST(trtllm_scalars_give_the_bits_of_checkpoint_terms)
{
    EACH_CHOICE (activation, activation) {
        if (activation == MOEBIT_ACTIVATION_SWIGLU_STEP) /* which that kernel lacks */
            continue;
        describe("%s", moebit_choice_name("activation", (int)activation));
        layer plain = layer_to_fold(activation);
        assert_same_layer(run_layer(in_trtllm_terms(plain), "trtllm"), run_layer(plain, "trtllm"));
    }
}

static void round_down_to_powers_of_two(moebit_tensor tensor)
{
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        set(tensor, 0, i, ldexpf(1, ilogbf(get(tensor, 0, i))));
}

/* Then no order of multiplying or dividing by them rounds. */
TEST(with_powers_of_two_every_folding_agrees)
{
    EACH_CHOICE (activation, activation) {
        describe("%s", moebit_choice_name("activation", (int)activation));
        layer plain = new_layer(format_pairs[activation % 2 * 6], activation), encoded = plain;
        moebit_weights_args *w = &encoded.weights;
        w->scale_terms = MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
        moebit_tensor *scales[] = {&w->w13_global_scale, &w->w2_global_scale, &w->w13_input_scale,
                                   &w->w2_input_scale};
        for (int i = 0; i < COUNT(scales); i++) {
            round_down_to_powers_of_two(*scales[i]);
            *scales[i] = reciprocals(*scales[i]);
        }
        layer want = run_layer(plain, "");
        assert_same_layer(run_layer(encoded, ""), want);
        assert_same("y", run_layer(plain, "scale_folding=raw").moe.y, want.moe.y);
        assert_same("y", run_layer(plain, "scale_folding=raw bias2=after").moe.y,
                    run_layer(plain, "bias2=after").moe.y);
    }
}

static layer with_experts(layer l, const int32_t *experts, int count)
{
    moebit_weights_args *w = &l.weights;
    moebit_tensor *stacks[] = {&w->w13,
                               &w->w13_scale,
                               &w->w13_bias,
                               &w->w13_global_scale,
                               &w->w2,
                               &w->w2_scale,
                               &w->w2_bias,
                               &w->w2_global_scale,
                               &w->w2_input_scale,
                               &w->swiglu_limit.per_expert};
    for (int i = 0; i < COUNT(stacks); i++)
        *stacks[i] = gathered(*stacks[i], experts, count);
    return l;
}

static layer layer_with_distinct_experts(void)
{
    layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU);
    l.weights.w2_input_scale = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(0.02f, 0.09f, 0.03f, 0.05f));
    l.weights.swiglu_limit.per_expert = vector_of(MOEBIT_DTYPE_F32, 4, VALUES(1, 2, 0.5f, 3));
    return l;
}

TEST(keep_prepares_a_subset_in_its_order)
{
    const int32_t keep[] = {3, 0, 2};
    layer l = layer_with_distinct_experts();
    l.weights.num_shared_experts = 1;
    layer want = run_layer(with_experts(l, keep, 3), "");
    l.weights.keep = keep, l.weights.keep_count = 3;
    assert_same_layer(run_layer(l, ""), want);
}

TEST(permuting_the_experts_changes_no_bit)
{
    const int32_t order[] = {2, 0, 3, 1};
    const float place[] = {1, 3, 0, 2, -1, -1};
    for (int hopper = 0; hopper < 2; hopper++) {
        const char *preset = hopper ? "hopper" : "exact";
        layer want = run_layer(layer_with_distinct_experts(), preset),
              l = with_experts(want, order, 4);
        l.moe.expert_map = vector_of(MOEBIT_DTYPE_I32, 6, place);
        assert_same_layer(run_layer(l, preset), want);

        l.moe.expert_map = ABSENT;
        l.moe.topk_ids = new_like(want.moe.topk_ids);
        for (int i = 0; i < LAYER_TOKENS * LAYER_TOP_K; i++)
            set(l.moe.topk_ids, 0, i, place[((int)get(want.moe.topk_ids, 0, i) + 6) % 6]);
        assert_same_layer(run_layer(l, preset), want);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prepared_layouts_give_the_bits_of_plain_ones),
        cmocka_unit_test(weights_may_be_strided_and_dropped_after_preparation),
        cmocka_unit_test(alphas_give_the_bits_of_checkpoint_terms),
        cmocka_unit_test(trtllm_scalars_give_the_bits_of_checkpoint_terms),
        cmocka_unit_test(with_powers_of_two_every_folding_agrees),
        cmocka_unit_test(keep_prepares_a_subset_in_its_order),
        cmocka_unit_test(permuting_the_experts_changes_no_bit),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
