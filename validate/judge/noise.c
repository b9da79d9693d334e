/* Disturbances of the size by which correct kernels differ. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"

#include "validate/generate/data_kinds.h"
#include "validate/generate/random.h"

/* Multiplies the step's input by 1 + parameter, or by 1 +- parameter at random. */
static bool disturb(moebit_recomputation *run)
{
    moebit_judge_step step = run->step;
    bool scattered = step == MOEBIT_STEP_ACTIVATION || step == MOEBIT_STEP_NORM;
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
};

static bool probe_applies(const moebit_stage_result *result, const moebit_fault_model *perturbation)
{
    if (perturbation->steps == MOEBIT_AT(NORM))
        return result->last == MOEBIT_STEP_NORM &&
               moebit_result_format(result) != MOEBIT_FORMAT_NONE;
    /* Even without a quantizer behind it, since out.gemm1 may be narrower than what the kernel
     * used. */
    return result->judge->layer && perturbation->steps <= MOEBIT_BIT(result->last) &&
           perturbation->steps >= MOEBIT_BIT(result->first);
}

/* A kernel that rounds its decoded operands to 16 bits errs by a part of the whole row's size,
 * however small the sum. The parameter's two bits say which way gate and up move. */
static bool shift_sums(moebit_recomputation *run)
{
    moebit_tensor sums = moebit_edit_wide(run, "gemm1");
    int64_t cols = moebit_tensor_cols(&sums);
    int ways = (int)moebit_parameter_of(run);
    for (int64_t index = 0; sums.data && index < moebit_tensor_rows(&sums); index++) {
        float *row = (float *)sums.data + index * cols;
        double square = 0;
        for (int64_t col = 0; col < cols; col++)
            square += (double)row[col] * row[col] / (double)cols;
        for (int64_t col = 0; col < cols; col++) {
            float size = 0x1p-8f * (fabsf(row[col]) + (float)sqrt(square));
            row[col] += ways >> (2 * col >= cols) & 1 ? size : -size;
        }
    }
    return true;
}

typedef struct prober {
    const moebit_stage_result *result;
    moebit_perturbation_visitor visit;
    void *user;
} prober;

static void run_probe(const prober *with, const moebit_hypothesis *perturbation)
{
    moebit_recomputation run;
    if (moebit_recompute(with->result, perturbation, &run))
        with->visit(with->user, run.values.data,
                    perturbation->model && perturbation->model->steps == MOEBIT_AT(QUANTIZE));
    moebit_recomputation_release(&run);
}

void moebit_perturb(const moebit_stage_result *result, const moebit_hypothesis *nearest,
                    moebit_perturbation_visitor visit, void *user)
{
    const prober with = {result, visit, user};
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

void moebit_perturb_widely(const moebit_stage_result *result, const moebit_hypothesis *nearest,
                           moebit_perturbation_visitor visit, void *user)
{
    const prober with = {result, visit, user};
    moebit_fault_model shift = {.steps = MOEBIT_AT(ACTIVATION), .before = shift_sums};
    for (int ways = 0;
         ways < 4 && result->first <= MOEBIT_STEP_GEMM1 && probe_applies(result, &shift); ways++) {
        shift.parameter = (float)ways;
        run_probe(&with, &(moebit_hypothesis){nearest->numerics, &shift});
    }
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

static bool is_promised_strict(const moebit_stage_result *result)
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
    if (!is_promised_strict(result))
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
    moebit_recomputation first, second;
    bool strict = moebit_recompute(result, &fine, &first);
    strict = moebit_recompute(result, &coarse, &second) && strict;
    for (int64_t row = 0; strict && row < result->rows; row++)
        strict =
            moebit_measure_row(result, first.values.data, second.values.data, row).distance == 0;
    for (int64_t row = 0; strict && row < result->rows; row++)
        assessment->wrong[row] |= assessment->row_errors[row].distance > 0;
    assessment->strict = strict;
    moebit_recomputation_release(&first);
    moebit_recomputation_release(&second);
}
