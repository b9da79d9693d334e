/* From the comparison of bits, or the case's rule, and the walk over the stages to one judgement.
 */
#include "moebit/judge.h"

#include "common/runtime/sized.h"
#include "io/c_environment.h"
#include "io/safetensors.h"
#include "validate/judge/check.h"
#include "validate/judge/complete.h"
#include "validate/judge/stages.h"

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

static void keep_evidence(record *whole, const moebit_stage_walk *walk)
{
    for (int i = 0; i < walk->finding_count; i++)
        whole->findings[i] = walk->findings[i];
    for (int i = 0; i < walk->cause_count; i++) {
        whole->causes[i] = walk->causes[i];
        whole->cause_list[i] = &whole->causes[i];
    }
    whole->judgement.finding_count = walk->finding_count;
    whole->judgement.cause_count = walk->cause_count;
}

/* Whether the nearest variant gives every bit, and not only the same values. */
static bool nearest_is_identical(const moebit_stage_walk *walk, const moebit_file *file)
{
    moebit_judge_state *judge = walk->judge;
    if (walk->decisive->verdict > MOEBIT_VERDICT_CONSISTENT || walk->decisive->worst > 0)
        return false;
    /* A layer's intermediates may lie in the kernel's own layout, which only the walk reads. */
    bool each = judge->layer && !walk->exact_required;
    for (int i = 0; i < walk->finding_count; i++)
        each &= walk->findings[i]->verdict == MOEBIT_VERDICT_IDENTICAL &&
                strcmp(walk->findings[i]->numerics, walk->decisive->numerics) == 0;
    if (each)
        return true;
    moebit_file *varied = moebit_alias(judge, file);
    moebit_put_numerics(judge, varied, &walk->numerics);
    moebit_put_key(judge, varied, "compare", NULL);
    moebit_report report = {.size = sizeof report};
    moebit_status status = MOEBIT_INVALID;
    if (moebit_judge_ok(judge))
        status =
            moebit_check_reusing(judge->context, varied, &judge->prepared, &report, judge->error);
    if (status != MOEBIT_INVALID && status != MOEBIT_UNSUPPORTED)
        judge->status = status;
    moebit_file_close(varied);
    return status == MOEBIT_OK && report.verdict == MOEBIT_VERDICT_IDENTICAL;
}

static void conclude(record *whole, const moebit_stage_walk *walk, const moebit_file *file)
{
    moebit_judge_state *judge = walk->judge;
    moebit_judgement *judgement = &whole->judgement;
    const moebit_finding *decisive = walk->decisive;
    const char *nearest = moebit_numerics_text(judge, &walk->numerics);
    bool identical = nearest_is_identical(walk, file);
    if (walk->exact_required) {
        if (identical)
            judgement->detail = moebit_report_text(judge, "%s; the bits are those of %s",
                                                   judgement->detail, nearest);
        keep_evidence(whole, walk);
        return;
    }
    judgement->numerics = nearest;
    judgement->verdict = identical ? MOEBIT_VERDICT_IDENTICAL : decisive->verdict;
    if (!identical && decisive->verdict == MOEBIT_VERDICT_IDENTICAL)
        judgement->verdict = MOEBIT_VERDICT_CONSISTENT;
    judgement->stage = judgement->verdict >= MOEBIT_VERDICT_UNDECIDED ? decisive->result : NULL;
    if (identical) {
        judgement->detail = moebit_kernels_text(walk);
        return;
    }
    keep_evidence(whole, walk);
    if (judgement->stage)
        judgement->detail =
            moebit_report_text(judge, "out.%s: %s", decisive->result, decisive->detail);
    else if (decisive->worst == 0 && walk->finding_count > 1)
        judgement->detail = moebit_report_text(
            judge,
            "every result has the same values, but not all the bytes of one variant; nearest %s",
            nearest);
    else
        judgement->detail = moebit_report_text(
            judge, "out.%s: %s%s; nearest %s", decisive->result, decisive->detail,
            decisive->worst > 0 ? "" : ", but not the same bytes", nearest);
}

/* False if the walk over the stages has nothing to add. */
static bool look_closer(record *whole, moebit_stage_walk *walk, const moebit_file *file)
{
    moebit_judge_state *judge = walk->judge;
    bool readable = moebit_load_stored_results(judge, file, &walk->loaded);
    bool judged = false;
    if (readable && judge->operation->kind && !walk->exact_required &&
        moebit_is_valid_permutation(judge, &walk->loaded)) {
        whole->judgement.verdict = MOEBIT_VERDICT_CONSISTENT;
        whole->judgement.stage = NULL;
        whole->judgement.detail = "each expert's rows are in another order";
    } else if (readable) {
        moebit_judge_stages(walk);
        judged = walk->decisive && moebit_judge_ok(judge);
    }
    if (judged)
        conclude(whole, walk, file);
    moebit_release_stored_results(&walk->loaded);
    return judged;
}

/* The search edits intermediates in host memory. Every backend gives the same bits. */
static moebit_status move_to_host(moebit_judge_state *judge)
{
    if (moebit_context_settings(judge->context)->backend != MOEBIT_BACKEND_CUDA)
        return MOEBIT_OK;
    moebit_context *host = NULL;
    MOEBIT_PROPAGATE(moebit_context_create(NULL, &host, judge->error));
    moebit_weights_destroy(judge->context, judge->prepared);
    judge->prepared = NULL;
    judge->context = host;
    return MOEBIT_OK;
}

