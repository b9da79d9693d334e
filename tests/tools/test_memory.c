/* Each allocation fails in turn. The linker sends the allocators' calls here. */
#include "tests/tools/cases.h"

#include <errno.h>

static long countdown = -1;
static bool stays_short; /* once one allocation has failed, so do the rest */
static bool failed;
static bool parsing;

static bool fails(void)
{
    /* Jansson's parser drops a character if one allocation fails and the next succeeds. */
    if (countdown < 0 || (!stays_short && (parsing || failed)))
        return false;
    if (countdown > 0) {
        countdown--;
        return false;
    }
    failed = true;
    errno = ENOMEM;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses) */
#define WRAP(name, parameters, arguments)                \
    void *__real_##name parameters;                      \
    void *__wrap_##name parameters;                      \
    void *__wrap_##name parameters                       \
    {                                                    \
        return fails() ? NULL : __real_##name arguments; \
    }
WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

static moebit_status generate_run_save_and_check(moebit_report *report)
{
    moebit_generate_options inputs;
    moebit_generate_defaults(&inputs, sizeof inputs);
    inputs.shape = "32,16,4,1";
    inputs.tokens = 2;
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.stages = true;
    moebit_file *file = NULL;
    moebit_file *result = NULL;
    moebit_file *read = NULL;
    moebit_status status = moebit_case_create("moe", NULL, &file, &error);
    if (status == MOEBIT_OK)
        status = moebit_case_generate(file, &inputs, &error);
    if (status == MOEBIT_OK)
        status = moebit_case_run(context, file, &options, &result, &error);
    if (status == MOEBIT_OK)
        status = moebit_file_save(result, "case", &error);
    parsing = true;
    if (status == MOEBIT_OK)
        status = moebit_file_open("case", &read, &error);
    parsing = false;
    if (status == MOEBIT_OK)
        status = moebit_case_check(context, read, report, &error);
    moebit_file_close(read);
    moebit_file_close(result);
    moebit_file_close(file);
    return status;
}

static void fail_at_every_site(void)
{
    long site = 0;
    for (bool reached = true; reached; site++) {
        describe("allocation %ld", site);
        moebit_report report = {.size = sizeof report};
        countdown = site;
        failed = false;
        moebit_status status = generate_run_save_and_check(&report);
        reached = failed;
        countdown = -1;
        if (status != MOEBIT_OUT_OF_MEMORY || !reached) {
            assert_done(status);
            assert_int_equal(report.verdict, MOEBIT_VERDICT_IDENTICAL);
        }
    }
    assert_true(site > 100);
}

TEST(a_failed_allocation_gives_a_status)
{
    stays_short = false;
    fail_at_every_site();
    stays_short = true;
    fail_at_every_site();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_allocation_gives_a_status),
    };
    return RUN_WITH_FILES(tests);
}
