/* Delta debugging: ever shorter stretches of each axis are dropped while the failure stays. */
#include "validate/search/attempt.h"

#include "common/runtime/sized.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "validate/case/elements.h"
#include "validate/case/inputs.h"
#include "validate/case/registry.h"
#include "validate/search/subset.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each accepted case borrows from the one before, so all are kept to the end. */
typedef struct step {
    moebit_file *file;
    struct step *before;
} step;

typedef struct shrinker {
    moebit_context *context;
    const moebit_fuzz_options *options;
    const moebit_file *best;
    moebit_attempt *failure; /* of `best` */
    step *last;
    int64_t trials;
    moebit_error *error;
} shrinker;

static bool may_go_on(const shrinker *at)
{
    return at->trials < at->options->max_trials;
}

/* In the very smallest case many faults give one result, so a diagnosis has to stay as well. */
static bool fails_alike(const moebit_attempt *before, const moebit_attempt *now)
{
    if (now->end != before->end)
        return false;
    if (now->end == MOEBIT_ATTEMPT_CRASHED)
        return strcmp(now->cause.message, before->cause.message) == 0;
    return !before->fault || (now->fault && strcmp(now->fault, before->fault) == 0);
}

/* Takes over `candidate`, which was made with `status`. */
static moebit_status consider(shrinker *at, moebit_file *candidate, moebit_status status)
{
    moebit_attempt attempt = {0};
    if (status == MOEBIT_OK)
        status = moebit_try_kernel(at->context, candidate, at->options, at->failure->fault != NULL,
                                   &attempt, at->error);
    at->trials += attempt.end != MOEBIT_ATTEMPT_INVALID;
    bool same = status == MOEBIT_OK && fails_alike(at->failure, &attempt);
    step *next = same ? malloc(sizeof *next) : NULL;
    if (!next) {
        moebit_file_close(attempt.results);
        moebit_file_close(candidate);
        if (same)
            return moebit_error_memory(at->error);
        return status == MOEBIT_UNSUPPORTED ? MOEBIT_OK : status;
    }
    *next = (step){candidate, at->last};
    at->last = next;
    at->best = candidate;
    moebit_file_close(at->failure->results);
    *at->failure = attempt;
    return MOEBIT_OK;
}

static moebit_status shrink_axis(shrinker *at, moebit_axis axis)
{
    int64_t count = moebit_count_parts(at->best, axis);
    /* A whole axis is worth a try only for the experts that no id names. */
    for (int64_t length = 2 * count; length > 1 && count > 1;) {
        length = moebit_parts(length < 2 * count ? length : 2 * count, 2);
        /* From the end, so that a drop does not move what is still to be tried. */
        for (int64_t end = count; end > 0 && may_go_on(at); end -= length) {
            int64_t first = end > length ? end - length : 0;
            moebit_file *candidate = NULL;
            moebit_status status =
                moebit_drop_parts(at->best, axis, first, end, &candidate, at->error);
            MOEBIT_PROPAGATE(consider(at, candidate, status));
            count = moebit_count_parts(at->best, axis);
        }
    }
    return MOEBIT_OK;
}

static moebit_status try_without(shrinker *at, const char *name, bool is_key)
{
    moebit_file *candidate = NULL;
    if (!may_go_on(at))
        return MOEBIT_OK;
    moebit_status status = moebit_file_alias(at->best, &candidate, at->error);
    if (status == MOEBIT_OK && is_key)
        status = moebit_file_set(candidate, name, NULL, at->error);
    else if (status == MOEBIT_OK)
        moebit_file_remove(candidate, name);
    return consider(at, candidate, status);
}

static moebit_status drop_options(shrinker *at)
{
    const moebit_file *file = at->best;
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        if (strcmp(key, "moebit") != 0)
            MOEBIT_PROPAGATE(try_without(at, key, true));
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(file, entry));)
        MOEBIT_PROPAGATE(try_without(at, entry->name, false));
    return MOEBIT_OK;
}

static moebit_status shrink_all(shrinker *at)
{
    for (const moebit_file *before = NULL; before != at->best;) {
        before = at->best;
        for (int axis = 0; axis < MOEBIT_AXIS_COUNT; axis++)
            MOEBIT_PROPAGATE(shrink_axis(at, (moebit_axis)axis));
        if (at->options->any_keys)
            MOEBIT_PROPAGATE(drop_options(at));
    }
    return MOEBIT_OK;
}

