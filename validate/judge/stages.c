#include "validate/judge/stages.h"

#include "common/numerics/formats.h"
#include "validate/judge/faults/faults.h"
#include "validate/judge/quantizer/review.h"
#include "validate/judge/screen.h"

#define CONVINCING 0.25  /* of the nearest variant's distance is left by a fault, at most */
#define BEYOND_CHANCE 12 /* flipped codes; any noise may flip the same few as a fault does */

/* An F32 tensor may only hold what a BF16 one did. */
static moebit_dtype narrowest_type(moebit_dtype dtype, const moebit_tensor *values)
{
    for (int64_t i = 0; dtype == MOEBIT_DTYPE_F32 && i < moebit_count_elements(values); i++)
        if (moebit_bits(((const float *)values->data)[i]) & 0xffff)
            return dtype;
    return dtype == MOEBIT_DTYPE_F32 ? MOEBIT_DTYPE_BF16 : dtype;
}

/* The error of a sum in fp32 follows the sizes of its terms, however much they cancel. */
static void measure_magnitudes(moebit_stage_result *result, const moebit_numerics *numerics)
{
    static const char *const operands[] = {"a", "b", "c"};
    moebit_judge_state *judge = result->judge;
    moebit_stage_result absolute = *result;
    absolute.inputs = moebit_alias(judge, result->inputs);
    for (int i = 0; i < 3; i++) {
        moebit_tensor old = moebit_tensor_named(judge, result->inputs, operands[i]);
        moebit_tensor fresh = moebit_new_tensor(judge, &judge->pool, old);
        uint64_t signs = UINT64_C(0x80)
                         << (8 * moebit_most((int64_t)moebit_dtype_size(old.dtype) - 1, 0));
        signs |= old.dtype == MOEBIT_DTYPE_U8 ? 8 : 0;
        for (int64_t at = 0; fresh.data && at < moebit_count_elements(&old); at++)
            moebit_element_put(&fresh, at, moebit_element_bits(&old, at) & ~signs);
        moebit_put_tensor(judge, absolute.inputs, operands[i], fresh);
    }
    moebit_recomputation run;
    if (moebit_recompute(&absolute, &(moebit_hypothesis){.numerics = *numerics}, &run))
        result->magnitudes = moebit_widened(judge, &judge->pool, run.values).data;
    moebit_recomputation_release(&run);
    moebit_file_close(absolute.inputs);
}

/* Codes that were stored without their scales, or the reverse, are completed with the computed
 * ones. */
static void complete(moebit_stage_walk *walk, const char *const *names)
{
    const moebit_stored_results *loaded = &walk->loaded;
    bool any = false;
    for (const char *const *name = names; *name; name++)
        any |= moebit_file_find(loaded->stored, *name) != NULL;
    for (const char *const *name = names; any && *name; name++)
        if (!moebit_file_find(loaded->stored, *name))
            moebit_put_tensor(walk->judge, loaded->stored, *name,
                              moebit_tensor_named(walk->judge, loaded->computed, *name));
}

static bool prepare(moebit_stage_walk *walk, moebit_stage_result *result)
{
    moebit_judge_state *judge = walk->judge;
    result->judge = judge;
    result->file = walk->loaded.stored;
    if (walk->loaded.permuted & MOEBIT_BIT(result->last))
        result->row_map = walk->loaded.row_map;
    result->actual = moebit_result_values(result, result->file, &judge->pool);
    if (!result->actual.data || moebit_count_elements(&result->actual) == 0)
        return false;
    result->cols = result->actual.rank > 1 ? moebit_tensor_cols(&result->actual) : 1;
    result->rows = moebit_count_elements(&result->actual) / result->cols;
    result->tokens = judge->layer ? walk->loaded.tokens : result->rows;
    result->focus = moebit_pool_take(judge, &judge->pool, result->tokens, sizeof(bool));
    result->dtype = moebit_tensor_named(judge, result->file, result->name).dtype;
    if (result->last == MOEBIT_STEP_FINALIZE) {
        result->dtype = narrowest_type(result->dtype, &result->actual);
        moebit_put_key(judge, result->inputs, MOEBIT_OUT_DTYPE_KEY,
                       moebit_choice_name("dtype", (int)result->dtype));
    }
    bool dot = !judge->layer && result->last == MOEBIT_STEP_GEMM1;
    if (dot && result->dtype == MOEBIT_DTYPE_F32)
        measure_magnitudes(result, &walk->numerics);
    /* Strict sums may fit BF16 and still be held to every bit. */
    bool narrows = dot ? !moebit_is_promised_strict(result)
                       : result->last == MOEBIT_STEP_ROUTE || result->last == MOEBIT_STEP_OTHER;
    if (narrows && moebit_count_elements(&result->actual) > 1)
        result->dtype = narrowest_type(result->dtype, &result->actual);
    if (result->dtype == MOEBIT_DTYPE_BF16)
        result->magnitudes = NULL;
    return moebit_judge_ok(judge);
}

