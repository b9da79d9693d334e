#include "validate/judge/hearing.h"

#include "common/numerics/formats.h"

#define FLIPPED 0.01f  /* a distance that takes a flipped code */
#define CONVINCING 0.5 /* of the nearest variant's distance is left by a fault, at most */

/* An F32 tensor may only hold what a BF16 one did. */
static moebit_dtype narrowest_type(moebit_dtype dtype, const moebit_tensor *values)
{
    for (int64_t i = 0; dtype == MOEBIT_DTYPE_F32 && i < moebit_count_elements(values); i++)
        if (moebit_bits(((const float *)values->data)[i]) & 0xffff)
            return dtype;
    return dtype == MOEBIT_DTYPE_F32 ? MOEBIT_DTYPE_BF16 : dtype;
}

/* The error of a sum in fp32 follows the sizes of its terms, however much they cancel. */
static void measure_magnitudes(moebit_claim *claim, const moebit_numerics *numerics)
{
    static const char *const operands[] = {"a", "b", "c"};
    moebit_inquiry *inquiry = claim->inquiry;
    moebit_claim absolute = *claim;
    absolute.inputs = moebit_alias(inquiry, claim->inputs);
    for (int i = 0; i < 3; i++) {
        moebit_tensor old = moebit_tensor_named(inquiry, claim->inputs, operands[i]);
        moebit_tensor fresh = moebit_new_tensor(inquiry, &inquiry->pool, old);
        uint64_t signs = UINT64_C(0x80)
                         << (8 * moebit_most((int64_t)moebit_dtype_size(old.dtype) - 1, 0));
        signs |= old.dtype == MOEBIT_DTYPE_U8 ? 8 : 0;
        for (int64_t at = 0; fresh.data && at < moebit_count_elements(&old); at++)
            moebit_element_put(&fresh, at, moebit_element_bits(&old, at) & ~signs);
        moebit_put_tensor(inquiry, absolute.inputs, operands[i], fresh);
    }
    moebit_trial trial;
    if (moebit_try(&absolute, &(moebit_hypothesis){.numerics = *numerics}, &trial))
        claim->magnitudes = moebit_widened(inquiry, &inquiry->pool, trial.values).data;
    moebit_trial_release(&trial);
    moebit_file_close(absolute.inputs);
}

/* Codes that were stored without their scales, or the reverse, are completed with ours. */
static void complete(moebit_hearing *hearing, const char *const *names)
{
    const moebit_dumps *dumps = &hearing->dumps;
    bool any = false;
    for (const char *const *name = names; *name; name++)
        any |= moebit_file_find(dumps->stored, *name) != NULL;
    for (const char *const *name = names; any && *name; name++)
        if (!moebit_file_find(dumps->stored, *name))
            moebit_put_tensor(hearing->inquiry, dumps->stored, *name,
                              moebit_tensor_named(hearing->inquiry, dumps->computed, *name));
}

static bool prepare(moebit_hearing *hearing, moebit_claim *claim)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    claim->inquiry = inquiry;
    claim->stored = hearing->dumps.stored;
    if (hearing->dumps.permuted & MOEBIT_BIT(claim->last))
        claim->row_map = hearing->dumps.row_map;
    claim->theirs = moebit_claim_values(claim, claim->stored, &inquiry->pool);
    if (!claim->theirs.data || moebit_count_elements(&claim->theirs) == 0)
        return false;
    claim->cols = claim->theirs.rank > 1 ? moebit_tensor_cols(&claim->theirs) : 1;
    claim->rows = moebit_count_elements(&claim->theirs) / claim->cols;
    claim->tokens = inquiry->layer ? hearing->dumps.tokens : claim->rows;
    claim->focus = moebit_pool_take(inquiry, &inquiry->pool, claim->tokens, sizeof(bool));
    claim->dtype = moebit_tensor_named(inquiry, claim->stored, claim->name).dtype;
    if (claim->last == MOEBIT_STEP_FINALIZE) {
        claim->dtype = narrowest_type(claim->dtype, &claim->theirs);
        moebit_put_key(inquiry, claim->inputs, MOEBIT_OUT_DTYPE_KEY,
                       moebit_choice_name("dtype", (int)claim->dtype));
    }
    if (!inquiry->layer && claim->last == MOEBIT_STEP_GEMM1 && claim->dtype == MOEBIT_DTYPE_F32)
        measure_magnitudes(claim, &hearing->numerics);
    return moebit_inquiry_ok(inquiry);
}

