/* `moebit probe` on a simulated GPU: its exit status, report, JSON and recordings. */
#include "tests/probe/simulation.h"

#include "cli/cli.h"
#include "tests/case/cases.h"

#include <stdio.h>
#include <unistd.h>

/* The standard output goes to the file "printed". */
static cli_exit probe(const char *line)
{
    char text[256], *words[32];
    int count = 0;
    snprintf(text, sizeof text, "%s", line);
    for (char *word = strtok(text, " "); word; word = strtok(NULL, " "))
        words[count++] = word;
    cli_args args;
    assert_done(cli_parse(&cli_probe_command, CLI_READS_CONTEXT | CLI_READS_JSON, count, words,
                          &args, &error));
    fflush(stdout);
    int terminal = dup(STDOUT_FILENO);
    assert_non_null(freopen("printed", "w", stdout));
    cli_exit result = cli_probe_command.run(&args);
    fflush(stdout);
    dup2(terminal, STDOUT_FILENO);
    close(terminal);
    cli_free_args(&args);
    return result;
}

static void expect_words(const char *path, const char *words)
{
    if (!strstr(read_text(path), words))
        fail_case("%s lacks \"%s\":\n%s", path, words, read_text(path));
}

static moebit_verdict verdict_on(const char *path)
{
    return report_on(opened(path)).verdict;
}

TEST(a_gpu_that_agrees_leaves_cases_that_pass)
{
    simulated = (simulation){.capability = 90, .accumulate = MOEBIT_ACCUMULATE_SM90};
    assert_int_equal(probe("--only mma-e4m3 --only WGMMA-E4M3 --only rcp --only cublaslt-nvfp4 "
                           "--only cublaslt-fp8_block-rows --only twin-mma-nvfp4 --twins"),
                     CLI_FINE);
    expect_words("printed", "mma-e4m3                  sm90, sm100; lowered G=32 T=1 F=25 P=23\n");
    expect_words("printed", "12582912 of 12582912 results are the same\n");
    expect_words("printed", "skipped  cublaslt-nvfp4            no kernel\n");
    expect_words("printed",
                 "7 agree, 0 differ, 1 skipped, 0 failed. The tensor cores follow sm90;");
    expect_words("moebit-probe/report.txt", read_text("printed"));

    static const char *const names[] = {"mma-e4m3", "wgmma-e4m3-e5m2", "rcp_approx",
                                        "cublaslt-fp8_block-rows", "twin-mma-nvfp4"};
    for (int i = 0; i < COUNT(names); i++) {
        char path[128];
        snprintf(path, sizeof path, "moebit-probe/%s.safetensors", names[i]);
        assert_int_equal(verdict_on(path), MOEBIT_VERDICT_IDENTICAL);
    }
    assert_int_not_equal(access("moebit-probe/cublaslt-nvfp4.safetensors", F_OK), 0);
}

static void narrow_the_grid(moebit_dot_plan *plan)
{
    plan->model.grid_bits = 30;
}

TEST(json_gives_the_parameters_of_an_unknown_tensor_core)
{
    simulated = (simulation){120, MOEBIT_ACCUMULATE_SM120, .alter_plan = narrow_the_grid};
    assert_int_equal(probe("--only mma-nvfp4 --json --seed 5 -o narrow"), CLI_CHECK_FAILED);
    expect_words("printed", "{\"probe\": \"mma-nvfp4\", \"outcome\": \"differs\", \"twin\": false");
    expect_words("printed",
                 "\"accumulate\": [], \"parameters\": {\"rule\": \"groups\", \"misses\": "
                 "0, \"products\": 64, \"term_products\": 16, \"grid_bits\": 30, "
                 "\"result_bits\": 23, \"least_exponent\": null}");
    expect_words("printed", "\"file\": \"narrow/mma-nvfp4.safetensors\"}\n");
    expect_words("printed", "\"seed\": 5, \"accumulate\": [], \"expected\": \"sm120\", \"agreed\": "
                            "0, \"differed\": 1, \"skipped\": 0, \"failed\": 0}\n");
    static const char *const other_keys[] = {
        "\"samples\": ", "\"differing\": ", "\"detail\": ", "{\"version\": ", "\"device\": "};
    for (int i = 0; i < COUNT(other_keys); i++)
        expect_words("printed", other_keys[i]);
    expect_words("narrow/report.txt", "no model; groups G=64 T=16 F=30 P=23; against sm120");
    assert_int_equal(verdict_on("narrow/mma-nvfp4.safetensors"), MOEBIT_VERDICT_WRONG);
}

/* One result of rcp, and any sum of that value. */
static void spoil_one_value(const moebit_tensor *results)
{
    float *values = results->data;
    for (int64_t i = 0; i < results->shape[0] * results->shape[1]; i++)
        if (values[i] == moebit_float(0x3f123456) || values[i] == 100)
            values[i] = nextafterf(values[i], 0);
}

TEST(a_rare_difference_is_found_and_kept_in_the_recording)
{
    simulated = (simulation){100, MOEBIT_ACCUMULATE_SM100, .alter_results = spoil_one_value};
    assert_int_equal(probe("--only rcp --only cublaslt-nvfp4 -o rare"), CLI_CHECK_FAILED);
    expect_words("printed", "gives 0x3f123455, not 0x3f123456\n");
    expect_words("printed", "0 agree, 2 differ, 0 skipped, 0 failed.\n");
    assert_int_equal(verdict_on("rare/rcp_approx.safetensors"), MOEBIT_VERDICT_WRONG);
    assert_int_equal(verdict_on("rare/cublaslt-nvfp4.safetensors"), MOEBIT_VERDICT_WRONG);
}

TEST(a_kernel_that_fails_is_reported_and_the_rest_still_runs)
{
    simulated = (simulation){.capability = 80, .accumulate = MOEBIT_ACCUMULATE_SM80};
    assert_int_equal(probe("--only mma-bf16 -o trap"), CLI_FINE);
    simulated.trapping = "mma-bf16";
    assert_int_equal(probe("--only mma -o trap"), CLI_UNSUPPORTED);
    expect_words("trap/report.txt", "failed   mma-bf16                  an illegal instruction\n");
    expect_words("trap/report.txt", "1 failed. The tensor cores follow sm80, sm89;");
    assert_int_not_equal(access("trap/mma-bf16.safetensors", F_OK), 0);
}

TEST(nothing_is_written_without_a_gpu_or_for_bad_usage)
{
    simulated = (simulation){0};
    assert_int_equal(probe("-o none"), CLI_UNSUPPORTED);
    simulated = (simulation){.capability = 90, .accumulate = MOEBIT_ACCUMULATE_SM90};
    assert_int_equal(probe("-o none --only tcgen05"), CLI_BAD_INPUT);
    assert_int_equal(probe("-o none --seed x"), CLI_BAD_INPUT);
    assert_int_equal(probe("-o none/below"), CLI_BAD_INPUT);
    assert_int_not_equal(access("none", F_OK), 0);
    assert_int_equal(probe("--only cublaslt-nvfp4 -o skipped"), CLI_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_that_agrees_leaves_cases_that_pass),
        cmocka_unit_test(json_gives_the_parameters_of_an_unknown_tensor_core),
        cmocka_unit_test(a_rare_difference_is_found_and_kept_in_the_recording),
        cmocka_unit_test(a_kernel_that_fails_is_reported_and_the_rest_still_runs),
        cmocka_unit_test(nothing_is_written_without_a_gpu_or_for_bad_usage),
    };
    return RUN_WITH_FILES_ON_CPU(tests);
}
