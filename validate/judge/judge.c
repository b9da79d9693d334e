/* From the comparison of bits, or the case's rule, and the hearing to one judgement. */
#include "moebit/judge.h"

#include "common/sized.h"
#include "io/conventions.h"
#include "validate/check.h"
#include "validate/judge/hearing.h"

#include <stdlib.h>
#include <string.h>

typedef struct record {
    moebit_judgement judgement; /* first: callers hold its address */
    moebit_pool pool;
    const moebit_finding *findings[MOEBIT_MAX_FINDINGS];
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    const moebit_cause *cause_list[MOEBIT_MAX_CAUSES];
} record;

void moebit_judge_defaults(moebit_judge_options *options, size_t size)
{
    moebit_judge_options defaults = {0};
    moebit_sized_write(options, size, &defaults, sizeof defaults);
}

void moebit_judgement_destroy(moebit_judgement *judgement)
{
    record *whole = (record *)judgement;
    if (whole)
        moebit_pool_release(&whole->pool);
    free(whole);
}

static void keep_evidence(record *whole, const moebit_hearing *hearing)
{
    for (int i = 0; i < hearing->finding_count; i++)
        whole->findings[i] = hearing->findings[i];
    for (int i = 0; i < hearing->cause_count; i++) {
        whole->causes[i] = hearing->causes[i];
        whole->cause_list[i] = &whole->causes[i];
    }
    whole->judgement.finding_count = hearing->finding_count;
    whole->judgement.cause_count = hearing->cause_count;
}

/* Whether the nearest variant gives every bit, and not only the same values. */
static bool nearest_is_identical(const moebit_hearing *hearing, const moebit_file *file)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    if (hearing->decisive->verdict != MOEBIT_VERDICT_CONSISTENT || hearing->decisive->worst > 0)
        return false;
    moebit_file *varied = moebit_alias(inquiry, file);
    moebit_put_numerics(inquiry, varied, &hearing->numerics);
    moebit_put_key(inquiry, varied, "compare", NULL);
    moebit_report report = {.size = sizeof report};
    moebit_status status = MOEBIT_INVALID;
    if (moebit_inquiry_ok(inquiry))
        status = moebit_check_reusing(inquiry->context, varied, &inquiry->prepared, &report,
                                      inquiry->error);
    if (status != MOEBIT_INVALID && status != MOEBIT_UNSUPPORTED)
        inquiry->status = status;
    moebit_file_close(varied);
    return status == MOEBIT_OK && report.verdict == MOEBIT_VERDICT_IDENTICAL;
}

static void conclude(record *whole, const moebit_hearing *hearing, const moebit_file *file)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    moebit_judgement *judgement = &whole->judgement;
    const moebit_finding *decisive = hearing->decisive;
    const char *nearest = moebit_numerics_text(inquiry, &hearing->numerics);
    bool identical = nearest_is_identical(hearing, file);
    if (hearing->condemned) {
        if (identical)
            judgement->detail = moebit_report_text(inquiry, "%s; the bits are those of %s",
                                                   judgement->detail, nearest);
        keep_evidence(whole, hearing);
        return;
    }
    judgement->numerics = nearest;
    judgement->verdict = identical ? MOEBIT_VERDICT_IDENTICAL : decisive->verdict;
    judgement->stage = judgement->verdict >= MOEBIT_VERDICT_UNDECIDED ? decisive->result : NULL;
    if (identical) {
        judgement->detail = moebit_report_text(inquiry, "under %s", nearest);
        return;
    }
    keep_evidence(whole, hearing);
    if (judgement->stage)
        judgement->detail =
            moebit_report_text(inquiry, "out.%s: %s", decisive->result, decisive->detail);
    else if (decisive->worst == 0 && hearing->finding_count > 1)
        judgement->detail = moebit_report_text(
            inquiry,
            "every result has the same values, but not the same bytes or layout; nearest %s",
            nearest);
    else
        judgement->detail = moebit_report_text(
            inquiry, "out.%s: %s%s; nearest %s", decisive->result, decisive->detail,
            decisive->worst > 0 ? "" : ", but not the same bytes", nearest);
}

/* False if the hearing has nothing to add. */
static bool look_closer(record *whole, moebit_hearing *hearing, const moebit_file *file)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    bool readable = moebit_read_dumps(inquiry, file, &hearing->dumps);
    bool heard = false;
    if (readable && inquiry->operation->kind && !hearing->condemned &&
        moebit_is_valid_permutation(inquiry, &hearing->dumps)) {
        whole->judgement.verdict = MOEBIT_VERDICT_CONSISTENT;
        whole->judgement.stage = NULL;
        whole->judgement.detail = "each expert's rows are in another order";
    } else if (readable) {
        moebit_hear(hearing);
        heard = hearing->decisive && moebit_inquiry_ok(inquiry);
    }
    if (heard)
        conclude(whole, hearing, file);
    moebit_release_dumps(&hearing->dumps);
    return heard;
}