/* Whether a cause makes a result wrong that is within the limits. */
static bool convinces(const moebit_claim *claim, const moebit_assessment *assessment,
                      const moebit_cause *cause)
{
    double sum = 0;
    int64_t noisy = 0;
    for (int64_t row = 0; row < claim->rows; row++) {
        sum += assessment->gaps[row].distance;
        noisy += assessment->gaps[row].distance > FLIPPED;
    }
    if (strcmp(cause->id, "D4") == 0)
        return true;
    /* Ties that go away from zero may be the last bit of a reciprocal, FP16 that does not overflow
     * is finer than BF16, and any fault of a quantizer may flip the same rare codes by chance. */
    if (strcmp(cause->id, "Q2") == 0 || strcmp(cause->id, "G3") == 0 ||
        (cause->id[0] == 'Q' && 4 * noisy < claim->rows))
        return false;
    return cause->reproduces && cause->distance <= CONVINCING * sum / (double)claim->rows;
}

/* A result within the limits is still wrong if a fault explains it far better than any variant. */
static void seek_causes(moebit_hearing *hearing, moebit_claim *claim, moebit_assessment *assessment)
{
    bool wrong = assessment->verdict == MOEBIT_VERDICT_WRONG;
    bool doubted =
        assessment->verdict == MOEBIT_VERDICT_UNDECIDED || assessment->suspect ||
        (hearing->condemned && (assessment->worst > 0 || claim->last == MOEBIT_STEP_FINALIZE));
    if ((hearing->decisive && hearing->decisive->verdict == MOEBIT_VERDICT_WRONG) ||
        (wrong ? hearing->inquiry->options.no_causes : !doubted))
        return;
    moebit_cause causes[MOEBIT_MAX_CAUSES];
    int count = moebit_find_causes(claim, assessment, hearing->condemned, causes);
    if (count > 0 && convinces(claim, assessment, &causes[0]))
        assessment->verdict = MOEBIT_VERDICT_WRONG;
    if (assessment->verdict >= MOEBIT_VERDICT_UNDECIDED && !hearing->inquiry->options.no_causes) {
        memcpy(hearing->causes, causes, (size_t)count * sizeof *causes);
        hearing->cause_count = count;
    }
}

/* False if the result was not stored. */
static bool hear_claim(moebit_hearing *hearing, moebit_claim claim)
{
    if (!prepare(hearing, &claim))
        return false;
    moebit_assessment assessment = {.stated = hearing->numerics};
    moebit_assess(&claim, &assessment);
    if (moebit_inquiry_ok(hearing->inquiry))
        seek_causes(hearing, &claim, &assessment);
    const moebit_finding *finding = moebit_describe(&claim, &assessment);
    if (!moebit_inquiry_ok(hearing->inquiry))
        return false;
    hearing->findings[hearing->finding_count++] = finding;
    bool passed = hearing->decisive && hearing->decisive->verdict == MOEBIT_VERDICT_CONSISTENT;
    if (!hearing->decisive || finding->verdict > hearing->decisive->verdict ||
        (passed && finding->worst >= hearing->decisive->worst))
        hearing->decisive = finding;
    if (finding->verdict != MOEBIT_VERDICT_WRONG)
        hearing->numerics = assessment.nearest.numerics;
    return true;
}

/* Later stages follow the stored routing. Weights that were not stored are ours for those ids. */
static void adopt_routing(moebit_hearing *hearing)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    const moebit_dumps *dumps = &hearing->dumps;
    moebit_claim routing = {inquiry, dumps->inputs, dumps->stored, "out.topk_ids",
                            .tokens = dumps->tokens};
    moebit_trial trial;
    bool done = moebit_try(&routing, &(moebit_hypothesis){.numerics = hearing->numerics}, &trial);
    if (done && !moebit_file_find(dumps->stored, "out.topk_weights")) {
        moebit_tensor theirs = moebit_tensor_named(inquiry, dumps->stored, "out.topk_ids");
        moebit_tensor ids = moebit_tensor_named(inquiry, trial.results, "out.topk_ids");
        moebit_tensor ours = moebit_tensor_named(inquiry, trial.results, "out.topk_weights");
        moebit_tensor weights = moebit_widened(inquiry, &inquiry->pool, ours);
        int64_t slots = moebit_tensor_cols(&ids);
        for (int64_t at = 0; weights.data && at < dumps->tokens * slots; at++)
            for (int64_t other = at - at % slots; other < at - at % slots + slots; other++)
                if (moebit_element_value(&ids, other) == moebit_element_value(&theirs, at))
                    ((float *)weights.data)[at] = ((float *)ours.data)[other];
        moebit_put_tensor(inquiry, dumps->stored, "out.topk_weights", weights);
    }
    moebit_trial_release(&trial);
    moebit_feed(inquiry, dumps->inputs, dumps->stored, MOEBIT_STEP_ROUTE);
}

