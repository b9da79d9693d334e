/* Verdicts. */
#include "tests/case/cases.h"
#include "validate/case/elements.h"

#include <string.h>

static void flip(moebit_file *file, const char *name, int64_t index, uint64_t bits)
{
    moebit_tensor tensor = editable(file, name);
    moebit_element_put(&tensor, index, moebit_element_bits(&tensor, index) ^ bits);
}

static void assert_wrong(const moebit_file *file, const char *stage, const char *words)
{
    moebit_report report = report_on(file);
    assert_int_equal(report.verdict, MOEBIT_VERDICT_WRONG);
    assert_string_equal(report.stage, stage);
    if (!strstr(report.detail, words))
        fail_case("\"%s\" lacks \"%s\"", report.detail, words);
}

static moebit_status try_check(const moebit_file *file)
{
    moebit_report report = {.size = sizeof report};
    return moebit_case_check(context, file, &report, &error);
}

TEST(one_bit_is_wrong_and_the_first_stage_is_named)
{
    moebit_file *file = results_of(generated("moe", "", "64,32,4,2", 3), true, false);
    assert_int_equal(report_on(file).verdict, MOEBIT_VERDICT_IDENTICAL);
    assert_null(report_on(file).stage);
    flip(file, "out.y", 64 + 7, 1);
    assert_wrong(file, "y", "1 of 192 elements differ, first at [1, 7]");
    flip(file, "out.h_scale", 0, 1);
    assert_wrong(file, "h_scale", "[0, 0]");
    flip(file, "out.gemm1", 5 * 64 + 63, 1);
    assert_wrong(file, "gemm1", "[5, 63]");
}

TEST(bits_tell_the_sign_of_a_zero)
{
    moebit_file *file = generated("evaluate", "function=round_bf16", "4,4,1,1", 1);
    ((float *)editable(file, "x").data)[2] = 0;
    file = results_of(file, false, false);
    flip(file, "out.y", 2, 0x80000000);
    assert_wrong(file, "y", "-0 (0x80000000), not 0 (0x00000000)");
    assert_int_equal(report_on(with_keys(file, "compare=rel_l2:0")).verdict,
                     MOEBIT_VERDICT_CONSISTENT);
}

TEST(a_bound_is_the_relative_distance)
{
    moebit_file *file = generated("dequantize", "format=fp32", "2,2,1,1", 1);
    copy_tensor(file, "x", moebit_tensor_2d((float[]){3, 4.5f}, MOEBIT_DTYPE_F32, 1, 2));
    copy_tensor(file, "out.y", moebit_tensor_2d((float[]){3, 4}, MOEBIT_DTYPE_F32, 1, 2));
    assert_wrong(with_keys(file, "compare=rel_l2:0.099"), "y", "rel_l2 0.1 > 0.099");
    assert_int_equal(report_on(with_keys(file, "compare=REL_L2:0.101")).verdict,
                     MOEBIT_VERDICT_CONSISTENT);
    flip(file, "out.y", 0, 0x3f800000); /* 3 becomes a NaN */
    assert_wrong(with_keys(file, "compare=rel_l2:0.99"), "y", "nan");
}

TEST(no_bound_covers_a_code)
{
    moebit_file *file = with_keys(vector("norm/nvfp4_gain_one"), "compare=rel_l2:0.5");
    flip(file, "out.y", 9, 1);
    assert_wrong(file, "y", "1 of");
}

TEST(the_matched_rule_is_run_too)
{
    moebit_file *file = vector("moe/nvfp4_gelu_minimax2");
    assert_int_equal(report_on(file).verdict, MOEBIT_VERDICT_CONSISTENT);
    assert_string_equal(moebit_file_get(file, "matched_intermediate"), "bf16");
    assert_wrong(with_keys(file, "matched_intermediate=fp32"), "y", "matched");
}