/* The search edits intermediates in host memory. Every backend gives the same bits. */
static moebit_status move_to_host(moebit_inquiry *inquiry)
{
    if (moebit_context_settings(inquiry->context)->backend != MOEBIT_BACKEND_CUDA)
        return MOEBIT_OK;
    moebit_context *host = NULL;
    MOEBIT_PROPAGATE(moebit_context_create(NULL, &host, inquiry->error));
    moebit_weights_destroy(inquiry->context, inquiry->prepared);
    inquiry->prepared = NULL;
    inquiry->context = host;
    return MOEBIT_OK;
}

static moebit_status judge(moebit_inquiry *inquiry, moebit_file *file, record *whole)
{
    if (inquiry->options.exact) {
        moebit_put_key(inquiry, file, "compare", "bits");
        moebit_put_key(inquiry, file, "compare_matched", NULL);
    }
    MOEBIT_PROPAGATE(inquiry->status);
    moebit_report report = {.size = sizeof report};
    moebit_error refusal;
    moebit_status checked =
        moebit_check_reusing(inquiry->context, file, &inquiry->prepared, &report, &refusal);
    moebit_hearing hearing = {inquiry, .condemned = moebit_file_get(file, "compare") != NULL};
    /* Intermediates in a kernel's own layout are refused by the comparison of bits. */
    bool hopeful = checked == MOEBIT_OK || (checked == MOEBIT_INVALID && !hearing.condemned);
    moebit_settings settings = {0};
    moebit_status read = hopeful ? moebit_settings_read(file, &settings, NULL) : MOEBIT_INVALID;
    inquiry->operation = settings.operation;
    inquiry->layer = read == MOEBIT_OK && strcmp(settings.operation->name, "moe") == 0;
    hearing.numerics = settings.numerics;
    moebit_settings_release(&settings);
    if (read == MOEBIT_OUT_OF_MEMORY)
        return moebit_error_memory(inquiry->error);
    if (checked != MOEBIT_OK && !inquiry->layer)
        return moebit_error_set(inquiry->error, checked, "%s", refusal.message);

    whole->judgement = (moebit_judgement){report.verdict,
                                          report.stage,
                                          moebit_numerics_text(inquiry, &hearing.numerics),
                                          moebit_report_text(inquiry, "%s", report.detail),
                                          .findings = whole->findings,
                                          .causes = whole->cause_list};
    if (checked == MOEBIT_OK && report.verdict != MOEBIT_VERDICT_WRONG)
        return inquiry->status;

    MOEBIT_PROPAGATE(move_to_host(inquiry));
    bool heard = look_closer(whole, &hearing, file);
    if (checked != MOEBIT_OK && !heard && inquiry->status != MOEBIT_OUT_OF_MEMORY)
        return moebit_error_set(inquiry->error, checked, "%s", refusal.message);
    return inquiry->status;
}

moebit_status moebit_judge(moebit_context *context, const moebit_file *file,
                           const moebit_judge_options *options, moebit_judgement **judgement,
                           moebit_error *error)
{
    *judgement = NULL;
    moebit_inquiry inquiry = {context, .task = "reading", .error = error};
    moebit_judge_defaults(&inquiry.options, sizeof inquiry.options);
    MOEBIT_PROPAGATE(moebit_sized_read(&inquiry.options, sizeof inquiry.options, options, error));
    record *whole = calloc(1, sizeof *whole);
    if (!whole)
        return moebit_error_memory(error);
    inquiry.report = &whole->pool;
    moebit_file *own = moebit_alias(&inquiry, file);
    moebit_conventions saved = moebit_conventions_enter();
    moebit_status status =
        moebit_inquiry_ok(&inquiry) ? judge(&inquiry, own, whole) : inquiry.status;
    moebit_conventions_leave(&saved);
    moebit_weights_destroy(inquiry.context, inquiry.prepared);
    if (inquiry.context != context)
        moebit_context_destroy(inquiry.context);
    moebit_file_close(own);
    moebit_pool_release(&inquiry.pool);
    if (status == MOEBIT_OK)
        *judgement = &whole->judgement;
    else
        moebit_judgement_destroy(&whole->judgement);
    return status;
}
