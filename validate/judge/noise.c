/* The noise of a result whose flipped codes are not explained. It is measured: the computation is
 * disturbed by about two BF16 roundings, and a row's slack is the furthest that this moves it. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"

#include "validate/generate/data_kinds.h"
#include "validate/generate/random.h"

/* Multiples of the slack. */
#define ROW_LIMIT 1.5f
#define PEAK_LIMIT 2.5f
#define TYPICAL 0.35f /* for a kernel with a few roundings more or less */
#define PEAK_FLOORS 6 /* the largest of many rounding errors, against their RMS */
#define SPREAD_PEAK 6 /* likewise, of noise that no column has to itself */

#define UNDERFLOWED 0x1p-26f /* a distance */

/* Multiplies the step's input by 1 + parameter, or by 1 +- parameter at random. */
static bool disturb(moebit_recomputation *run)
{
    moebit_judge_step step = run->step;
    bool scattered = step != MOEBIT_STEP_REQUANTIZE;
    const char *name = step == MOEBIT_STEP_ACTIVATION   ? "gemm1"
                       : step == MOEBIT_STEP_REQUANTIZE ? "activation"
                                                        : "x";
    moebit_tensor values = moebit_edit_wide(run, name);
    moebit_random random = {0};
    float size = run->hypothesis.model->parameter;
    for (int64_t i = 0; values.data && i < moebit_count_elements(&values); i++)
        ((float *)values.data)[i] *=
            1 + (scattered && moebit_random_one_in(&random, 2) ? -size : size);
    return true;
}

#define PROBE(step, size)                                                \
    {                                                                    \
        .steps = MOEBIT_AT(step), .before = disturb, .parameter = (size) \
    }
static const moebit_fault_model perturbations[] = {
    PROBE(ACTIVATION, 0x1p-8f),  PROBE(ACTIVATION, -0x1p-8f), PROBE(REQUANTIZE, 0x1p-7f),
    PROBE(REQUANTIZE, -0x1p-7f), PROBE(NORM, 0x1p-7f),        PROBE(NORM, -0x1p-7f),
    PROBE(QUANTIZE, 0x1p-9f),    PROBE(QUANTIZE, -0x1p-9f),
};

static bool probe_applies(const moebit_stage_result *result, const moebit_fault_model *perturbation)
{
    if (perturbation->steps == MOEBIT_AT(NORM))
        return result->last == MOEBIT_STEP_NORM &&
               moebit_result_format(result) != MOEBIT_FORMAT_NONE;
    /* Other tokens are given, but latent ones are computed. */
    if (perturbation->steps == MOEBIT_AT(QUANTIZE) &&
        !moebit_file_find(result->inputs, "latent_w13"))
        return false;
    /* Even without a quantizer behind it, since out.gemm1 may be narrower than what the kernel
     * used. */
    return result->judge->layer && perturbation->steps <= MOEBIT_BIT(result->last) &&
           perturbation->steps >= MOEBIT_BIT(result->first);
}

bool moebit_is_lone_quantizer(const moebit_stage_result *result)
{
    return result->last == MOEBIT_STEP_QUANTIZE &&
           moebit_result_format(result) != MOEBIT_FORMAT_NONE;
}

typedef struct prober {
    const moebit_stage_result *result;
    const float *expected;
    moebit_row_error *slack; /* by row */
    float *low, *high;       /* by element, for a lone quantizer: what either side of a tie gives */
} prober;

static void run_probe(const prober *with, const moebit_hypothesis *perturbation)
{
    const moebit_stage_result *result = with->result;
    moebit_recomputation run;
    const float *moved = moebit_recompute(result, perturbation, &run) ? run.values.data : NULL;
    for (int64_t i = 0; moved && with->low && i < result->rows * result->cols; i++) {
        with->low[i] = fminf(with->low[i], moved[i]);
        with->high[i] = fmaxf(with->high[i], moved[i]);
    }
    for (int64_t row = 0; moved && !with->low && row < result->rows; row++) {
        moebit_row_error row_error = moebit_measure_row(result, with->expected, moved, row);
        with->slack[row].distance = fmaxf(with->slack[row].distance, row_error.distance);
        with->slack[row].peak = fmaxf(with->slack[row].peak, row_error.peak);
    }
    moebit_recomputation_release(&run);
}

static void perturb(const prober with, const moebit_hypothesis *nearest)
{
    const moebit_stage_result *result = with.result;
    moebit_hypothesis perturbation = *nearest;
    for (size_t i = 0; i < sizeof perturbations / sizeof *perturbations; i++) {
        perturbation.model = &perturbations[i];
        if (probe_applies(result, perturbation.model))
            run_probe(&with, &perturbation);
    }
    bool quantizes = result->first <= MOEBIT_STEP_QUANTIZE && result->last >= MOEBIT_STEP_QUANTIZE;
    /* Codes are held to the perturbations one by one, so there every mixture counts. */
    for (int i = 0; quantizes && i < (result->last == MOEBIT_STEP_QUANTIZE ? 4 : 2); i++) {
        perturbation.model = &moebit_tie_probes[i];
        run_probe(&with, &perturbation);
    }
    /* A narrow accumulator has as much noise in any other order of the sum. */
    if (!result->judge->layer && result->last == MOEBIT_STEP_GEMM1) {
        perturbation = *nearest;
        perturbation.numerics.accumulate = MOEBIT_ACCUMULATE_SM90;
        run_probe(&with, &perturbation);
        perturbation.numerics.accumulate = MOEBIT_ACCUMULATE_EXACT;
        run_probe(&with, &perturbation);
    }
    /* The orders of an atomic sum differ most where its terms cancel. A layer's rows that were
     * stored fix whether the sum is atomic. */
    bool free_sum = !result->judge->layer || result->first < MOEBIT_STEP_FINALIZE;
    for (int order = 1; result->last == MOEBIT_STEP_FINALIZE && order <= 3; order++) {
        perturbation = *nearest;
        perturbation.numerics.combine =
            free_sum ? MOEBIT_COMBINE_ATOMIC : perturbation.numerics.combine;
        perturbation.numerics.atomic_order = order;
        run_probe(&with, &perturbation);
    }
}

