/* Judging a case's results: identical, within its rule, or wrong. */
#include "validate/judge/check.h"

#include "common/runtime/sized.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "validate/case/case_keys.h"
#include "validate/case/runner.h"
#include "validate/judge/compare.h"
#include "validate/judge/complete.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

/* A bound on a whole tensor says nothing of its small rows, so each row has a looser one too. */
#define ROW_SLACK 4.0
#define ROW_FLOOR 0.02
#define ROW_CEILING 0.9

/* One computation of the case, held against its stored results. */
typedef struct comparison {
    const moebit_operation *operation;
    moebit_rule rule;
    moebit_file *stored; /* an alias of the case */
    moebit_file *computed;
    moebit_weights **prepared;
    moebit_report report;
    double distance;          /* the largest that the rule allowed */
    moebit_dtype other_dtype; /* of a stored result that was computed in another type */
} comparison;

const char *moebit_verdict_name(moebit_verdict verdict)
{
    return moebit_choice_name("verdict", (int)verdict);
}

/* Results of one token or scale, and swizzled ones, come in many shapes. */
static moebit_status check_form(const char *name, const moebit_tensor *expected,
                                const moebit_tensor *actual, moebit_error *error)
{
    char our_shape[MOEBIT_SHAPE_TEXT_SIZE];
    char their_shape[MOEBIT_SHAPE_TEXT_SIZE];
    if (!moebit_present(expected))
        return invalid("%s does not follow from this case's keys and inputs", name);
    if (moebit_comparable(expected->dtype, actual->dtype) &&
        moebit_count_elements(expected) == moebit_count_elements(actual))
        return MOEBIT_OK;
    return invalid("%s is %s %s, but the inputs give %s %s", name,
                   moebit_stored_type_of(actual->dtype)->name,
                   moebit_shape_text(actual->rank, actual->shape, their_shape),
                   moebit_stored_type_of(expected->dtype)->name,
                   moebit_shape_text(expected->rank, expected->shape, our_shape));
}

static void swap(const moebit_tensor *tensor, int64_t a, int64_t b)
{
    uint64_t bits = moebit_element_bits(tensor, a);
    moebit_element_put(tensor, a, moebit_element_bits(tensor, b));
    moebit_element_put(tensor, b, bits);
}

/* Puts each token's computed slots in the order of its stored ids, as far as they are the same. */
static moebit_status match_slots(comparison *run, moebit_error *error)
{
    moebit_tensor actual;
    moebit_tensor ids;
    moebit_tensor weights;
    MOEBIT_PROPAGATE(moebit_file_view(run->stored, "out.topk_ids", &actual, error));
    MOEBIT_PROPAGATE(moebit_file_view(run->computed, "out.topk_ids", &ids, error));
    MOEBIT_PROPAGATE(moebit_file_view(run->computed, "out.topk_weights", &weights, error));
    if (!moebit_present(&actual))
        return MOEBIT_OK;
    MOEBIT_PROPAGATE(check_form("out.topk_ids", &ids, &actual, error));
    int64_t slots = moebit_tensor_cols(&ids);
    for (int64_t route = 0; route < moebit_count_elements(&ids); route++) {
        int64_t first = route - route % slots;
        for (int64_t other = first; other < first + slots; other++) {
            double id = moebit_element_value(&ids, other);
            if (id == moebit_element_value(&actual, route) &&
                id != moebit_element_value(&actual, other)) {
                swap(&ids, route, other);
                swap(&weights, route, other);
                run->report.verdict = MOEBIT_VERDICT_CONSISTENT;
                snprintf(run->report.detail, sizeof run->report.detail, "slots in another order");
            }
        }
    }
    return MOEBIT_OK;
}

static moebit_status judge_output(comparison *run, const char *name, moebit_error *error)
{
    moebit_tensor expected;
    moebit_tensor actual;
    MOEBIT_PROPAGATE(moebit_file_view(run->stored, name, &actual, error));
    MOEBIT_PROPAGATE(moebit_file_view(run->computed, name, &expected, error));
    MOEBIT_PROPAGATE(check_form(name, &expected, &actual, error));
    /* A later result is still refused for its form, since that stops the search for a variant. */
    if (run->report.verdict == MOEBIT_VERDICT_WRONG)
        return MOEBIT_OK;
    moebit_difference difference = moebit_compare(&expected, &actual);
    if (difference.count == 0)
        return MOEBIT_OK;

    moebit_report *report = &run->report;
    bool measured = run->rule.tolerant && moebit_is_float(expected.dtype);
    bool within = measured && difference.distance <= run->rule.bound;
    if (within &&
        difference.worst_row > fmax(ROW_FLOOR, fmin(ROW_SLACK * run->rule.bound, ROW_CEILING))) {
        report->verdict = MOEBIT_VERDICT_WRONG;
        report->stage = moebit_bare_name(name);
        snprintf(report->detail, sizeof report->detail,
                 "%s: rel_l2 %.3g <= %g, but a row is %.3g away", name, difference.distance,
                 (double)run->rule.bound, difference.worst_row);
        return MOEBIT_OK;
    }
    if (within && difference.distance < run->distance)
        return MOEBIT_OK;
    run->distance = difference.distance;
    report->verdict = within ? MOEBIT_VERDICT_CONSISTENT : MOEBIT_VERDICT_WRONG;
    char *text = report->detail;
    size_t size = sizeof report->detail;
    size_t length = (size_t)snprintf(text, size, "%s: ", name);
    if (measured)
        length += (size_t)snprintf(text + length, size - length, "rel_l2 %.3g %s %g%s",
                                   difference.distance, within ? "<=" : ">",
                                   (double)run->rule.bound, within ? "" : "; ");
    if (within)
        return MOEBIT_OK;
    moebit_describe_difference(&expected, &actual, &difference, text + length, size - length);
    report->stage = moebit_bare_name(name);
    if (moebit_is_float(expected.dtype) && expected.dtype != actual.dtype)
        run->other_dtype = actual.dtype;
    return MOEBIT_OK;
}

