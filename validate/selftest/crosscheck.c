/* One drawn case on every backend. An invalid case must be refused by all of them.
 *
 * Outputs start as poison between guard bytes, and inputs must come back unchanged. Half of the
 * small cases get row strides, and pointers that are aligned to one element only. A layer runs with
 * all its intermediates and with none, since backends fuse stages only then. In a large case the
 * best CPU path gives the expected bits, and `ref` and the portable path check its first tokens. */
#include "validate/selftest/selftest.h"

#include "io/safetensors.h"
#include "validate/judge/compare.h"

/* Outputs start with different bytes on the two sides, so that one left unwritten differs. */
#define EXPECTED_POISON 0xa5
#define SUBJECT_POISON 0xff

/* Multiply-adds that a slow backend spends on a large case. It computes the first tokens only,
 * whose results must not depend on the rest. */
#define REFERENCE_WORK 1500000
#define PORTABLE_WORK 10000000

typedef struct attempt {
    const moebit_subject *subject;
    moebit_runner_options options;
    int64_t tokens;
    moebit_file *results;
    moebit_error error;
} attempt;

static moebit_status keep_first_tokens(moebit_file *file, const moebit_operation *operation,
                                       int64_t tokens, moebit_error *error)
{
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    for (const moebit_field *field = fields.at; field < fields.at + fields.count; field++) {
        const moebit_entry *found = moebit_file_find(file, field->name);
        if (!found || !(field->flags & MOEBIT_PER_TOKEN))
            continue;
        moebit_entry entry = *found;
        entry.bytes = entry.bytes / (size_t)entry.shape[0] * (size_t)tokens;
        entry.shape[0] = tokens;
        MOEBIT_PROPAGATE(moebit_file_link(file, &entry, error));
    }
    return MOEBIT_OK;
}

static moebit_status run_on_alias(const moebit_round *round, moebit_file *file, attempt *run)
{
    moebit_error *error = &run->error;
    if (run->subject->planted)
        MOEBIT_PROPAGATE(moebit_file_set(file, "accumulate", run->subject->planted, error));
    if (run->tokens < round->generator.tokens)
        MOEBIT_PROPAGATE(
            keep_first_tokens(file, round->generator.settings.operation, run->tokens, error));
    MOEBIT_PROPAGATE(moebit_file_create(&run->results, error));
    return moebit_runner_execute(run->subject->context, file, &run->options, run->results, error);
}

static moebit_status compute(const moebit_round *round, attempt *run)
{
    moebit_file *file = NULL;
    moebit_status status = moebit_file_alias(round->generator.file, &file, &run->error);
    if (status == MOEBIT_OK)
        status = run_on_alias(round, file, run);
    moebit_file_close(file);
    return run->error.status = status;
}

static int64_t affordable_tokens(const moebit_round *round, const moebit_subject *subject)
{
    const moebit_context_config *config = moebit_context_settings(subject->context);
    bool reference = config->backend == MOEBIT_BACKEND_REF;
    bool portable = config->backend == MOEBIT_BACKEND_CPU && config->isa == MOEBIT_ISA_C;
    if (!round->work_per_token || !(reference || portable))
        return round->generator.tokens;
    int64_t tokens = 1 + (reference ? REFERENCE_WORK : PORTABLE_WORK) / round->work_per_token;
    return tokens < round->generator.tokens ? tokens : round->generator.tokens;
}

/* Whether each of the subject's results is the expected one, or its beginning. */
static bool results_agree(const attempt *expected, const attempt *run, moebit_error *cause)
{
    for (const moebit_entry *at = NULL; (at = moebit_file_next(run->results, at));) {
        moebit_tensor wanted;
        moebit_tensor actual;
        moebit_file_view(expected->results, at->name, &wanted, NULL);
        moebit_file_view(run->results, at->name, &actual, NULL);
        if (run->tokens < expected->tokens)
            wanted.shape[0] = wanted.shape[0] / expected->tokens * run->tokens;
        char text[256] = "its size differs";
        if (wanted.dtype == actual.dtype && moebit_count_bytes(&wanted) == at->bytes) {
            moebit_difference difference = moebit_compare(&wanted, &actual);
            if (difference.count == 0)
                continue;
            moebit_describe_difference(&wanted, &actual, &difference, text, sizeof text);
        }
        moebit_error_format(cause, MOEBIT_OK, "%s%s%s: %s as on %s", at->name,
                            run->options.all_outputs ? "" : ", without intermediates",
                            run->options.used_experts_only ? " or unused experts" : "", text,
                            expected->subject->name);
        return false;
    }
    return true;
}