/* Whether a cause makes a result wrong that is within the limits. */
static bool convinces(const moebit_stage_result *result, const moebit_assessment *assessment,
                      const moebit_cause *cause, uint32_t traits)
{
    if (traits & (MOEBIT_FAULT_CONCLUSIVE | MOEBIT_FAULT_INCONCLUSIVE))
        return traits & MOEBIT_FAULT_CONCLUSIVE;
    double sum = 0;
    int64_t moved = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        sum += assessment->row_errors[row].distance;
        moved += assessment->row_errors[row].distance > 0;
    }
    if ((assessment->flips > 0 && assessment->flips < BEYOND_CHANCE) ||
        ((traits & MOEBIT_FAULT_FLIPS_CODES) && 4 * moved < result->rows))
        return false;
    return cause->reproduces && cause->distance <= CONVINCING * sum / (double)result->rows;
}

/* Another function, such as GELU by erf for GELU by tanh, may differ by less than a rounding. */
static bool hints_at_a_function(moebit_stage_result *result, const moebit_assessment *assessment)
{
    if (assessment->worst == 0 || !result->judge->layer || result->first > MOEBIT_STEP_ACTIVATION ||
        result->last < MOEBIT_STEP_ACTIVATION)
        return false;
    moebit_focus_on(result, assessment->row_errors);
    double limit = CONVINCING * moebit_score_of(result, &assessment->nearest).distance;
    moebit_screen screen;
    moebit_screen_open(&screen, result, &(moebit_hypothesis){.numerics = assessment->named});
    bool hints = false;
    for (moebit_hypothesis other = {assessment->named, moebit_function_faults};
         other.model->id && !hints; other.model++)
        hints = other.model->steps == MOEBIT_AT(ACTIVATION) &&
                moebit_screen_try(&screen, &other, CONVINCING).promising &&
                moebit_score_of(result, &other).distance < limit;
    moebit_screen_close(&screen);
    result->focused = false;
    return hints;
}

/* A result within the limits is still wrong if a fault explains it far better than any variant. */
static void seek_causes(moebit_stage_walk *walk, moebit_stage_result *result,
                        moebit_assessment *assessment)
{
    bool wrong = assessment->verdict == MOEBIT_VERDICT_WRONG;
    bool doubted =
        assessment->verdict == MOEBIT_VERDICT_UNDECIDED || assessment->suspect ||
        (walk->exact_required && (assessment->worst > 0 || result->last == MOEBIT_STEP_FINALIZE));
    if ((walk->decisive && walk->decisive->verdict == MOEBIT_VERDICT_WRONG) ||
        (wrong ? walk->judge->options.no_causes
               : !doubted && !hints_at_a_function(result, assessment)))
        return;
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    uint32_t traits = 0;
    int count = moebit_find_causes(result, assessment, walk->exact_required, causes, &traits);
    if (count > 0 && convinces(result, assessment, &causes[0], traits))
        assessment->verdict = MOEBIT_VERDICT_WRONG;
    if (assessment->verdict >= MOEBIT_VERDICT_UNDECIDED && !walk->judge->options.no_causes) {
        memcpy(walk->causes, causes, (size_t)count * sizeof *causes);
        walk->cause_count = count;
    }
}

/* A quantizer's blocks decide, since a row's distance overlooks the small ones. */
static moebit_finding *adopt_review(moebit_stage_walk *walk, moebit_stage_result *result,
                                    moebit_assessment *assessment, const moebit_review *review)
{
    bool same = assessment->worst == 0 && review->wrong_rows == 0;
    if (!same) {
        assessment->verdict = review->wrong_rows ? MOEBIT_VERDICT_WRONG : MOEBIT_VERDICT_CONSISTENT;
        assessment->named = review->numerics;
        assessment->wrong = review->wrong;
        assessment->wrong_rows = review->wrong_rows;
    }
    if (review->cause_count > 0 && !walk->judge->options.no_causes) {
        memcpy(walk->causes, review->causes, sizeof review->causes);
        walk->cause_count = review->cause_count;
    } else if (review->wrong_rows > 0) {
        seek_causes(walk, result, assessment);
    }
    moebit_finding *finding = moebit_describe(result, assessment);
    if (finding && !same)
        finding->detail = review->detail;
    return finding;
}