/* Computes the case and judges its results in the order of the stages. */
static moebit_status judge(moebit_context *context, comparison *run, moebit_error *error)
{
    moebit_file_close(run->computed);
    MOEBIT_PROPAGATE(moebit_file_create(&run->computed, error));
    moebit_runner_options options = {.stored_outputs = true, .prepared = run->prepared};
    MOEBIT_PROPAGATE(moebit_runner_execute(context, run->stored, &options, run->computed, error));

    run->report = (moebit_report){.verdict = MOEBIT_VERDICT_IDENTICAL};
    run->distance = 0;
    if (run->operation->slots_unordered)
        MOEBIT_PROPAGATE(match_slots(run, error));
    moebit_fields fields;
    moebit_list_fields(run->operation, &fields);
    for (int i = 0; i < fields.count; i++)
        if (fields.at[i].type == MOEBIT_FIELD_OUTPUT &&
            moebit_file_find(run->stored, fields.at[i].name))
            MOEBIT_PROPAGATE(judge_output(run, fields.at[i].name, error));
    return MOEBIT_OK;
}

/* A result may also be what the operation gives when it is asked for the stored type. */
static moebit_status retry_in_stored_type(moebit_context *context, comparison *run,
                                          moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_file_set(run->stored, MOEBIT_OUT_DTYPE_KEY,
                                     moebit_choice_name("dtype", (int)run->other_dtype), error));
    moebit_report first = run->report;
    MOEBIT_PROPAGATE(judge(context, run, error));
    if (run->report.verdict == MOEBIT_VERDICT_WRONG)
        run->report = first;
    return MOEBIT_OK;
}

/* The tighter rule holds when the roundings are those of the case's source. */
static moebit_status judge_matched(moebit_context *context, comparison *run, moebit_rule rule,
                                   moebit_error *error)
{
    const char *intermediate = moebit_file_get(run->stored, "matched_intermediate");
    MOEBIT_PROPAGATE(moebit_file_set(run->stored, "gemm1_out", "fp32", error));
    if (intermediate)
        MOEBIT_PROPAGATE(moebit_file_set(run->stored, "intermediate", intermediate, error));
    moebit_report first = run->report;
    run->rule = rule;
    MOEBIT_PROPAGATE(judge(context, run, error));
    moebit_report second = run->report;
    snprintf(run->report.detail, sizeof run->report.detail, "%.150s; matched: %.300s", first.detail,
             *second.detail ? second.detail : "identical");
    if (second.verdict != MOEBIT_VERDICT_WRONG)
        run->report.verdict = first.verdict;
    return MOEBIT_OK;
}

static moebit_status judge_by_rules(moebit_context *context, comparison *run, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_case_operation(run->stored, &run->operation, error));
    moebit_fields fields;
    moebit_list_fields(run->operation, &fields);
    const char *matched_text = moebit_file_get(run->stored, "compare_matched");
    moebit_rule matched;
    MOEBIT_PROPAGATE(moebit_rule_parse("compare_matched", matched_text, &matched, error));
    MOEBIT_PROPAGATE(
        moebit_rule_parse("compare", moebit_file_get(run->stored, "compare"), &run->rule, error));

    MOEBIT_PROPAGATE(judge(context, run, error));
    if (run->other_dtype && moebit_find_key(&fields, MOEBIT_OUT_DTYPE_KEY))
        MOEBIT_PROPAGATE(retry_in_stored_type(context, run, error));
    if (matched_text && run->report.verdict == MOEBIT_VERDICT_CONSISTENT)
        return judge_matched(context, run, matched, error);
    return MOEBIT_OK;
}

moebit_status moebit_check_reusing(moebit_context *context, const moebit_file *file,
                                   moebit_weights **prepared, moebit_report *report,
                                   moebit_error *error)
{
    comparison run = {.prepared = moebit_file_get(file, "parallel") ? NULL : prepared};
    MOEBIT_PROPAGATE(moebit_sized_check(report, sizeof *report, error));
    MOEBIT_PROPAGATE(moebit_file_alias(file, &run.stored, error));
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = judge_by_rules(context, &run, error);
    moebit_c_environment_leave(&saved);
    if (status == MOEBIT_OK)
        moebit_sized_write(report, report->size, &run.report, sizeof run.report);
    moebit_file_close(run.computed);
    moebit_file_close(run.stored);
    return status;
}

moebit_status moebit_case_check(moebit_context *context, const moebit_file *file,
                                moebit_report *report, moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_expect_complete(file, error));
    return moebit_check_reusing(context, file, NULL, report, error);
}
