#include "validate/search/attempt.h"

#include "common/runtime/sized.h"
#include "io/safetensors.h"
#include "moebit/judge.h"
#include "validate/case/case_keys.h"
#include "validate/case/registry.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_TRIALS 300
#define DEFAULT_ROUNDS 200

void moebit_fuzz_defaults(moebit_fuzz_options *options, size_t size)
{
    moebit_fuzz_options defaults = {
        .max_trials = DEFAULT_TRIALS, .rounds = DEFAULT_ROUNDS, .data = -1};
    moebit_sized_write(options, size, &defaults, sizeof defaults);
}

moebit_status moebit_begin_search(const moebit_fuzz_options *given, moebit_fuzz_options *options,
                                  moebit_fuzz_result *result, moebit_error *error)
{
    moebit_fuzz_defaults(options, sizeof *options);
    MOEBIT_PROPAGATE(moebit_sized_check(result, sizeof *result, error));
    moebit_fuzz_result empty = {.round = -1};
    moebit_sized_write(result, result->size, &empty, sizeof empty);
    MOEBIT_PROPAGATE(moebit_sized_read(options, sizeof *options, given, error));
    return options->kernel ? MOEBIT_OK
                           : moebit_error_set(error, MOEBIT_INVALID, "there is no kernel to test");
}

moebit_status moebit_join_case(const moebit_file *inputs, const moebit_file *results,
                               moebit_file **joined, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_file_create(joined, error));
    for (const char *key = NULL; (key = moebit_file_next_key(inputs, key));)
        if (!moebit_describes_results(key))
            MOEBIT_PROPAGATE(moebit_file_set(*joined, key, moebit_file_get(inputs, key), error));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(inputs, at));)
        if (!moebit_is_output_name(at->name))
            MOEBIT_PROPAGATE(moebit_file_link(*joined, at, error));
    for (const moebit_entry *at = NULL; results && (at = moebit_file_next(results, at));)
        if (moebit_is_output_name(at->name))
            MOEBIT_PROPAGATE(moebit_file_link(*joined, at, error));
    return MOEBIT_OK;
}

void moebit_name_failure(const moebit_attempt *attempt, char *kind, size_t size)
{
    const char *text = attempt->end == MOEBIT_ATTEMPT_CRASHED ? attempt->cause.message
                       : attempt->fault                       ? attempt->fault
                                                              : "no known cause";
    snprintf(kind, size, "%.*s", (int)strcspn(text, "\n"), text);
}

static bool is_known(const char *known, const char *kind)
{
    size_t length = strlen(kind);
    for (const char *end = NULL; known && (end = strchr(known, '\n')); known = end + 1)
        if ((size_t)(end - known) == length && memcmp(known, kind, length) == 0)
            return true;
    return false;
}

/* A quantizer's causes each hold for blocks of their own, so any new one is a finding. Other causes
 * are readings of one error, which is known if one of them is. */
static const char *choose_fault(const moebit_judgement *judgement, const char *known, bool apart)
{
    const char *fault = NULL;
    for (int i = 0; i < judgement->cause_count && judgement->causes[i]->reproduces; i++) {
        const char *id = judgement->causes[i]->id;
        if (is_known(known, id) != apart)
            return id;
        fault = fault ? fault : id;
    }
    return fault;
}

static moebit_status judge(moebit_context *context, const moebit_file *joined,
                           const moebit_fuzz_options *search, bool diagnose,
                           moebit_attempt *attempt)
{
    moebit_judge_options options;
    moebit_judge_defaults(&options, sizeof options);
    options.exact = search->exact;
    options.no_causes = !diagnose && !search->known;
    moebit_judgement *judgement = NULL;
    MOEBIT_PROPAGATE(moebit_judge(context, joined, &options, &judgement, &attempt->cause));
    attempt->end =
        judgement->verdict == MOEBIT_VERDICT_WRONG ? MOEBIT_ATTEMPT_WRONG : MOEBIT_ATTEMPT_PASSED;
    attempt->undecided = judgement->verdict == MOEBIT_VERDICT_UNDECIDED;
    moebit_error_format(&attempt->cause, MOEBIT_OK, "%s", judgement->detail);
    attempt->fault = choose_fault(judgement, search->known,
                                  strcmp(moebit_file_get(joined, "op"), "quantize") == 0);
    moebit_judgement_destroy(judgement);
    return MOEBIT_OK;
}

static moebit_status run_and_judge(moebit_context *context, const moebit_file *inputs,
                                   const moebit_fuzz_options *options, bool diagnose,
                                   moebit_attempt *attempt)
{
    moebit_status status =
        options->kernel(options->user, inputs, &attempt->results, &attempt->cause);
    attempt->end = status == MOEBIT_UNSUPPORTED ? MOEBIT_ATTEMPT_DECLINED : MOEBIT_ATTEMPT_CRASHED;
    if (status != MOEBIT_OK) {
        attempt->results = NULL;
        return status == MOEBIT_UNSUPPORTED || status == MOEBIT_DEVICE_ERROR ? MOEBIT_OK : status;
    }
    moebit_file *joined = NULL;
    status = moebit_join_case(inputs, attempt->results, &joined, &attempt->cause);
    /* A batch without tokens is a test of the kernel all the same. */
    const moebit_entry *first =
        status == MOEBIT_OK ? moebit_file_next(attempt->results, NULL) : NULL;
    for (const moebit_entry *at = first; at && status == MOEBIT_OK;
         at = moebit_file_next(attempt->results, at))
        if (at->bytes == 0 && moebit_is_output_name(at->name))
            status = moebit_file_set(joined, MOEBIT_PARTIAL_KEY, "1", &attempt->cause);
    if (status == MOEBIT_OK)
        status = judge(context, joined, options, diagnose, attempt);
    moebit_file_close(joined);
    return status == MOEBIT_INVALID ? MOEBIT_OK : status;
}

moebit_status moebit_try_kernel(moebit_context *context, const moebit_file *inputs,
                                const moebit_fuzz_options *options, bool diagnose,
                                moebit_attempt *attempt, moebit_error *error)
{
    *attempt = (moebit_attempt){.end = MOEBIT_ATTEMPT_INVALID};
    moebit_run_options run = {.size = sizeof run, .results_only = true};
    moebit_file *expected = NULL;
    moebit_status status = moebit_case_run(context, inputs, &run, &expected, &attempt->cause);
    if (status == MOEBIT_INVALID || status == MOEBIT_UNSUPPORTED)
        return MOEBIT_OK;
    moebit_file_close(expected);
    if (status == MOEBIT_OK)
        status = run_and_judge(context, inputs, options, diagnose, attempt);
    char kind[sizeof((moebit_fuzz_result *)NULL)->kind];
    moebit_name_failure(attempt, kind, sizeof kind);
    if (attempt->end > MOEBIT_ATTEMPT_PASSED && is_known(options->known, kind)) {
        attempt->end = MOEBIT_ATTEMPT_PASSED;
        attempt->repeated = true;
    }
    if (status == MOEBIT_OK)
        return MOEBIT_OK;
    moebit_file_close(attempt->results);
    attempt->results = NULL;
    return moebit_error_set(error, status, "%s", attempt->cause.message);
}
