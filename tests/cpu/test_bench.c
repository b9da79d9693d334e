/* What the benchmark reports, apart from how long anything takes. */
#include "tests/support/harness.h"

#include "bench/session.h"
#include "bench/sweep.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void ignore(const char *text)
{
    (void)text;
}

static bench_options options_for(bench_operation operation, moebit_format format)
{
    return (bench_options){operation,
                           {"small", 256, 128, 4, 2, format},
                           operation == BENCH_MOE ? moebit_usual_act_format(format) : format,
                           *new_numerics(MOEBIT_PRESET_HOPPER),
                           .most_tokens = 20,
                           .rounds = 1,
                           .notice = ignore,
                           .features = BENCH_PLAIN_FEATURES};
}

static bench_row measure(const bench_options *options, int64_t tokens)
{
    moebit_error error;
    bench_session *session = NULL;
    bench_row row = {0};
    if (bench_open(context, options, &session, &error) != MOEBIT_OK ||
        bench_measure(session, tokens, &row) != MOEBIT_OK)
        fail_case("%s", error.message);
    bench_close(session);
    return row;
}

TEST(every_operation_is_checked_against_the_reference)
{
    for (int operation = BENCH_MOE; operation <= BENCH_DOT; operation++) {
        describe("operation %d", operation);
        bench_options options = options_for(
            (bench_operation)operation, operation % 2 ? MOEBIT_FORMAT_NVFP4 : MOEBIT_FORMAT_MXFP4);
        options.baselines = options.outliers = options.skewed = true;
        const bench_row row = measure(&options, 20);
        assert_string_equal(row.checked_against, "ref");
        assert_in_range(row.checked_tokens, 2, 20);
        assert_int_equal(row.wrong_token, -1);
        assert_true(row.us > 0 && row.floor_us > 0);
    }
}

TEST(the_floor_counts_the_experts_that_are_used)
{
    bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    options.baselines = true;
    const bench_row row = measure(&options, 1);
    assert_int_equal(lround(row.floor_us * row.bytes_per_us), 2 * 3 * 256 * 128 * 9 / 16);
    assert_int_equal(lround(row.multiply_adds), 2 * 3 * 256 * 128);
}

TEST(the_floor_counts_a_shared_expert_and_no_missing_gate)
{
    bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    options.baselines = options.brief = options.features.shared_expert = true;
    options.features.activation = MOEBIT_ACTIVATION_RELU2;
    const bench_row row = measure(&options, 1);
    assert_int_equal(lround(row.floor_us * row.bytes_per_us), 3 * 2 * 256 * 128 * 9 / 16);
    assert_int_equal(lround(row.multiply_adds), 3 * 2 * 256 * 128);
}

TEST(a_difference_is_reported)
{
    const bench_options options = options_for(BENCH_DOT, MOEBIT_FORMAT_BF16);
    moebit_error error;
    bench_session *session = NULL;
    bench_row row = {0};
    assert_int_equal(bench_open(context, &options, &session, &error), MOEBIT_OK);
    memset(session->timed.constants[0].data, 0, 2);
    assert_int_equal(bench_measure(session, 20, &row), MOEBIT_OK);
    assert_int_equal(row.wrong_token, 0);
    bench_close(session);
}

TEST(a_shape_that_the_format_cannot_have_is_refused)
{
    bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    options.shape.hidden = 250;
    moebit_error error;
    bench_session *session = NULL;
    assert_int_equal(bench_open(context, &options, &session, &error), MOEBIT_INVALID);
    assert_non_null(strstr(error.message, "250"));
    bench_close(session);
}

TEST(a_sweep_runs_each_option_and_puts_the_worst_first)
{
    const bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    bench_sweep sweep = {
        .patterns = "nvfp4/nvfp4/exact/*,bf16/mxfp8/hopper", .tokens = (int64_t[]){3}, .counts = 1};
    moebit_error error;
    assert_int_equal(bench_run_sweep(context, &options, &sweep, &error), MOEBIT_OK);
    assert_true(sweep.layer_count > 20);
    for (int i = 0; i < sweep.layer_count; i++) {
        describe("%s", sweep.layers[i].name);
        assert_int_equal(sweep.layers[i].rows[0].checked_tokens, 2);
        assert_int_equal(sweep.layers[i].rows[0].wrong_token, -1);
        assert_true(i == 0 || sweep.layers[i].worst <= sweep.layers[i - 1].worst);
    }
    free(sweep.layers);
}

static void assert_sweep_fails(const bench_options *options, const char *patterns,
                               const char *message, int timed)
{
    bench_sweep sweep = {.patterns = patterns, .tokens = (int64_t[]){1}, .counts = 1};
    moebit_error error;
    assert_int_equal(bench_run_sweep(context, options, &sweep, &error), MOEBIT_INVALID);
    assert_non_null(strstr(error.message, message));
    assert_int_equal(sweep.layer_count, timed);
    free(sweep.layers);
}

TEST(a_sweep_fails_for_a_pattern_without_a_row_or_if_all_are_left_out)
{
    bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    assert_sweep_fails(&options, "nvfp4/nvfp4/hopper,mxfp4/typo/*", "\"mxfp4/typo/*\"", 0);
    options.shape.hidden = 272;
    assert_sweep_fails(&options, "fp8_block/fp8_block/hopper", "left out", 1);
}

TEST(spare_commas_between_patterns_change_nothing)
{
    const bench_options options = options_for(BENCH_MOE, MOEBIT_FORMAT_NVFP4);
    bench_sweep sweep = {
        .patterns = ",bf16/bf16/exact,,nvfp4/nvfp4/exact,", .tokens = (int64_t[]){1}, .counts = 1};
    moebit_error error;
    assert_int_equal(bench_run_sweep(context, &options, &sweep, &error), MOEBIT_OK);
    assert_int_equal(sweep.layer_count, 2);
    free(sweep.layers);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_is_checked_against_the_reference),
        cmocka_unit_test(the_floor_counts_the_experts_that_are_used),
        cmocka_unit_test(the_floor_counts_a_shared_expert_and_no_missing_gate),
        cmocka_unit_test(a_difference_is_reported),
        cmocka_unit_test(a_shape_that_the_format_cannot_have_is_refused),
        cmocka_unit_test(a_sweep_runs_each_option_and_puts_the_worst_first),
        cmocka_unit_test(a_sweep_fails_for_a_pattern_without_a_row_or_if_all_are_left_out),
        cmocka_unit_test(spare_commas_between_patterns_change_nothing),
    };
    return RUN_ON_CPU(tests);
}