/* Gives a file its own copy of each tensor that it borrows from `lender`, an alias of it. Those of
 * a type that no operation takes are left out. */
static moebit_status own_tensors(moebit_file *file, const moebit_file *lender, moebit_error *error)
{
    for (const moebit_entry *at = NULL; (at = moebit_file_next(lender, at));) {
        moebit_tensor tensor;
        moebit_status status = moebit_file_view(lender, at->name, &tensor, error);
        if (status == MOEBIT_OUT_OF_MEMORY)
            return status;
        moebit_file_remove(file, at->name);
        if (status != MOEBIT_OK)
            continue;
        MOEBIT_PROPAGATE(moebit_file_add(file, at->name, &tensor, error));
        if (at->bytes)
            memcpy(tensor.data, at->data, at->bytes);
    }
    return MOEBIT_OK;
}

moebit_status moebit_shrink_failure(moebit_context *context, const moebit_file *inputs,
                                    const moebit_fuzz_options *options, moebit_attempt *attempt,
                                    moebit_fuzz_result *result, moebit_error *error)
{
    shrinker at = {context, options, inputs, attempt, .error = error};
    moebit_file *joined = NULL;
    moebit_name_failure(attempt, result->kind, sizeof result->kind);
    moebit_status status = shrink_all(&at);
    if (status == MOEBIT_OK)
        status = moebit_join_case(at.best, attempt->results, &joined, error);
    if (status == MOEBIT_OK)
        status = moebit_file_alias(joined, &result->failing, error);
    if (status == MOEBIT_OK)
        status = own_tensors(result->failing, joined, error);
    if (status != MOEBIT_OK) {
        moebit_file_close(result->failing);
        result->failing = NULL;
    }
    result->trials = at.trials;
    result->crashed = attempt->end == MOEBIT_ATTEMPT_CRASHED;
    snprintf(result->detail, sizeof result->detail, "%.511s", attempt->cause.message);
    moebit_file_close(joined);
    moebit_file_close(attempt->results);
    attempt->results = NULL;
    for (step *before = NULL; at.last; at.last = before) {
        before = at.last->before;
        moebit_file_close(at.last->file);
        free(at.last);
    }
    return status;
}

static moebit_status shrink_case(moebit_context *context, const moebit_file *file,
                                 const moebit_fuzz_options *options, moebit_fuzz_result *result,
                                 moebit_error *error)
{
    moebit_fuzz_options wanted;
    MOEBIT_PROPAGATE(moebit_begin_search(options, &wanted, result, error));
    moebit_fuzz_result found = {.round = -1};
    moebit_attempt attempt = {0};
    moebit_file *inputs = NULL;
    moebit_status status = moebit_join_case(file, NULL, &inputs, error);
    if (status == MOEBIT_OK) /* a part of the values may not fit it */
        status = moebit_state_default_scale(inputs, error);
    if (status == MOEBIT_OK)
        status = moebit_try_kernel(context, inputs, &wanted, true, &attempt, error);
    if (status == MOEBIT_OK && attempt.end < MOEBIT_ATTEMPT_PASSED) {
        status = attempt.end == MOEBIT_ATTEMPT_INVALID ? attempt.cause.status : MOEBIT_UNSUPPORTED;
        moebit_error_format(error, status, "%s", attempt.cause.message);
    }
    found.undecided = attempt.undecided;
    found.passed = attempt.end == MOEBIT_ATTEMPT_PASSED && !attempt.undecided && !attempt.repeated;
    found.repeated = attempt.repeated;
    if (status == MOEBIT_OK && attempt.end != MOEBIT_ATTEMPT_PASSED)
        status = moebit_shrink_failure(context, inputs, &wanted, &attempt, &found, error);
    moebit_file_close(attempt.results);
    moebit_file_close(inputs);
    moebit_sized_write(result, result->size, &found, sizeof found);
    return status;
}

moebit_status moebit_shrink(moebit_context *context, const moebit_file *file,
                            const moebit_fuzz_options *options, moebit_fuzz_result *result,
                            moebit_error *error)
{
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = shrink_case(context, file, options, result, error);
    moebit_c_environment_leave(&saved);
    return status;
}