static moebit_outcome hold_against(const moebit_round *round, const attempt *expected, attempt *run,
                                   moebit_error *cause)
{
    moebit_status status = compute(round, run);
    moebit_outcome outcome = MOEBIT_DISAGREED;
    if (status == expected->error.status && status != MOEBIT_OK)
        outcome = MOEBIT_REFUSED;
    else if (status != MOEBIT_OK)
        *cause = run->error;
    else if (expected->error.status != MOEBIT_OK)
        moebit_error_format(cause, MOEBIT_OK, "it computes what %s refuses: %s",
                            expected->subject->name, expected->error.message);
    else if (results_agree(expected, run, cause))
        outcome = MOEBIT_AGREED;
    moebit_file_close(run->results);
    return outcome == MOEBIT_DISAGREED && status == MOEBIT_UNSUPPORTED ? MOEBIT_NOT_OFFERED
                                                                       : outcome;
}

/* Backends fuse stages only when no intermediate is asked for, so the layer is run both ways. */
static moebit_status try_subject(const moebit_round *round, const attempt *expected,
                                 const moebit_subject *subject, moebit_round_result *finding,
                                 moebit_error *error)
{
    bool layered = round->generator.settings.operation->numerics & MOEBIT_READS_EXPERTS;
    bool large = round->work_per_token != 0;
    bool anchor = large && moebit_context_settings(subject->context)->backend == MOEBIT_BACKEND_REF;
    bool repeats = large && subject->context == expected->subject->context && !subject->planted &&
                   !round->strided;
    for (int pass = layered && repeats; pass <= (layered && !anchor); pass++) {
        attempt run = {.subject = subject, .tokens = affordable_tokens(round, subject)};
        moebit_buffer_checks *buffer_checks = &run.options.buffer_checks;
        *buffer_checks =
            (moebit_buffer_checks){true, round->strided, SUBJECT_POISON,
                                   moebit_random_seeded(round->generator.seed, (uint64_t)pass)};
        run.options.all_outputs = pass == 0;
        run.options.used_experts_only = pass == 1 && expected->error.status == MOEBIT_OK &&
                                        moebit_random_one_in(&buffer_checks->random, 4);
        moebit_error cause = {0};
        moebit_outcome outcome = hold_against(round, expected, &run, &cause);
        if (run.error.status == MOEBIT_OUT_OF_MEMORY)
            return moebit_error_set(error, MOEBIT_OUT_OF_MEMORY, "%s", run.error.message);
        if (outcome > finding->outcome)
            *finding = (moebit_round_result){outcome, subject, finding->expected, cause};
    }
    return MOEBIT_OK;
}

moebit_status moebit_cross_check(const moebit_panel *panel, moebit_round *round,
                                 moebit_round_result *finding, moebit_error *error)
{
    bool large = affordable_tokens(round, &panel->reference) < round->generator.tokens;
    attempt expected = {.subject = large ? &panel->fast : &panel->reference,
                        .options = {.all_outputs = true,
                                    .buffer_checks = {.guarded = true, .poison = EXPECTED_POISON}},
                        .tokens = round->generator.tokens};
    moebit_status status = compute(round, &expected);
    *finding = (moebit_round_result){.expected = expected.results, .cause = expected.error};
    if (status == MOEBIT_OUT_OF_MEMORY)
        return moebit_error_set(error, status, "%s", expected.error.message);
    if (status != MOEBIT_OK) {
        /* A tuned case is valid by construction. */
        bool refused = status != MOEBIT_DEVICE_ERROR && !round->work_per_token;
        finding->outcome = refused ? MOEBIT_REFUSED : MOEBIT_DISAGREED;
        finding->subject = expected.subject;
    }
    if (large)
        MOEBIT_PROPAGATE(try_subject(round, &expected, &panel->reference, finding, error));
    for (int i = 0; i < panel->count; i++) {
        const moebit_subject *subject = &panel->subjects[i];
        bool is_reference = subject->context == panel->reference.context && !subject->planted;
        /* The reference is held against itself only for the sake of its strides. */
        if (!is_reference || (round->strided && !round->work_per_token))
            MOEBIT_PROPAGATE(try_subject(round, &expected, subject, finding, error));
    }
    return MOEBIT_OK;
}
