/* Slight errors that the judge tells by their shape, and results in a kernel's own form. */
#include "common/jobs/layout.h"
#include "tests/judge/kernel.h"
#include "tests/judge/verdicts.h"
#include "validate/case/elements.h"

#include <sys/mman.h>

#define HIDDEN 256

static moebit_file *layer_of(moebit_data data, const char *keys)
{
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = "256,128,8,4";
    options.data = data;
    moebit_file *file = NULL;
    assert_done(moebit_case_create("moe", NULL, &file, &error));
    assert_done(moebit_case_generate(with_keys(kept(file), keys), &options, &error));
    return file;
}

static moebit_file *dense_result(style how, const char *fault)
{
    moebit_file *file = layer_of(MOEBIT_DATA_REALISTIC, "");
    run_kernel(file, &how, fault);
    return file;
}

TEST(a_token_or_a_few_columns_that_are_slightly_off_are_found_among_flipped_codes)
{
    const style noisy = {.sigmoid = 2, .bf16_h = true, .f32_output = true};
    moebit_file *file = dense_result(noisy, NULL);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
    float *y = editable(file, "out.y").data;
    for (int col = 0; col < HIDDEN; col++)
        y[5 * HIDDEN + col] *= 1.05f;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "wrong (5); token 5 is multiplied by 1.05");

    file = dense_result(noisy, NULL);
    y = editable(file, "out.y").data;
    for (int at = 0; at < 16 * HIDDEN; at++)
        y[at] *= at % HIDDEN / 16 == 2 ? 1.06f : 1;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "columns 32-47;");
}

TEST(so_is_an_expert_whose_scale_is_slightly_off)
{
    moebit_file *file = layer_of(MOEBIT_DATA_REALISTIC, "");
    float *scales = editable(file, "w2_global_scale").data, right = scales[3];
    scales[3] *= 1.05f;
    run_kernel(file, &(style){0}, NULL);
    scales[3] = right;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "the terms of expert 3 are multiplied by 1.05");
}

TEST(columns_that_stand_out_by_chance_are_not_named)
{
    moebit_file *file = dense_result((style){.f32_output = true}, NULL);
    float *y = editable(file, "out.y").data;
    for (int col = 0; col < HIDDEN; col++)
        y[5 * HIDDEN + col] += col == 77 ? 3 : col % 2 ? 1 : -1;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "wrong (5)");
    assert_null(strstr(last->detail, "errors are in"));
    y[5 * HIDDEN + 77] += 10;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "the errors are in column 77;");
}

TEST(the_flips_of_a_kernel_that_decodes_its_operands_to_bf16_are_explained)
{
    const style how = {.bf16_operands = true, .bf16_gemm1 = true, .bf16_h = true};
    moebit_file *file = generated("moe", "", "64,16,8,1", 400);
    run_kernel(file, &how, NULL);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "flipped codes leave 0.00");
    file = layer_of(MOEBIT_DATA_STRICT, "");
    run_kernel(file, &how, NULL);
    assert_true(judged_with(file, false)->verdict <= MOEBIT_VERDICT_CONSISTENT);
}

TEST(truncation_is_told_from_a_slope_of_the_same_size)
{
    assert_judged(dense_result((style){0}, "G4"), MOEBIT_VERDICT_WRONG, "truncated");
    assert_cause("G4", false);

    moebit_file *file = layer_of(MOEBIT_DATA_REALISTIC, "");
    float *scales = editable(file, "w2_global_scale").data;
    for (int expert = 0; expert < 8; expert++)
        scales[expert] *= 0.9973f;
    run_kernel(file, &(style){0}, NULL);
    for (int expert = 0; expert < 8; expert++)
        scales[expert] /= 0.9973f;
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "slope 0.997");
}

TEST(an_atomic_sum_is_a_fault_only_where_the_bits_are_demanded)
{
    moebit_file *file = dense_result((style){.bf16_gemm2 = true, .atomic = true}, NULL);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
    assert_int_equal(judged_with(file, true)->verdict, MOEBIT_VERDICT_WRONG);
    assert_cause("D4", false);
    assert_int_equal(judged_with(dense_result((style){0}, NULL), true)->cause_count, 0);
}

TEST(one_bit_is_a_fault_on_strict_inputs_but_not_once_they_were_edited)
{
    static const char *const formats[] = {"format=nvfp4", "format=fp8_block", "format=bf16"};
    for (int i = 0; i < COUNT(formats); i++) {
        moebit_file *file = results_of(layer_of(MOEBIT_DATA_STRICT, formats[i]), false, false);
        uint16_t *y = (uint16_t *)editable(file, "out.y").data + 2 * HIDDEN;
        while (!(*y & 0x7fff))
            y++;
        *y ^= 1;
        assert_judged(file, MOEBIT_VERDICT_WRONG, "wrong (2); on strict inputs");
    }
    moebit_file *file = dense_result((style){0}, NULL);
    assert_done(moebit_file_set(file, "inputs", "strict", &error));
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
}

static void arrange_gemm1(moebit_file *file, moebit_arrangement order)
{
    moebit_tensor gemm1 = editable(file, "out.gemm1");
    int64_t cols = gemm1.shape[1], count = moebit_count_elements(&gemm1);
    const float *plain = memcpy(floats(count), gemm1.data, (size_t)count * sizeof(float));
    for (int64_t at = 0; at < count; at++)
        ((float *)gemm1.data)[at] =
            plain[at - at % cols + moebit_arranged_source(&order, cols, at % cols)];
}

