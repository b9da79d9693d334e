/* Strict inputs: no legitimate choice of numerics may change a bit of the output. */
#include "common/numerics/formats.h"
#include "moebit/suite.h"
#include "tests/case/cases.h"
#include "validate/case/elements.h"
#include "validate/case/inputs.h"
#include "validate/case/registry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static moebit_status try_to_make(const char *op, const char *keys, const char *shape,
                                 int64_t tokens, moebit_data data, moebit_file **file)
{
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = shape;
    options.tokens = tokens;
    options.data = data;
    options.seed = random_bits();
    options.poisoned = true;
    assert_done(moebit_case_create(op, NULL, file, &error));
    return moebit_case_generate(with_keys(kept(*file), keys), &options, &error);
}

static bool is_legitimate(const char *key, int value, moebit_format format)
{
    if (strstr(key, "recipe"))
        return value == 0 ||
               (moebit_recipe_applies((moebit_recipe)value, format) &&
                value != MOEBIT_RECIPE_CEIL && !strstr(moebit_choice_name(key, value), "4over6"));
    if (strcmp(key, "gemm1_out") == 0 && value == MOEBIT_GEMM1_OUT_FP8_BLOCK)
        return format == MOEBIT_FORMAT_FP8_BLOCK;
    /* Strict inputs are there to show partial sums in BF16. */
    if (strcmp(key, "stream_k_sum") == 0)
        return value != MOEBIT_PRECISION_BF16;
    /* These give scales another range or grid, or rows another type, which makes another format. */
    if (strcmp(key, "combine_dtype") == 0)
        return !value || value == MOEBIT_COMBINE_DTYPE_BF16;
    if (strcmp(key, "scale_max") == 0)
        return value != MOEBIT_SCALE_MAX_256;
    return strcmp(key, "scale_type") != 0 || value != MOEBIT_SCALE_TYPE_UE8M0;
}

static void draw_numerics(moebit_file *file)
{
    const char *name = moebit_file_get(file, "act_format");
    moebit_format format = name ? (moebit_format)moebit_choice_value("format", name) : 0;
    int preset = random_between(MOEBIT_PRESET_EXACT, MOEBIT_PRESET_CUTEDSL_WIRE);
    assert_done(moebit_file_set(file, "numerics", moebit_choice_name("preset", preset), &error));
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        const char *const *names = moebit_choices(key);
        int count = 0;
        while (names && names[count])
            count++;
        const char *stated = moebit_file_get(file, key);
        if (stated && names && !is_legitimate(key, moebit_choice_value(key, stated), format))
            continue;
        int value = random_between(0, names ? count - 1 : 4);
        char number[2] = {(char)('0' + value)};
        bool set = value && is_legitimate(key, value, format);
        assert_done(moebit_file_set(file, key,
                                    !set    ? NULL
                                    : names ? names[value]
                                            : number,
                                    &error));
    }
    /* A weight that is no power of two moves h. */
    if (moebit_file_get(file, "user.routed_scaling_factor"))
        with_keys(file, "router_weight_at=sum");
}

/* How many of `count` random variants differ from the exact one. */
static int count_dissent(moebit_file *file, const char *output, int count)
{
    moebit_tensor exact = view_of(results_of(file, false, true), output);
    int64_t zeros = 0;
    for (int64_t i = 0; i < moebit_count_elements(&exact); i++) {
        double value = moebit_element_value(&exact, i);
        assert_true(value - value == 0);
        zeros += value == 0;
    }
    assert_true(zeros <= moebit_count_elements(&exact) * 9 / 10);
    int dissent = 0;
    for (int i = 0; i < count; i++) {
        draw_numerics(file);
        assert_done(moebit_remove_unread(file, NULL, &error));
        moebit_file *results = NULL;
        assert_done(moebit_case_run(context, file, NULL, &results, &error));
        dissent += !same_bytes(exact, view_of(results, output));
        moebit_file_close(results);
    }
    return dissent;
}

static void expect_agreement(const char *op, const char *keys, const char *shape, int64_t tokens,
                             int count)
{
    const char *more = getenv("MOEBIT_TEST_VARIANTS");
    moebit_file *file = NULL;
    describe("%s %s, shape %s", op, keys, shape);
    assert_done(try_to_make(op, keys, shape, tokens, MOEBIT_DATA_STRICT, &file));
    count = more ? (int)strtol(more, NULL, 10) : count;
    int dissent = count_dissent(file, strcmp(op, "dot") ? "out.y" : "out.d", count);
    if (dissent)
        fail_case("%d of %d variants differ", dissent, count);
}

