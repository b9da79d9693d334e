/* The caller's threads, locale and floating-point modes change no byte of a case or a report. */
#include "moebit/judge.h"
#include "moebit/suite.h"
#include "tests/case/cases.h"
#include "tests/support/hash.h"
#include "validate/case/elements.h"

#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#define CALLERS 3
#define SUBNORMAL_BF16 0x0040

typedef struct recipe {
    const char *op;
    moebit_data data;
    const char *keys[2][2];
} recipe;

static const recipe recipes[] = {
    {"moe", MOEBIT_DATA_REALISTIC, {{"numerics", "hopper"}, {"swiglu_limit", "1.1"}}},
    {"moe", MOEBIT_DATA_GAUSSIAN, {{"parallel", "ep"}, {"ranks", "2"}}},
    {"moe", MOEBIT_DATA_NONFINITE, {{"format", "mxfp4"}, {"act_format", "mxfp8"}}},
    {"dot", MOEBIT_DATA_STRICT, {{0}}},
    {"quantize", MOEBIT_DATA_EDGES, {{"format", "nvfp4"}, {"recipe", "modelopt"}}},
    {"dequantize", MOEBIT_DATA_EXTREME, {{"format", "fp8_token"}}},
    {"route", MOEBIT_DATA_SPREAD, {{"routing_method", "SIGMOID"}}},
    {"norm", MOEBIT_DATA_EXTREME, {{"eps", "1.5e-40"}}},
    {"finalize", MOEBIT_DATA_CANCELLING, {{"routed_scale", "0.137"}}},
};

/* One thread's work. It asserts nothing, since only the main thread may. */
typedef struct session {
    char path[32];
    moebit_context *context;
    moebit_error error, failure;
    uint64_t hashes[COUNT(recipes) + 1];
    uint64_t *hash; /* of everything that the case in hand gave */
} session;

static void take_in(session *work, const char *text)
{
    *work->hash = hash_text(*work->hash, text);
}

static void take_in_file(session *work)
{
    FILE *stream = fopen(work->path, "rb");
    if (!stream)
        return;
    *work->hash = hash_stream(*work->hash, stream);
    fclose(stream);
}

static bool succeeded(session *work, moebit_status status)
{
    if (status != MOEBIT_OK)
        work->failure = work->error;
    return status == MOEBIT_OK;
}

/* Spoils the first result, and takes in what the check and the judge say of it. */
static void judge(session *work, moebit_file *result)
{
    const moebit_entry *spoiled = NULL;
    while (strncmp((spoiled = moebit_file_next(result, spoiled))->name, "out.", 4) != 0)
        continue;
    ((uint8_t *)spoiled->data)[1] ^= 0x11;
    moebit_report report = {.size = sizeof report};
    moebit_judge_options options;
    moebit_judge_defaults(&options, sizeof options);
    options.no_causes = true;
    moebit_judgement *judgement = NULL;
    if (succeeded(work, moebit_case_check(work->context, result, &report, &work->error)) &&
        succeeded(work, moebit_judge(work->context, result, &options, &judgement, &work->error)) &&
        succeeded(work, moebit_judgement_save_html((const moebit_judgement *[]){judgement},
                                                   (const char *[]){"case"}, 1, work->path,
                                                   &work->error))) {
        take_in(work, report.detail);
        take_in_file(work);
    }
    moebit_judgement_destroy(judgement);
}

static void run_and_judge(session *work, const moebit_file *file, bool judged)
{
    moebit_file *result = NULL;
    if (succeeded(work, moebit_case_run(work->context, file, NULL, &result, &work->error)) &&
        succeeded(work, moebit_file_save(result, work->path, &work->error))) {
        take_in_file(work);
        if (judged)
            judge(work, result);
    }
    moebit_file_close(result);
}