void moebit_measure_slack(const moebit_stage_result *result, moebit_assessment *assessment,
                          float floor)
{
    moebit_judge_state *judge = result->judge;
    prober with = {result, .expected = assessment->expected.data};
    with.slack = moebit_pool_take(judge, &judge->pool, result->rows, sizeof(moebit_row_error));
    if (moebit_is_lone_quantizer(result)) {
        with.low = assessment->explained.data;
        with.high = moebit_widened(judge, &judge->pool, assessment->expected).data;
    }
    if (moebit_judge_ok(judge) && assessment->worst > 0 && !assessment->strict)
        perturb(with, &assessment->nearest);
    if (!moebit_judge_ok(judge))
        return;
    const float *actual = result->actual.data;
    for (int64_t i = 0; with.low && i < result->rows * result->cols; i++)
        with.low[i] = fminf(fmaxf(actual[i], with.low[i]), with.high[i]);
    int64_t peaked = 0;
    for (int64_t row = 0; row < result->rows; row++) {
        moebit_row_error slack = with.slack[row];
        assessment->left[row] = moebit_measure_row(result, assessment->explained.data, actual, row);
        assessment->allowances[row] = (moebit_allowance){
            .distance = floor + ROW_LIMIT * slack.distance,
            .lumps = slack.distance,
            .flipped = TYPICAL * slack.distance,
            .peaked = assessment->left[row].peak > PEAK_FLOORS * floor + PEAK_LIMIT * slack.peak};
        assessment->allowances[row].excess =
            assessment->left[row].distance > 0
                ? assessment->left[row].distance / assessment->allowances[row].distance
                : 0;
        peaked += slack.peak > SPREAD_PEAK * slack.distance;
    }
    assessment->spread = 4 * peaked <= result->rows;
}

bool moebit_lean_nearest(const moebit_stage_result *result, moebit_assessment *assessment)
{
    double least = moebit_score_of(result, &assessment->nearest).root;
    bool moved = false;
    for (int i = 0; i < 2; i++) {
        moebit_hypothesis leaning = {assessment->stated, &moebit_tie_probes[i]};
        double root = moebit_find_nearest(result, &leaning, true).root;
        if (root < least) {
            least = root;
            assessment->nearest.numerics = leaning.numerics;
            moved = true;
        }
    }
    return moved;
}

bool moebit_is_promised_strict(const moebit_stage_result *result)
{
    const char *kind = moebit_file_get(result->inputs, MOEBIT_INPUTS_KEY);
    if (!kind || strcmp(kind, "strict") != 0)
        return false;
    if (!result->judge->layer)
        return strcmp(result->name, "out.d") == 0 && result->dtype == MOEBIT_DTYPE_F32;
    return strcmp(result->name, "out.y") == 0 && result->first <= MOEBIT_STEP_QUANTIZE &&
           result->dtype == MOEBIT_DTYPE_BF16;
}

/* The key outlives an edit of the inputs, so it is believed only if two variants that round in
 * unlike places agree on every value. */
void moebit_hold_to_strict(const moebit_stage_result *result, moebit_assessment *assessment)
{
    if (!moebit_is_promised_strict(result))
        return;
    moebit_hypothesis fine = assessment->nearest, coarse = fine;
    fine.numerics.accumulate = MOEBIT_ACCUMULATE_EXACT;
    fine.numerics.gemm1_out = MOEBIT_GEMM1_OUT_FP32;
    fine.numerics.intermediate = MOEBIT_PRECISION_F32;
    fine.numerics.sigmoid = MOEBIT_SIGMOID_EXACT;
    coarse.numerics.accumulate = MOEBIT_ACCUMULATE_SM90;
    coarse.numerics.gemm1_out = MOEBIT_GEMM1_OUT_BF16;
    coarse.numerics.intermediate = coarse.numerics.weights_type = MOEBIT_PRECISION_BF16;
    coarse.numerics.sigmoid = MOEBIT_SIGMOID_TANH_APPROX;
    /* A case may state slices in BF16, and still have inputs that were made to expose them. */
    if (moebit_numerics_in_force(&result->judge->stated, "stream_k_sum") == MOEBIT_PRECISION_BF16) {
        fine.numerics.stream_k_sum = MOEBIT_PRECISION_F32;
        coarse.numerics.stream_k_sum = MOEBIT_PRECISION_BF16;
        coarse.numerics.stream_k1 = coarse.numerics.stream_k2 = MOEBIT_STREAM_K_64;
    }
    moebit_recomputation first, second;
    bool strict = moebit_recompute(result, &fine, &first);
    strict = moebit_recompute(result, &coarse, &second) && strict;
    for (int64_t row = 0; strict && row < result->rows; row++)
        strict =
            moebit_measure_row(result, first.values.data, second.values.data, row).distance == 0;
    /* Marlin's NVFP4 sums carry a factor of 2^-119, so a tiny one is rounded as a subnormal. */
    float least =
        result->judge->layer && moebit_preset_suits(result, MOEBIT_PRESET_MARLIN) ? UNDERFLOWED : 0;
    for (int64_t row = 0; strict && row < result->rows; row++)
        assessment->wrong[row] |= assessment->row_errors[row].distance > least;
    assessment->strict = strict;
    moebit_recomputation_release(&first);
    moebit_recomputation_release(&second);
}