static const char *const formats[] = {
    "format=nvfp4",
    "format=nvfp4 per_token_scale=1",
    "format=nvfp4 act_format=bf16",
    "format=mxfp4",
    "format=mxfp4 act_format=mxfp4",
    "format=mxfp4 act_format=bf16",
    "format=mxfp8",
    "format=fp8_tensor",
    "format=fp8_token",
    "format=fp8_block",
    "format=fp8_block scale_type=ue8m0",
    "recipe=flashinfer_4over6 requantize_recipe=flashinfer_4over6",
    "requantize_recipe=flashinfer_ieee_4over6 per_token_scale=1 scale_max=256",
    "format=bf16"};

static const char *const activations[] = {
    "activation=silu",
    "activation=silu swiglu_limit=2.5 routed_scaling_factor=2.5",
    "activation=swiglu_oai swiglu_alpha=1.702 swiglu_beta=1 swiglu_limit=7",
    "activation=swiglu_step swiglu_limit=3",
    "activation=gelu routed_scaling_factor=1.5 apply_routed_scale_to_output=1",
    "activation=gelu_tanh",
    "activation=relu2",
    "activation=situ situ_beta=4 situ_linear_beta=25"};

static const char *joined(const char *first, const char *second)
{
    char *text = scratch(256);
    snprintf(text, 256, "%s %s", first, second);
    return text;
}

TEST(every_format_and_activation_gives_one_result)
{
    for (int f = 0; f < COUNT(formats); f++)
        for (int a = 0; a < COUNT(activations); a++)
            expect_agreement("moe", joined(formats[f], activations[a]), "256,128,3,2", 3, 8);
}

static bool has_input_scales(const char *keys)
{
    return moebit_file_find(generated("moe", keys, "128,128,3,2", 1), "w2_input_scale");
}

TEST(so_does_every_form_of_the_layer)
{
    static const char *const forms[] = {
        "scale_terms=compressed_tensors",
        "scale_terms=trtllm weight_layout=trtllm",
        "scale_terms=trtllm activation=swiglu_oai swiglu_beta=1 swiglu_limit=3",
        "scale_terms=trtllm activation=situ swiglu_limit=5",
        "scale_terms=cutedsl w13_layout=interleaved",
        "scale_terms=cutlass weight_layout=cutlass",
        "input_scales=per_expert",
        "router_weight_on_input=x num_shared_experts=1",
        "router_weight_on_input=accumulator out_dtype=f32",
        "norm_variant=single_rounding residual_rounding=before",
        "finalize_variant=trtllm_allreduce",
        "local_expert_offset=1 num_shared_experts=2 routed_scale=2.5"};
    for (int f = 0; f < COUNT(formats); f++)
        for (int i = 0; i < COUNT(forms); i++)
            if ((!strstr(formats[f], "fp8_block") || !strstr(forms[i], "layout")) &&
                (!strstr(forms[i], "input_scales") || has_input_scales(formats[f])))
                expect_agreement("moe", joined(formats[f], forms[i]), "128,128,3,2", 2, 4);
}

TEST(so_do_odd_shapes_and_more_tokens_than_patterns)
{
    expect_agreement("moe", "", "16,16,1,1", 3, 20);
    expect_agreement("moe", "", "80,48,5,3", 70, 20);
    expect_agreement("moe", "", "7168,32,2,2", 2, 10);
    expect_agreement("moe", "", "32,16,40,40", 2, 10);
    expect_agreement("moe", "format=mxfp4", "32,96,2,1", 1, 20);
    expect_agreement("moe", "format=bf16", "37,5,3,2", 9, 20);
    expect_agreement("moe", "format=fp8_tensor", "7,11,3,2", 9, 20);
}

TEST(the_bias_may_be_added_after_a_rounding)
{
    for (int f = 0; f < COUNT(formats); f++) {
        moebit_file *file = NULL;
        describe("%s", formats[f]);
        assert_done(try_to_make("moe", joined(formats[f], activations[2]), "512,128,2,2", 12,
                                MOEBIT_DATA_STRICT, &file));
        moebit_file *right = results_of(file, true, true);
        const float *bias = view_of(file, "w13_bias").data;
        const int32_t *ids = view_of(file, "topk_ids").data;
        copy_tensor(file, "gemm1", view_of(right, "out.gemm1"));
        moebit_tensor sums = editable(file, "gemm1");
        int64_t cols = moebit_tensor_cols(&sums);
        for (int64_t i = 0; i < moebit_count_elements(&sums); i++) {
            float *sum = (float *)sums.data + i, added = bias[ids[i / cols] * cols + i % cols];
            *sum = moebit_round_bf16(moebit_round_bf16(*sum - added) + added);
        }
        moebit_file_remove(file, "x");
        with_keys(file, "first_stage=activation");
        assert_true(
            same_bytes(view_of(right, "out.y"), view_of(results_of(file, false, true), "out.y")));
    }
}

