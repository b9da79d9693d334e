/* Verdicts, stages and reports of moebit_judge. */
#include "tests/judge/kernel.h"
#include "tests/judge/verdicts.h"
#include "validate/case/elements.h"

#include <dirent.h>
#include <math.h>
#include <stdio.h>

TEST(recorded_layers_are_consistent_without_their_rules)
{
    DIR *folder = opendir(MOEBIT_TEST_DIR "/vectors/moe");
    int count = 0;
    char name[128] = "moe/";
    for (const struct dirent *at = NULL; folder && (at = readdir(folder));) {
        if (!strstr(at->d_name, ".safetensors") || sscanf(at->d_name, "%100[^.]", name + 4) != 1)
            continue;
        assert_judged(without(without(vector(name), "compare"), "compare_matched"),
                      MOEBIT_VERDICT_CONSISTENT, "nearest");
        count++;
    }
    assert_true(folder && closedir(folder) == 0 && count >= 21);
}

TEST(other_numerics_are_named_unless_the_bits_are_demanded)
{
    moebit_file *file = results_of(small_layer("gate_type=bf16"), true, false);
    assert_judged(without(file, "gate_type"), MOEBIT_VERDICT_IDENTICAL, "gate_type=bf16");
    assert_int_equal(judged_with(file, true)->verdict, MOEBIT_VERDICT_WRONG);
    assert_string_equal(last->stage, "activation");
    assert_holds(last->detail, "the bits are those of exact gate_type=bf16");
    assert_judged(with_keys(file, "compare=bits"), MOEBIT_VERDICT_WRONG, "elements differ");
}

TEST(the_first_diverging_stage_is_found_in_the_kernels_layout)
{
    static const char *const faults[][3] = {
        {"R5", "topk_weights", "token"},    {"Q1", "x", "block"},
        {"L1", "gemm1", "expert"},          {"A4", "h", "block"},
        {"G1 in gemm2", "gemm2", "expert"}, {"R7", "y", "token"},
    };
    for (int i = 0; i < COUNT(faults); i++) {
        style how = random_style();
        how.dumps = true;
        moebit_file *file = small_layer("routing_method=default");
        run_kernel(file, &how, NULL);
        assert_int_equal(judged_with(file, false)->verdict, MOEBIT_VERDICT_CONSISTENT);
        run_kernel(file, &how, faults[i][0]);
        assert_judged(file, MOEBIT_VERDICT_WRONG, faults[i][2]);
        assert_string_equal(last->stage, faults[i][1]);
        if (last->cause_count == 0)
            fail_case("%s has no cause", faults[i][0]);
        assert_memory_equal(last->causes[0]->id, faults[i][0], 2);
        /* Each later stage follows from the stored one before it. Q1 is in both quantizers. */
        int wrong = 0;
        for (int at = 0; at < last->finding_count; at++)
            wrong += last->findings[at]->verdict == MOEBIT_VERDICT_WRONG;
        assert_int_equal(wrong, i == 1 ? 2 : 1);
    }
}

TEST(a_gate_reads_the_tokens_and_not_their_stored_codes)
{
    moebit_file *file = results_of(small_layer("logits_dtype=bf16"), true, false);
    moebit_file_remove(file, "out.topk_ids");
    exchange(file, "out.y", 0, 1);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "out.y: 1 of 8 tokens");
}

TEST(one_bad_element_among_many_tokens_is_found)
{
    moebit_file *file = results_of(generated("moe", "", "128,64,8,2", 200), false, false);
    moebit_tensor y = editable(file, "out.y");
    moebit_element_put(&y, 137 * 128 + 5, 0x7fc0);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "1 of 200 tokens is wrong (137)");
    assert_holds(last->detail, "token 137, column 5: nan");
}

TEST(a_near_tie_may_go_either_way_and_a_clear_lead_may_not)
{
    static const char *const operations[] = {"moe", "route"};
    for (int i = 0; i < 4; i++) {
        float lead = i < 2 ? 1e-5f : 0.05f;
        moebit_file *file = generated(operations[i % 2], "", "128,64,8,2", 8);
        float *logits = (float *)editable(file, "logits").data + 3 * 8;
        logits[0] = 9, logits[1] = 8.5f, logits[2] = 8.5f + lead;
        file = results_of(file, false, false);
        exchange(file, "logits", 3 * 8 + 1, 3 * 8 + 2);
        if (i < 2)
            assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
        else
            assert_judged(file, MOEBIT_VERDICT_WRONG, "wrong (3)");
    }
}

TEST(a_quantizer_has_the_same_bytes_or_the_same_values)
{
    moebit_file *file = generated("quantize", "format=mxfp4 recipe=ocp", "64,32,4,2", 3);
    memset(editable(file, "x").data, 0, 64);
    file = without(results_of(file, false, false), "recipe");
    assert_judged(file, MOEBIT_VERDICT_IDENTICAL, "recipe=ocp");
    ((uint8_t *)editable(file, "out.x_scale").data)[0] = 100; /* of a block of zeros */
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "the same values, but not the same bytes");
    ((uint8_t *)editable(file, "out.x").data)[32 + 20] ^= 1;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "(row 1, block 1, maximum ");
    assert_holds(last->detail, "in column 40 has code 0xb (-1.5), expected 0xa (-1)");
}