/* GEMM2's rows are read as BF16, however they were stored. */
static void narrow_rows(moebit_inquiry *inquiry, moebit_file *inputs)
{
    moebit_tensor rows = moebit_tensor_named(inquiry, inputs, "gemm2"), narrow = rows;
    narrow.dtype = MOEBIT_DTYPE_BF16;
    narrow = moebit_new_tensor(inquiry, &inquiry->pool, narrow);
    for (int64_t i = 0; narrow.data && i < moebit_count_elements(&rows); i++)
        moebit_element_put(&narrow, i, moebit_bf16_encode((float)moebit_element_value(&rows, i)));
    moebit_put_tensor(inquiry, inputs, "gemm2", narrow);
}

static void hear_step(moebit_hearing *hearing, moebit_claim claim)
{
    for (const char *const *name = moebit_step_results(claim.last); *name; name++) {
        claim.name = *name;
        hear_claim(hearing, claim);
    }
}

static void hear_layer(moebit_hearing *hearing)
{
    moebit_inquiry *inquiry = hearing->inquiry;
    const moebit_dumps *dumps = &hearing->dumps;
    moebit_claim claim = {.inputs = dumps->inputs, .source = "inputs"};
    hear_step(hearing, claim);
    if (moebit_inquiry_ok(inquiry) && moebit_file_find(dumps->stored, "out.topk_ids")) {
        adopt_routing(hearing);
        claim.first = MOEBIT_STEP_QUANTIZE;
        claim.source = "topk_ids";
    }
    for (moebit_step step = MOEBIT_STEP_QUANTIZE; step < MOEBIT_STEP_FINALIZE; step++)
        complete(hearing, moebit_step_results(step));
    moebit_order_gemm1(inquiry, dumps, &hearing->numerics);
    moebit_claim whole = claim;
    claim.inputs = moebit_alias(inquiry, dumps->inputs);
    for (claim.last = MOEBIT_STEP_QUANTIZE;
         moebit_inquiry_ok(inquiry) && claim.last < MOEBIT_STEP_FINALIZE; claim.last++) {
        claim.name = moebit_step_results(claim.last)[0];
        if (!hear_claim(hearing, claim))
            continue;
        moebit_feed(inquiry, claim.inputs, dumps->stored, claim.last);
        if (claim.last == MOEBIT_STEP_GEMM2)
            narrow_rows(inquiry, claim.inputs);
        claim.first = claim.last + 1;
        claim.source = moebit_bare_name(claim.name);
    }
    /* The sum of ranks that round their parts to FP8 is made from the inputs only. */
    if (claim.first <= MOEBIT_STEP_GEMM1 || !inquiry->split ||
        !moebit_flag_key(inquiry->split, "fp8_combine", false))
        hear_step(hearing, claim);
    /* Stages that each pass may still not fit together, as when no stage applies the weights. */
    whole.last = MOEBIT_STEP_FINALIZE;
    if (claim.first > MOEBIT_STEP_QUANTIZE && hearing->decisive &&
        hearing->decisive->verdict != MOEBIT_VERDICT_WRONG)
        hear_step(hearing, whole);
    moebit_file_close(claim.inputs);
}

void moebit_hear(moebit_hearing *hearing)
{
    static const struct {
        const char *operation;
        moebit_step step;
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
    if (hearing->inquiry->layer)
        hear_layer(hearing);
    for (size_t i = 0; i < sizeof plans / sizeof *plans; i++) {
        if (strcmp(plans[i].operation, hearing->inquiry->operation->name) != 0)
            continue;
        complete(hearing, plans[i].together);
        for (const char *const *name = plans[i].results; *name; name++)
            hear_claim(hearing, (moebit_claim){.inputs = hearing->dumps.inputs,
                                               .name = *name,
                                               .source = "inputs",
                                               .first = plans[i].step,
                                               .last = plans[i].step});
    }
}