/* Marlin's NVFP4 sums carry 2^-119 when they are rounded to BF16. */
TEST(no_sum_needs_the_bits_of_a_subnormal)
{
    moebit_file *file = NULL;
    assert_done(
        try_to_make("moe", "act_format=bf16", "1024,2048,4,4", 30, MOEBIT_DATA_STRICT, &file));
    moebit_tensor h = view_of(results_of(file, true, true), "out.h");
    for (int64_t i = 0; i < moebit_count_elements(&h); i++) {
        float least_sum = ldexpf((float)moebit_element_value(&h, i) * 0.5f * 64, -119);
        assert_true(moebit_round_bf16(least_sum) == least_sum);
    }
}

TEST(a_router_is_strict_and_shows_logits_that_are_a_little_off)
{
    int found = 0;
    for (int index = 0; index < moebit_suite_count(); index++) {
        if (strncmp(moebit_suite_name(index), "strict-router", strlen("strict-router")) != 0)
            continue;
        moebit_file *file = NULL;
        describe("%s", moebit_suite_name(index));
        assert_done(moebit_suite_case(index, random_bits(), &file, &error));
        moebit_tensor right = view_of(results_of(kept(file), false, true), "out.y");
        assert_int_equal(count_dissent(file, "out.y", 30), 0);
        moebit_tensor logits = editable(file, "logits");
        for (int64_t i = 0; i < moebit_count_elements(&logits); i++)
            ((float *)logits.data)[i] *= 1.02f;
        assert_false(same_bytes(right, view_of(results_of(file, false, true), "out.y")));
        found++;
    }
    assert_true(found > 0);
}

TEST(a_dot_product_is_exact_on_every_instruction)
{
    static const char *const pairs[] = {
        "a_format=nvfp4 b_format=nvfp4", "a_format=mxfp4 b_format=mxfp4",
        "a_format=mxfp8 b_format=mxfp4", "a_format=bf16 b_format=nvfp4",
        "a_format=e4m3 b_format=e5m2",   "a_format=fp8_block b_format=fp8_block",
        "a_format=fp16 b_format=fp16",   "a_format=fp32 b_format=bf16"};
    for (int i = 0; i < COUNT(pairs); i++) {
        expect_agreement("dot", pairs[i], "256,5,1,1", 3, 20);
        expect_agreement("dot", pairs[i], "32768,2,1,1", 2, 10);
    }
}

TEST(the_same_variants_disagree_on_ordinary_inputs)
{
    moebit_file *file = NULL;
    assert_done(try_to_make("moe", "", "256,128,3,2", 3, MOEBIT_DATA_GAUSSIAN, &file));
    assert_true(count_dissent(file, "out.y", 20) >= 15);
}

TEST(what_cannot_be_strict_is_refused)
{
    static const char *const cases[][3] = {
        {"moe", "routed_scaling_factor=2.827", "power of two"},
        {"moe", "finalize_variant=expert_norm", "before any norm"},
        {"moe", "first_stage=gemm1", "every stage"},
        {"moe", "top_k=9", "top_k"},
        {"moe", "swiglu_limit=1e-9", "no strict weights"},
        {"norm", "", "only moe and dot"}};
    for (int i = 0; i < COUNT(cases); i++) {
        moebit_file *file = NULL;
        assert_refused(
            try_to_make(cases[i][0], cases[i][1], "64,16,4,2", 1, MOEBIT_DATA_STRICT, &file),
            cases[i][2]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_and_activation_gives_one_result),
        cmocka_unit_test(so_does_every_form_of_the_layer),
        cmocka_unit_test(so_do_odd_shapes_and_more_tokens_than_patterns),
        cmocka_unit_test(the_bias_may_be_added_after_a_rounding),
        cmocka_unit_test(no_sum_needs_the_bits_of_a_subnormal),
        cmocka_unit_test(a_router_is_strict_and_shows_logits_that_are_a_little_off),
        cmocka_unit_test(a_dot_product_is_exact_on_every_instruction),
        cmocka_unit_test(the_same_variants_disagree_on_ordinary_inputs),
        cmocka_unit_test(what_cannot_be_strict_is_refused),
    };
    return RUN_WITH_FILES_ON_CPU(tests);
}