TEST(a_sum_may_have_any_order_but_not_another_value)
{
    moebit_file *file =
        generated("dot", "a_format=bf16 b_format=bf16 accumulate=sm80 split_k=3", "512,32,4,2", 4);
    file = without(without(results_of(file, false, false), "accumulate"), "split_k");
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
    ((float *)editable(file, "out.d").data)[40] +=
        0.01f * fabsf(((float *)view_of(file, "out.d").data)[41]) + 0.05f;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "row 1, column 8");
}

TEST(an_experts_rows_may_be_in_any_order)
{
    moebit_file *file = NULL;
    assert_done(moebit_case_create("layout", "permute", &file, &error));
    with_keys(kept(file), "num_experts=2 tile_tokens_dim=4");
    copy_tensor(file, "topk_ids", moebit_tensor_2d((int32_t[]){0, 1, 0}, MOEBIT_DTYPE_I32, 3, 1));
    file = results_of(file, false, false);
    exchange(file, "out.expanded_idx_to_permuted_idx", 0, 2);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "differ");
    exchange(file, "out.permuted_idx_to_token_idx", 0, 1);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "another order");
    exchange(file, "out.expanded_idx_to_permuted_idx", 0, 1);
    moebit_file_remove(file, "out.permuted_idx_to_token_idx");
    assert_judged(file, MOEBIT_VERDICT_WRONG, "differ");
}

TEST(noise_just_beyond_the_roundings_is_undecided_and_more_is_wrong)
{
    moebit_file *file = generated("moe", "out_dtype=f32", "512,256,4,2", 8);
    file = results_of(file, false, false);
    moebit_tensor y = editable(file, "out.y");
    for (int64_t i = 0; i < moebit_count_elements(&y); i++)
        ((float *)y.data)[i] *= 1 + (i % 2 ? 0.009f : -0.009f);
    assert_judged(file, MOEBIT_VERDICT_UNDECIDED, "median distance");
    assert_string_equal(last->stage, "y");
    for (int64_t i = 0; i < moebit_count_elements(&y); i++)
        ((float *)y.data)[i] *= 1 + (i % 2 ? 0.006f : -0.006f);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "8 of 8 tokens");
}

TEST(a_result_that_fits_no_layout_is_bad_input)
{
    moebit_file *file = results_of(small_layer(""), false, false);
    copy_tensor(file, "out.gemm1", view_of(file, "logits"));
    moebit_judgement *judgement = NULL;
    assert_refused(moebit_judge(context, file, NULL, &judgement, &error),
                   "out.gemm1 is F32 [8, 8]");
    assert_null(judgement);
    assert_refused(moebit_judge(context, small_layer(""), NULL, &judgement, &error), "no out.*");
}

TEST(the_page_holds_the_evidence_and_titles_stay_text)
{
    moebit_file *file = small_layer("");
    run_kernel(file, &(style){0}, "L1");
    const moebit_judgement *judgement = judged_with(file, false);
    const char *title = "<script>";
    assert_done(moebit_judgement_save_html(&judgement, &title, 1, "page.html", &error));
    const char *page = read_text("page.html");
    assert_holds(page, "&#60;script&#62;");
    assert_holds(page, "<td>L1<td>gemm1");
    assert_holds(page, "viewBox=\"0 0 128 8\"");
    assert_int_equal(moebit_judgement_save_html(&judgement, &title, 1, "no/page.html", &error),
                     MOEBIT_IO_ERROR);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recorded_layers_are_consistent_without_their_rules),
        cmocka_unit_test(other_numerics_are_named_unless_the_bits_are_demanded),
        cmocka_unit_test(the_first_diverging_stage_is_found_in_the_kernels_layout),
        cmocka_unit_test(a_gate_reads_the_tokens_and_not_their_stored_codes),
        cmocka_unit_test(one_bad_element_among_many_tokens_is_found),
        cmocka_unit_test(a_near_tie_may_go_either_way_and_a_clear_lead_may_not),
        cmocka_unit_test(a_quantizer_has_the_same_bytes_or_the_same_values),
        cmocka_unit_test(a_sum_may_have_any_order_but_not_another_value),
        cmocka_unit_test(an_experts_rows_may_be_in_any_order),
        cmocka_unit_test(noise_just_beyond_the_roundings_is_undecided_and_more_is_wrong),
        cmocka_unit_test(a_result_that_fits_no_layout_is_bad_input),
        cmocka_unit_test(the_page_holds_the_evidence_and_titles_stay_text),
    };
    int failures = RUN_WITH_FILES_ON_CPU(tests);
    moebit_judgement_destroy(last);
    return failures;
}