static moebit_status judge_case(moebit_judge_state *judge, moebit_file *file, record *whole)
{
    if (judge->options.exact) {
        moebit_put_key(judge, file, "compare", "bits");
        moebit_put_key(judge, file, "compare_matched", NULL);
    }
    MOEBIT_PROPAGATE(judge->status);
    moebit_report report = {.size = sizeof report};
    moebit_error refusal;
    moebit_status checked =
        moebit_check_reusing(judge->context, file, &judge->prepared, &report, &refusal);
    moebit_stage_walk walk = {judge, .exact_required = moebit_file_get(file, "compare") != NULL};
    /* Intermediates in a kernel's own layout are refused by the comparison of bits. */
    bool hopeful = checked == MOEBIT_OK || (checked == MOEBIT_INVALID && !walk.exact_required);
    moebit_settings settings = {0};
    moebit_status read = hopeful ? moebit_settings_read(file, &settings, NULL) : MOEBIT_INVALID;
    judge->operation = settings.operation;
    judge->layer = read == MOEBIT_OK && strcmp(settings.operation->name, "moe") == 0;
    walk.numerics = judge->stated = settings.numerics;
    moebit_settings_release(&settings);
    if (read == MOEBIT_OUT_OF_MEMORY)
        return moebit_error_memory(judge->error);
    if (checked != MOEBIT_OK && !judge->layer)
        return moebit_error_set(judge->error, checked, "%s", refusal.message);

    whole->judgement = (moebit_judgement){report.verdict,
                                          report.stage,
                                          moebit_numerics_text(judge, &walk.numerics),
                                          moebit_report_text(judge, "%s", report.detail),
                                          .findings = whole->findings,
                                          .causes = whole->cause_list};
    if (checked == MOEBIT_OK && report.verdict != MOEBIT_VERDICT_WRONG)
        return judge->status;

    MOEBIT_PROPAGATE(move_to_host(judge));
    bool judged = look_closer(whole, &walk, file);
    if (checked != MOEBIT_OK && !judged && judge->status != MOEBIT_OUT_OF_MEMORY)
        return moebit_error_set(judge->error, checked, "%s", refusal.message);
    return judge->status;
}

static moebit_status judge_as_stated(moebit_context *context, const moebit_file *file,
                                     const moebit_judge_options *options,
                                     moebit_judgement **judgement, moebit_error *error)
{
    *judgement = NULL;
    moebit_judge_state judge = {context, .task = "reading", .error = error};
    moebit_judge_defaults(&judge.options, sizeof judge.options);
    MOEBIT_PROPAGATE(moebit_sized_read(&judge.options, sizeof judge.options, options, error));
    MOEBIT_PROPAGATE(moebit_expect_complete(file, error));
    record *whole = calloc(1, sizeof *whole);
    if (!whole)
        return moebit_error_memory(error);
    judge.report = &whole->pool;
    moebit_file *own = moebit_alias(&judge, file);
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = moebit_judge_ok(&judge) ? judge_case(&judge, own, whole) : judge.status;
    moebit_c_environment_leave(&saved);
    moebit_weights_destroy(judge.context, judge.prepared);
    moebit_weights_destroy(judge.context, judge.prepared_parts[0]);
    moebit_weights_destroy(judge.context, judge.prepared_parts[1]);
    if (judge.context != context)
        moebit_context_destroy(judge.context);
    moebit_file_close(own);
    moebit_pool_release(&judge.pool);
    if (status == MOEBIT_OK)
        *judgement = &whole->judgement;
    else
        moebit_judgement_destroy(&whole->judgement);
    return status;
}

static moebit_status judge_without_rules(moebit_context *context, const moebit_file *file,
                                         const moebit_judge_options *options,
                                         moebit_judgement **judgement, moebit_error *error)
{
    static const char *const keys[] = {"compare", "compare_matched", "matched_intermediate"};
    moebit_file *bare = NULL;
    moebit_status status = moebit_file_alias(file, &bare, error);
    for (size_t i = 0; status == MOEBIT_OK && i < sizeof keys / sizeof *keys; i++)
        status = moebit_file_set(bare, keys[i], NULL, error);
    if (status == MOEBIT_OK)
        status = judge_as_stated(context, bare, options, judgement, error);
    moebit_file_close(bare);
    return status;
}

moebit_status moebit_judge(moebit_context *context, const moebit_file *file,
                           const moebit_judge_options *options, moebit_judgement **judgement,
                           moebit_error *error)
{
    MOEBIT_PROPAGATE(judge_as_stated(context, file, options, judgement, error));
    if ((*judgement)->verdict != MOEBIT_VERDICT_CONSISTENT || !moebit_file_get(file, "compare"))
        return MOEBIT_OK;
    /* A rule can only add a demand: a result within its bound may still have a fault. */
    moebit_judgement *unruled = NULL;
    moebit_status status = judge_without_rules(context, file, options, &unruled, error);
    const bool stands = status == MOEBIT_OK && unruled->verdict != MOEBIT_VERDICT_WRONG;
    moebit_judgement_destroy(stands ? unruled : *judgement);
    if (!stands)
        *judgement = unruled;
    return status;
}
