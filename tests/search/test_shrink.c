/* Shrinking and the seeded search, on kernels with faults that depend on the input. */
#include "io/safetensors.h"
#include "moebit/fuzz.h"
#include "tests/case/cases.h"
#include "validate/case/elements.h"

#include <string.h>

typedef struct fault {
    const char *result;
    int64_t least_tokens;
    const char *needed_key;
    const char *input; /* fails only while this tensor holds the marker */
    uint64_t marker;
    moebit_status status; /* if not OK, it is given in place of a wrong result */
    int runs;
} fault;

static bool triggers(const fault *planted, const moebit_file *inputs, moebit_tensor result)
{
    if (result.shape[0] < planted->least_tokens || moebit_count_elements(&result) == 0 ||
        (planted->needed_key && !moebit_file_get(inputs, planted->needed_key)))
        return false;
    if (!planted->input)
        return true;
    moebit_tensor tensor = view_of(inputs, planted->input);
    for (int64_t i = 0; i < moebit_count_elements(&tensor); i++)
        if (moebit_element_bits(&tensor, i) == planted->marker)
            return true;
    return false;
}

static moebit_status faulty_kernel(void *user, const moebit_file *inputs, moebit_file **results,
                                   moebit_error *cause)
{
    fault *planted = user;
    planted->runs++;
    assert_done(moebit_case_run(context, inputs, NULL, results, &error));
    moebit_tensor result = view_of(*results, planted->result);
    if (!triggers(planted, inputs, result))
        return MOEBIT_OK;
    if (planted->status == MOEBIT_OK) {
        memset(result.data, 0x4b, moebit_count_bytes(&result));
        return MOEBIT_OK;
    }
    moebit_file_close(*results);
    return moebit_error_set(cause, planted->status, "the planted failure");
}

static moebit_fuzz_options options_for(fault *planted)
{
    moebit_fuzz_options options;
    moebit_fuzz_defaults(&options, sizeof options);
    options.kernel = faulty_kernel;
    options.user = planted;
    options.exact = true;
    return options;
}

static moebit_fuzz_result shrunk(const moebit_file *file, moebit_fuzz_options options)
{
    moebit_fuzz_result result = {.size = sizeof result};
    assert_done(moebit_shrink(context, file, &options, &result, &error));
    assert_non_null(kept(result.failing));
    if (!result.crashed)
        assert_int_equal(report_on(result.failing).verdict, MOEBIT_VERDICT_WRONG);
    return result;
}

static void assert_shape(const moebit_file *file, const char *name, const char *expected)
{
    char text[MOEBIT_SHAPE_TEXT_SIZE];
    moebit_tensor tensor = view_of(file, name);
    if (strcmp(moebit_shape_text(tensor.rank, tensor.shape, text), expected) != 0)
        fail_case("%s is %s, not %s", name, text, expected);
}

TEST(a_fault_on_every_input_leaves_the_least_case)
{
    static const char *const cases[][5] = {
        {"moe", "", "out.y", "w13", "[1, 32, 8]"},
        {"moe", "format=mxfp4 activation=swiglu_oai w13_layout=interleaved", "out.y", "w2",
         "[1, 32, 16]"},
        {"moe", "format=fp8_block logits_dtype=bf16", "out.y", "w13", "[1, 256, 128]"},
        {"moe", "activation=relu2 num_shared_experts=1", "out.y", "w13", "[2, 16, 8]"},
        {"moe", "weight_layout=trtllm x_scale_layout=8x4", "out.y", "w13", "[1, 256, 128]"},
        {"moe", "first_stage=gemm2", "out.y", "h", "[2, 8]"},
        {"quantize", "scale_layout=128x4", "out.x", "x", "[1, 16]"},
        {"dequantize", "scale_layout=8x4", "out.y", "x", "[1, 128]"},
        {"dot", "a_format=mxfp8 b_format=mxfp4", "out.d", "b", "[1, 16]"},
        {"dot", "pairing=rows", "out.d", "b", "[1, 8]"},
        {"route", "routing_method=deepseek_v3", "out.topk_weights", "logits", "[1, 1]"},
        {"norm", "residual_rounding=after", "out.y", "residual", "[1, 16]"},
        {"finalize", "variant=trtllm_allreduce", "out.norm", "expanded_idx_to_permuted_idx",
         "[2, 1, 1]"}};
    for (int i = 0; i < COUNT(cases); i++) {
        describe("%s %s", cases[i][0], cases[i][1]);
        fault planted = {.result = cases[i][2]};
        moebit_file *file = generated(cases[i][0], cases[i][1], "256,128,4,2", 9);
        assert_shape(shrunk(file, options_for(&planted)).failing, cases[i][3], cases[i][4]);
    }
}