static void follow(session *work, const recipe *wanted)
{
    static const uint16_t subnormals[] = {SUBNORMAL_BF16, SUBNORMAL_BF16};
    const moebit_tensor scales = moebit_tensor_2d(subnormals, MOEBIT_DTYPE_BF16, 2, 1);
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = "64,32,4,2";
    options.tokens = 2;
    options.data = wanted->data;
    moebit_file *file = NULL;
    bool made = succeeded(work, moebit_case_create(wanted->op, NULL, &file, &work->error));
    for (int i = 0; made && i < COUNT(wanted->keys) && wanted->keys[i][0]; i++)
        made = succeeded(
            work, moebit_case_set(file, wanted->keys[i][0], wanted->keys[i][1], &work->error));
    made = made && succeeded(work, moebit_case_generate(file, &options, &work->error));
    if (made && strcmp(wanted->op, "dequantize") == 0) /* which the reader widens */
        made = succeeded(work, moebit_file_borrow(file, "x_scale", &scales, &work->error));
    if (made)
        run_and_judge(work, file, wanted == recipes || strcmp(wanted->op, "moe") != 0);
    moebit_file_close(file);
}

static int suite_index(const char *name)
{
    int index = 0;
    while (moebit_suite_name(index) && strcmp(moebit_suite_name(index), name) != 0)
        index++;
    return index;
}

static void *play(void *given)
{
    session *work = given;
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.threads = 2;
    if (!succeeded(work, moebit_context_create(&config, &work->context, &work->error)))
        return NULL;
    for (int i = 0; i < COUNT(recipes); i++) {
        work->hash = &work->hashes[i];
        follow(work, &recipes[i]);
    }
    work->hash++;
    moebit_file *file = NULL;
    if (succeeded(work, moebit_suite_case(suite_index("strict-one-token"), 0, &file, &work->error)))
        run_and_judge(work, file, false);
    moebit_file_close(file);
    moebit_context_destroy(work->context);
    return NULL;
}

static session *new_session(int number)
{
    session *work = scratch(sizeof *work);
    snprintf(work->path, sizeof work->path, "written-%d", number);
    return work;
}

static session usual;

static void assert_usual(const session *work)
{
    assert_string_equal(work->failure.message, "");
    for (int i = 0; i < COUNT(work->hashes); i++)
        if (work->hashes[i] != usual.hashes[i] || !work->hashes[i])
            fail_case("case %d gives other bytes", i);
}

TEST(the_usual_state_gives_the_bytes_to_compare_with)
{
    session *work = new_session(0);
    play(work);
    usual = *work;
    assert_usual(work);
}

TEST(contexts_on_several_threads)
{
    pthread_t threads[CALLERS];
    session *work[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, play, work[i] = new_session(i)), 0);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < CALLERS; i++)
        assert_usual(work[i]);
}

TEST(calls_from_the_callers_parallel_region)
{
#ifdef _OPENMP
    for (int levels = 1; levels <= 2; levels++) {
        describe("%d active levels", levels);
        session *work[] = {new_session(0), new_session(1)};
        omp_set_max_active_levels(levels);
#pragma omp parallel for num_threads(2)
        for (int i = 0; i < 2; i++)
            play(work[i]);
        assert_usual(work[0]);
        assert_usual(work[1]);
    }
#else
    skip();
#endif
}

TEST(other_rounding_and_flush_modes)
{
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};
    for (int i = 0; i < COUNT(modes); i++) {
        describe("mode %d", i);
        session *work = new_session(0);
        fesetround(modes[i]);
        set_flushing(i >= 2);
        play(work);
        int after = fegetround();
        fesetround(FE_TONEAREST);
        set_flushing(false);
        assert_int_equal(after, modes[i]);
        assert_usual(work);
    }
}

/* It has a decimal comma, and its I is not the capital of its i. */
TEST(a_turkish_locale)
{
    session *work = new_session(0);
    if (!setlocale(LC_ALL, "tr_TR.ISO-8859-9"))
        skip();
    play(work);
    assert_string_equal(localeconv()->decimal_point, ",");
    setlocale(LC_ALL, "C");
    assert_usual(work);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_usual_state_gives_the_bytes_to_compare_with),
        cmocka_unit_test(contexts_on_several_threads),
        cmocka_unit_test(calls_from_the_callers_parallel_region),
        cmocka_unit_test(other_rounding_and_flush_modes),
        cmocka_unit_test(a_turkish_locale),
    };
    return RUN_WITH_FILES(tests);
}