/* False if the result was not stored. */
static bool judge_result(moebit_stage_walk *walk, moebit_stage_result result)
{
    if (!prepare(walk, &result))
        return false;
    if (walk->staged)
        moebit_narrow_kernels(walk, &result);
    moebit_assessment assessment = {.stated = walk->numerics};
    moebit_assess(&result, &assessment);
    moebit_review review;
    bool reviewed = moebit_review_quantizer(&result, &walk->numerics, &review);
    if (!reviewed && moebit_judge_ok(walk->judge))
        seek_causes(walk, &result, &assessment);
    const moebit_finding *finding = reviewed ? adopt_review(walk, &result, &assessment, &review)
                                             : moebit_describe(&result, &assessment);
    if (!moebit_judge_ok(walk->judge))
        return false;
    walk->findings[walk->finding_count++] = finding;
    bool passed = walk->decisive && walk->decisive->verdict == MOEBIT_VERDICT_CONSISTENT &&
                  finding->verdict == MOEBIT_VERDICT_CONSISTENT;
    if (!walk->decisive || finding->verdict > walk->decisive->verdict ||
        (passed && finding->worst >= walk->decisive->worst))
        walk->decisive = finding;
    if (finding->verdict != MOEBIT_VERDICT_WRONG)
        walk->numerics = assessment.named;
    return true;
}

/* Later stages follow the stored routing. Weights that were not stored are computed for those ids.
 */
static void adopt_routing(moebit_stage_walk *walk)
{
    moebit_judge_state *judge = walk->judge;
    const moebit_stored_results *loaded = &walk->loaded;
    moebit_stage_result routing = {judge, loaded->inputs, loaded->stored, "out.topk_ids",
                                   .tokens = loaded->tokens};
    moebit_recomputation run;
    bool done = moebit_recompute(&routing, &(moebit_hypothesis){.numerics = walk->numerics}, &run);
    if (done && !moebit_file_find(loaded->stored, "out.topk_weights")) {
        moebit_tensor actual = moebit_tensor_named(judge, loaded->stored, "out.topk_ids");
        moebit_tensor ids = moebit_tensor_named(judge, run.results, "out.topk_ids");
        moebit_tensor expected = moebit_tensor_named(judge, run.results, "out.topk_weights");
        moebit_tensor weights = moebit_widened(judge, &judge->pool, expected);
        int64_t slots = moebit_tensor_cols(&ids);
        for (int64_t at = 0; weights.data && at < loaded->tokens * slots; at++)
            for (int64_t other = at - at % slots; other < at - at % slots + slots; other++)
                if (moebit_element_value(&ids, other) == moebit_element_value(&actual, at))
                    ((float *)weights.data)[at] = ((float *)expected.data)[other];
        moebit_put_tensor(judge, loaded->stored, "out.topk_weights", weights);
    }
    moebit_recomputation_release(&run);
    moebit_feed(judge, loaded->inputs, loaded->stored, MOEBIT_STEP_ROUTE);
}

/* GEMM2's rows are read as BF16, however they were stored. */
static void narrow_rows(moebit_judge_state *judge, moebit_file *inputs)
{
    moebit_tensor rows = moebit_tensor_named(judge, inputs, "gemm2"), narrow = rows;
    narrow.dtype = MOEBIT_DTYPE_BF16;
    narrow = moebit_new_tensor(judge, &judge->pool, narrow);
    for (int64_t i = 0; narrow.data && i < moebit_count_elements(&rows); i++)
        moebit_element_put(&narrow, i, moebit_bf16_encode((float)moebit_element_value(&rows, i)));
    moebit_put_tensor(judge, inputs, "gemm2", narrow);
}

static void judge_step(moebit_stage_walk *walk, moebit_stage_result result)
{
    for (const char *const *name = moebit_step_results(result.last); *name; name++) {
        result.name = *name;
        judge_result(walk, result);
    }
}