TEST(the_token_that_matters_stays_with_its_result)
{
    moebit_file *file = generated("moe", "weight_layout=cutlass x_scale_layout=8x4", "tiny", 21);
    moebit_tensor logits = editable(file, "logits");
    fault planted = {.result = "out.y", .input = "logits", .marker = 0x42f00000}; /* 120 */
    moebit_element_put(&logits, 13 * 8 + 5, planted.marker);
    moebit_file *small = shrunk(file, options_for(&planted)).failing;
    assert_shape(small, "logits", "[1, 1]");
    /* That expert had all the weight, so the token's output is what it was. */
    moebit_tensor before = view_of(results_of(file, false, true), "out.y");
    assert_memory_equal(view_of(results_of(small, false, true), "out.y").data,
                        (uint16_t *)before.data + 13 * 256, 256 * sizeof(uint16_t));
}

TEST(given_ids_follow_their_experts)
{
    moebit_file *file = NULL;
    moebit_generate_options strict = {sizeof strict, "64,32,128,4", 12, .data = MOEBIT_DATA_STRICT};
    assert_done(moebit_case_create("moe", NULL, &file, &error));
    assert_done(moebit_case_generate(kept(file), &strict, &error));
    moebit_tensor scales = view_of(file, "w13_global_scale"), ids = view_of(file, "topk_ids");
    fault planted = {.result = "out.y", .input = "topk_weights", .marker = 0x40000000}; /* 2 */
    moebit_tensor weights = editable(file, "topk_weights");
    moebit_element_put(&weights, 30, planted.marker);
    moebit_fuzz_result result = shrunk(file, options_for(&planted));
    moebit_file *small = result.failing;
    assert_in_range(result.trials, 1, 25); /* the unused experts go in one step */
    assert_shape(small, "topk_ids", "[1, 1]");
    assert_shape(small, "w13_global_scale", "[1, 2]");
    assert_int_equal(*(int32_t *)view_of(small, "topk_ids").data, 0);
    assert_memory_equal(view_of(small, "w13_global_scale").data,
                        (float *)scales.data + 2 * moebit_element_bits(&ids, 30),
                        2 * sizeof(float));
    assert_null(moebit_file_get(small, "inputs"));
}

TEST(a_crash_shrinks_to_its_threshold_within_the_budget)
{
    moebit_file *file = generated("quantize", "", "tiny", 100);
    fault planted = {.result = "out.x", .least_tokens = 9, .status = MOEBIT_DEVICE_ERROR};
    moebit_fuzz_options options = options_for(&planted);
    moebit_fuzz_result result = shrunk(file, options);
    assert_true(result.crashed);
    assert_null(moebit_file_find(result.failing, "out.x"));
    assert_shape(result.failing, "x", "[9, 16]");

    planted.runs = 0;
    options.max_trials = 1;
    assert_shape(shrunk(file, options).failing, "x", "[50, 256]");
    assert_int_equal(planted.runs, 2);
}

TEST(the_search_finds_a_rare_key_and_drops_the_others)
{
    moebit_file *model = NULL;
    assert_done(moebit_case_create("route", NULL, &model, &error));
    fault planted = {.result = "out.topk_weights", .needed_key = "sum_order"};
    moebit_fuzz_options options = options_for(&planted);
    moebit_fuzz_result result = {.size = sizeof result}, replayed = result;
    options.rounds = 20;
    assert_done(moebit_fuzz(context, kept(model), &options, &result, &error));
    assert_true(!result.failing && result.passed == 20);

    options.any_keys = true;
    assert_done(moebit_fuzz(context, model, &options, &result, &error));
    assert_non_null(kept(result.failing));
    assert_non_null(moebit_file_get(result.failing, "sum_order"));
    assert_null(moebit_file_get(result.failing, "numerics"));

    options.first_round = result.round;
    options.rounds = 1;
    assert_done(moebit_fuzz(context, model, &options, &replayed, &error));
    assert_true(same_bytes(view_of(kept(replayed.failing), "out.topk_ids"),
                           view_of(result.failing, "out.topk_ids")));
}

TEST(a_kernel_that_takes_nothing_or_gives_up_is_an_error)
{
    moebit_file *model = NULL;
    assert_done(moebit_case_create("norm", NULL, &model, &error));
    kept(model);
    for (int i = 0; i < 2; i++) {
        fault planted = {.result = "out.y", .status = i ? MOEBIT_IO_ERROR : MOEBIT_UNSUPPORTED};
        moebit_fuzz_options options = options_for(&planted);
        moebit_fuzz_result result = {.size = sizeof result};
        options.rounds = 3;
        assert_int_equal(moebit_fuzz(context, model, &options, &result, &error), planted.status);
        assert_non_null(strstr(error.message, "the planted failure"));
        assert_int_equal(planted.runs, i ? 1 : 3);
    }
    moebit_fuzz_result result = {.size = sizeof result};
    assert_refused(moebit_shrink(context, model, NULL, &result, &error), "no kernel");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fault_on_every_input_leaves_the_least_case),
        cmocka_unit_test(the_token_that_matters_stays_with_its_result),
        cmocka_unit_test(given_ids_follow_their_experts),
        cmocka_unit_test(a_crash_shrinks_to_its_threshold_within_the_budget),
        cmocka_unit_test(the_search_finds_a_rare_key_and_drops_the_others),
        cmocka_unit_test(a_kernel_that_takes_nothing_or_gives_up_is_an_error),
    };
    return RUN_WITH_FILES_ON_CPU(tests);
}