TEST(gate_and_up_may_be_stored_in_any_kernels_order)
{
    static const moebit_arrangement orders[] = {{.group = 128, .up_first = true},
                                                {.group = 8},
                                                {.group = 1, .up_first = true, .shuffle = 32}};
    for (int i = 0; i < COUNT(orders); i++) {
        moebit_file *file = dense_result((style){.dumps = true}, NULL);
        arrange_gemm1(file, orders[i]);
        assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
        run_kernel(file, &(style){.dumps = true}, "S1");
        arrange_gemm1(file, orders[i]);
        assert_judged(file, MOEBIT_VERDICT_WRONG, "out.gemm1");
        assert_cause("S1", false);
    }
}

TEST(intermediates_may_be_stored_narrower_than_they_were_used)
{
    static const char *const names[] = {"out.gemm1", "out.activation"};
    moebit_file *file = results_of(generated("moe", "", "64,16,4,2", 100), true, false);
    const kernel k = {.file = file};
    for (int i = 0; i < COUNT(names); i++)
        store(&k, names[i], input(&k, names[i]), extent(&k, names[i], 0), extent(&k, names[i], 1),
              MOEBIT_DTYPE_BF16);
    assert_judged(file, MOEBIT_VERDICT_CONSISTENT, "nearest");
}

TEST(a_stored_h_is_never_compared_with_bytes_of_another_format)
{
    moebit_file *file = results_of(small_layer("act_format=bf16"), true, false);
    exchange(file, "out.h", 0, 1);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "out.h: 1 of 16 routes");
    assert_int_equal(last->cause_count, 0);
}

TEST(a_wrong_element_is_named_by_the_row_in_which_it_was_stored)
{
    moebit_file *file = small_layer("");
    run_kernel(file, &(style){.dumps = true}, NULL);
    ((float *)editable(file, "out.gemm1").data)[25 * 128 + 7] += 100;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "row 25, column 7");
    assert_holds(last->detail, "token 1, slot 1");
}

TEST(a_cause_that_only_fits_the_tokens_says_so)
{
    moebit_file *file = layer_of(MOEBIT_DATA_EDGES, "");
    run_kernel(file, &(style){0}, "R4");
    assert_judged(file, MOEBIT_VERDICT_WRONG, "tokens");
    assert_cause("R4", false);

    file = results_of(small_layer(""), false, false);
    ((uint16_t *)editable(file, "out.y").data)[9] = 0x7fc0;
    assert_judged(file, MOEBIT_VERDICT_WRONG, "nan");
    assert_cause("P4", true);
    assert_int_equal(last->cause_count, 1); /* a NaN scale would spoil the whole token */
}

/* The rows take 2 GiB of addresses, of which four pages are touched. */
TEST(rows_past_an_offset_of_32_bits_are_recognised)
{
    const int32_t wrap = (1 << 30) / HIDDEN;
    size_t bytes = ((size_t)wrap + 2) * HIDDEN * sizeof(uint16_t);
    uint16_t *rows = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (rows == MAP_FAILED)
        skip();
    int32_t map[] = {0, wrap + 1, wrap - 1, wrap};
    for (int i = 0; i < COUNT(map) * HIDDEN; i++)
        rows[(size_t)map[i / HIDDEN] * HIDDEN + i % HIDDEN] =
            (uint16_t)(0x3f00 + (random_bits() & 0x80ff));
    moebit_file *file = NULL;
    assert_done(moebit_case_create("finalize", NULL, &file, &error));
    with_keys(kept(file), "variant=trtllm");
    moebit_tensor tensor = moebit_tensor_2d(rows, MOEBIT_DTYPE_BF16, wrap + 2, HIDDEN);
    assert_done(moebit_file_borrow(file, "gemm2_permuted", &tensor, &error));
    copy_tensor(file, "expanded_idx_to_permuted_idx",
                moebit_tensor_2d(map, MOEBIT_DTYPE_I32, 4, 1));
    file = results_of(file, false, false);
    uint16_t *y = editable(file, "out.y").data;
    memset(y + HIDDEN, 0x3c, HIDDEN * sizeof *y);
    memset(y + 3 * HIDDEN, 0x3c, HIDDEN * sizeof *y);
    assert_judged(file, MOEBIT_VERDICT_WRONG, "wrong (1, 3)");
    assert_cause("P5", true);
    munmap(rows, bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            a_token_or_a_few_columns_that_are_slightly_off_are_found_among_flipped_codes),
        cmocka_unit_test(so_is_an_expert_whose_scale_is_slightly_off),
        cmocka_unit_test(columns_that_stand_out_by_chance_are_not_named),
        cmocka_unit_test(the_flips_of_a_kernel_that_decodes_its_operands_to_bf16_are_explained),
        cmocka_unit_test(truncation_is_told_from_a_slope_of_the_same_size),
        cmocka_unit_test(an_atomic_sum_is_a_fault_only_where_the_bits_are_demanded),
        cmocka_unit_test(one_bit_is_a_fault_on_strict_inputs_but_not_once_they_were_edited),
        cmocka_unit_test(gate_and_up_may_be_stored_in_any_kernels_order),
        cmocka_unit_test(intermediates_may_be_stored_narrower_than_they_were_used),
        cmocka_unit_test(a_stored_h_is_never_compared_with_bytes_of_another_format),
        cmocka_unit_test(a_wrong_element_is_named_by_the_row_in_which_it_was_stored),
        cmocka_unit_test(a_cause_that_only_fits_the_tokens_says_so),
        cmocka_unit_test(rows_past_an_offset_of_32_bits_are_recognised),
    };
    int failures = RUN_WITH_FILES_ON_CPU(tests);
    moebit_judgement_destroy(last);
    return failures;
}