static void swap_first_slots(moebit_file *file, const char *name)
{
    moebit_tensor tensor = editable(file, name);
    uint64_t first = moebit_element_bits(&tensor, 0);
    moebit_element_put(&tensor, 0, moebit_element_bits(&tensor, 1));
    moebit_element_put(&tensor, 1, first);
}

TEST(routes_compare_as_sets_in_which_each_id_carries_its_weight)
{
    moebit_file *file = results_of(generated("route", "", "32,32,16,4", 3), false, false);
    swap_first_slots(file, "out.topk_ids");
    assert_wrong(file, "topk_weights", "2 of 12");
    swap_first_slots(file, "out.topk_weights");
    assert_int_equal(report_on(file).verdict, MOEBIT_VERDICT_CONSISTENT);

    moebit_tensor ids = editable(file, "out.topk_ids");
    moebit_element_put(&ids, 5, moebit_element_bits(&ids, 4));
    assert_wrong(with_keys(file, "compare=rel_l2:0.99"), "topk_ids", "[1, 1]");
}

TEST(a_result_may_be_stored_in_another_type)
{
    moebit_file *file = results_of(generated("moe", "out_dtype=f32", "64,32,4,2", 3), false, false);
    assert_done(moebit_case_set(file, "out_dtype", NULL, &error));
    assert_int_equal(report_on(file).verdict, MOEBIT_VERDICT_IDENTICAL);
    flip(file, "out.y", 0, 1);
    assert_wrong(file, "y", "differ");
}

TEST(results_that_cannot_be_judged_are_bad_input)
{
    moebit_file *file = generated("norm", "", "64,32,4,2", 3);
    assert_refused(try_check(file), "no out.* tensor");
    copy_tensor(file, "out.y", view_of(file, "weight"));
    assert_refused(try_check(file), "out.y is BF16 [64], but the inputs give BF16 [3, 64]");
    copy_tensor(file, "out.residual", view_of(file, "x"));
    assert_refused(try_check(file), "out.residual does not follow");
    copy_tensor(file, "out.z", view_of(file, "x"));
    assert_refused(try_check(file), "no result named out.z, only out.");
}

TEST(a_struct_needs_a_size_that_this_release_knows)
{
    moebit_file *file = generated("evaluate", "function=exp", "4,4,1,1", 1), *result = file;
    moebit_run_options options = {.stages = true};
    assert_refused(moebit_case_run(context, file, &options, &result, &error), "size is 0");
    assert_null(result);
    options.size = sizeof options + sizeof(size_t);
    assert_int_equal(moebit_case_run(context, file, &options, &result, &error), MOEBIT_UNSUPPORTED);

    file = results_of(file, false, false);
    moebit_report report = {.verdict = MOEBIT_VERDICT_WRONG, .detail = "untouched"};
    assert_refused(moebit_case_check(context, file, &report, &error), "size is 0");
    report.size = offsetof(moebit_report, detail); /* as an earlier release might have had it */
    assert_int_equal(moebit_case_check(context, file, &report, &error), MOEBIT_OK);
    assert_int_equal(report.verdict, MOEBIT_VERDICT_IDENTICAL);
    assert_string_equal(report.detail, "untouched");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_bit_is_wrong_and_the_first_stage_is_named),
        cmocka_unit_test(bits_tell_the_sign_of_a_zero),
        cmocka_unit_test(a_bound_is_the_relative_distance),
        cmocka_unit_test(no_bound_covers_a_code),
        cmocka_unit_test(the_matched_rule_is_run_too),
        cmocka_unit_test(routes_compare_as_sets_in_which_each_id_carries_its_weight),
        cmocka_unit_test(a_result_may_be_stored_in_another_type),
        cmocka_unit_test(results_that_cannot_be_judged_are_bad_input),
        cmocka_unit_test(a_struct_needs_a_size_that_this_release_knows),
    };
    return RUN_WITH_FILES(tests);
}