/* A kernel shows in the last result that was stored, and the stages then start from its preset. */
static void identify_kernel(moebit_stage_walk *walk)
{
    const moebit_stored_results *loaded = &walk->loaded;
    moebit_stage_result last = {.inputs = loaded->inputs};
    for (moebit_judge_step step = MOEBIT_STEP_ROUTE; step <= MOEBIT_STEP_FINALIZE; step++)
        for (const char *const *name = moebit_step_results(step); *name; name++)
            if (moebit_file_find(loaded->stored, *name) && !strstr(*name, "_scale")) {
                walk->staged = last.name != NULL;
                last.name = *name;
                last.last = step;
            }
    if (last.name && prepare(walk, &last))
        moebit_identify(walk, &last);
}

static void judge_layer(moebit_stage_walk *walk)
{
    moebit_judge_state *judge = walk->judge;
    const moebit_stored_results *loaded = &walk->loaded;
    moebit_stage_result result = {.inputs = loaded->inputs, .source = "inputs"};
    for (moebit_judge_step step = MOEBIT_STEP_QUANTIZE; step < MOEBIT_STEP_FINALIZE; step++)
        complete(walk, moebit_step_results(step));
    identify_kernel(walk);
    judge_step(walk, result);
    if (moebit_judge_ok(judge) && moebit_file_find(loaded->stored, "out.topk_ids")) {
        adopt_routing(walk);
        result.first = MOEBIT_STEP_QUANTIZE;
        result.source = "topk_ids";
    }
    moebit_order_gemm1(judge, loaded, &walk->numerics);
    moebit_stage_result whole = result;
    whole.inputs = moebit_alias(judge, loaded->inputs);
    result.inputs = moebit_alias(judge, loaded->inputs);
    for (result.last = MOEBIT_STEP_QUANTIZE;
         moebit_judge_ok(judge) && result.last < MOEBIT_STEP_FINALIZE; result.last++) {
        result.name = moebit_step_results(result.last)[0];
        if (!judge_result(walk, result))
            continue;
        moebit_feed(judge, result.inputs, loaded->stored, result.last);
        if (result.last == MOEBIT_STEP_GEMM2)
            narrow_rows(judge, result.inputs);
        result.first = result.last + 1;
        result.source = moebit_bare_name(result.name);
        /* Stored codes of x settle its ties. */
        if (result.last == MOEBIT_STEP_QUANTIZE) {
            moebit_feed(judge, whole.inputs, loaded->stored, result.last);
            whole.first = result.first;
            whole.source = result.source;
        }
    }
    /* The sum of ranks that round their parts to FP8 is made from the inputs only. */
    if (result.first <= MOEBIT_STEP_GEMM1 || !judge->split ||
        !moebit_flag_key(judge->split, "fp8_combine", false))
        judge_step(walk, result);
    /* Stages that each pass may still not fit together, as when no stage applies the weights. */
    whole.last = MOEBIT_STEP_FINALIZE;
    if (result.first > whole.first && result.first > MOEBIT_STEP_QUANTIZE && walk->decisive &&
        walk->decisive->verdict != MOEBIT_VERDICT_WRONG)
        judge_step(walk, whole);
    moebit_file_close(result.inputs);
    moebit_file_close(whole.inputs);
}

void moebit_judge_stages(moebit_stage_walk *walk)
{
    static const struct {
        const char *operation;
        moebit_judge_step step;
        const char *results[4];
        const char *together[4]; /* codes and their scales */
    } plans[] = {
        {"route", MOEBIT_STEP_ROUTE, {"out.topk_ids", "out.topk_weights"}, {0}},
        {"quantize",
         MOEBIT_STEP_QUANTIZE,
         {"out.x", "out.global_scale", "out.global_decode_scale"},
         {"out.x", "out.x_scale", "out.token_scale"}},
        {"dot", MOEBIT_STEP_GEMM1, {"out.d"}, {0}},
        {"finalize", MOEBIT_STEP_FINALIZE, {"out.y", "out.residual", "out.norm"}, {0}},
        {"norm", MOEBIT_STEP_NORM, {"out.residual", "out.y"}, {"out.y", "out.y_scale"}},
        {"dequantize", MOEBIT_STEP_OTHER, {"out.y"}, {0}},
    };
    if (walk->judge->layer)
        judge_layer(walk);
    for (size_t i = 0; i < sizeof plans / sizeof *plans; i++) {
        if (strcmp(plans[i].operation, walk->judge->operation->name) != 0)
            continue;
        complete(walk, plans[i].together);
        for (const char *const *name = plans[i].results; *name; name++)
            judge_result(walk, (moebit_stage_result){.inputs = walk->loaded.inputs,
                                                     .name = *name,
                                                     .source = "inputs",
                                                     .first = plans[i].step,
                                                     .last = plans[i].step});
    }
}
