/* Hashes of seeded inputs and of their results, held against the stored ones.
 * It needs no test library, so that it runs wherever moebit does. */
#include "tests/support/hash.h"
#include "tests/support/skip.h"
#include "validate/selftest/selftest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEED 2026
#define MOST_ROUNDS 20000

typedef struct digest {
    uint64_t inputs, results;
} digest;

static moebit_context *context;
static moebit_error error;
static FILE *stored;
static bool recording;
static int differences;

static void require(moebit_status status)
{
    if (status == MOEBIT_OK)
        return;
    fprintf(stderr, "%s\n", error.message);
    exit(2);
}

/* A sum, so that the order of the tensors does not matter. */
static uint64_t hash_tensors(const moebit_file *file)
{
    uint64_t sum = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        sum += hash_bytes(hash_text(FNV_START, at->name), at->data, at->bytes);
    }
    return sum;
}

/* NULL for a case that is refused. */
static moebit_file *add_results(digest *sum, const moebit_file *file, bool stages)
{
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.stages = stages;
    options.results_only = true;
    moebit_file *results = NULL;
    moebit_status status = moebit_case_run(context, file, &options, &results, &error);
    if (status != MOEBIT_INVALID && status != MOEBIT_UNSUPPORTED)
        require(status);
    sum->results = sum->results * FNV_PRIME + (results ? hash_tensors(results) : 0);
    return results;
}

/* Backends fuse stages only when no intermediate is asked for, so a case is run both ways. */
static moebit_file *add_case(digest *sum, const moebit_file *file)
{
    sum->inputs = sum->inputs * FNV_PRIME + hash_tensors(file);
    moebit_file_close(add_results(sum, file, false));
    return add_results(sum, file, true);
}

static void report(const char *operation, const char *format, const char *preset, digest sum)
{
    char line[128];
    int start = snprintf(line, sizeof line, "%-16s %-10s %-14s %016" PRIx64, operation, format,
                         preset, sum.inputs);
    snprintf(line + start, sizeof line - (size_t)start, " %016" PRIx64 "\n", sum.results);
    if (recording) {
        fputs(line, stored);
        return;
    }
    char wanted[sizeof line];
    if (!fgets(wanted, sizeof wanted, stored))
        snprintf(wanted, sizeof wanted, "nothing\n");
    if (strcmp(line, wanted) == 0)
        return;
    differences++;
    printf("%s\n  stored   %s  computed %s",
           strncmp(line, wanted, (size_t)start) == 0 ? "The same inputs give other bits:"
                                                     : "The inputs differ:",
           wanted, line);
}

/* Drawn cases, until they have had every value of every option. */
static void hash_sweep(const moebit_selftest_group *suite)
{
    digest sum = {0};
    moebit_coverage coverage = {0};
    moebit_gaps gaps = {.missing = 1};
    for (int64_t number = 0; gaps.missing && number < MOST_ROUNDS; number++) {
        moebit_round round;
        require(moebit_draw_round(suite, SEED, number, &round, &error));
        moebit_file *results = add_case(&sum, round.generator.file);
        if (results)
            require(moebit_cover(&coverage, &round, results, &error));
        moebit_file_close(results);
        moebit_file_close(round.generator.file);
        gaps = moebit_find_gaps(&coverage, suite->operation);
    }
    if (gaps.missing)
        require(
            moebit_error_set(&error, MOEBIT_INVALID, "%s never had %s", suite->name, gaps.list));
    report(suite->name, "drawn", "drawn", sum);
}

/* One case under each preset. Unlike a sweep, it stays the same when an option is added. */
static void hash_presets(const moebit_selftest_group *suite, const moebit_fields *fields,
                         const char *format)
{
    static const char *const format_keys[] = {"format", "a_format", "b_format"};
    moebit_file *file = NULL;
    require(moebit_case_create(suite->operation->name, suite->operation->kind, &file, &error));
    for (size_t i = 0; i < sizeof format_keys / sizeof *format_keys; i++)
        if (moebit_find_key(fields, format_keys[i]))
            require(moebit_case_set(file, format_keys[i], format, &error));
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = "256,128,3,2";
    options.tokens = 2;
    options.seed = SEED;
    options.data = MOEBIT_DATA_SPREAD;
    require(moebit_case_generate(file, &options, &error));
    for (const char *const *preset = moebit_choices("preset"); *preset; preset++) {
        digest sum = {0};
        require(moebit_case_set(file, MOEBIT_PRESET_KEY, *preset, &error));
        moebit_file_close(add_case(&sum, file));
        report(suite->name, format, *preset, sum);
    }
    moebit_file_close(file);
}

static void hash_formats(const moebit_selftest_group *suite)
{
    moebit_fields fields;
    moebit_list_fields(suite->operation, &fields);
    const moebit_field *key = moebit_find_key(&fields, "format");
    key = key ? key : moebit_find_key(&fields, "b_format");
    uint32_t formats = key ? moebit_field_values(key) : MOEBIT_BIT(MOEBIT_FORMAT_NONE);
    for (int format = 0; format < 32; format++)
        if (formats & MOEBIT_BIT(format))
            hash_presets(suite, &fields, moebit_choice_name("format", format));
}

static moebit_status open_context(const char *backend, const char *isa)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = (moebit_backend)moebit_choice_value("backend", backend);
    config.isa = (moebit_isa)moebit_choice_value("isa", isa);
    config.threads = 1;
    return moebit_context_create(&config, &context, &error);
}

int main(int count, char **words)
{
    if (count != 5) {
        fprintf(stderr, "usage: %s check|record FILE BACKEND ISA\n", words[0]);
        return 2;
    }
    moebit_status status = open_context(words[3], words[4]);
    if (status != MOEBIT_OK && strcmp(words[3], "cuda") == 0)
        return status_without_context(&error);
    if (status == MOEBIT_UNSUPPORTED) { /* the processor lacks the instructions */
        puts(error.message);
        return SKIPPED;
    }
    require(status);
    recording = strcmp(words[1], "record") == 0;
    stored = fopen(words[2], recording ? "w" : "r");
    if (!stored) {
        perror(words[2]);
        return 2;
    }

    moebit_selftest_group suite;
    for (int i = 0; moebit_selftest_group_at(i, &suite) && !suite.tuned; i++) {
        hash_sweep(&suite);
        if (suite.operation->numerics)
            hash_formats(&suite);
    }
    if (!recording && fgetc(stored) != EOF) {
        puts("More hashes are stored than were computed.");
        differences++;
    }
    if (differences)
        puts("If that is meant, `make record` stores the new hashes.");
    moebit_context_destroy(context);
    return fclose(stored) != 0 || differences != 0;
}
