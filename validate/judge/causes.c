/* Trying the catalogue's faults, and ranking those that bring the result nearer. */
#include "validate/judge/faults.h"

#define REFINED 3     /* the best, for which the numerics are searched again */
#define PROMISING 0.9 /* of the error is left, at most, before that */
#define EXPLAINS 0.7  /* and after it */
#define NEAR 0.1      /* a distance that other numerics may account for */
#define REPRODUCES 0.15
#define SAME_DISTANCE 0.98 /* an earlier row of the catalogue wins a tie */

/* Models that say what the result is come before those that fit it. */
static const moebit_model *const catalogue[] = {
    moebit_scale_faults,
    moebit_quantizer_faults,
    moebit_layout_faults,
    moebit_routing_faults,
    moebit_function_faults,
    moebit_gemm_faults,
    NULL,
};

typedef struct candidate {
    moebit_hypothesis hypothesis;
    double distance;
} candidate;

typedef struct ranking {
    candidate best[MOEBIT_MAX_CAUSES + 1]; /* one for each id */
    int count;
} ranking;

static void rank(ranking *list, candidate fresh)
{
    int at = 0;
    while (at < list->count &&
           strcmp(list->best[at].hypothesis.model->id, fresh.hypothesis.model->id) != 0)
        at++;
    if (at < list->count && !(fresh.distance < SAME_DISTANCE * list->best[at].distance))
        return;
    if (at == list->count && list->count < MOEBIT_MAX_CAUSES)
        list->count++;
    for (; at > 0 && fresh.distance < SAME_DISTANCE * list->best[at - 1].distance; at--)
        list->best[at] = list->best[at - 1];
    list->best[at] = fresh;
}

/* The first of the model's steps that the claim has, or MOEBIT_STEP_OTHER. */
static moebit_step first_step(const moebit_claim *claim, const moebit_model *model)
{
    for (moebit_step step = claim->first; step <= claim->last; step++)
        if (model->steps & MOEBIT_BIT(step))
            return step;
    return MOEBIT_STEP_OTHER;
}

static void try_models(const moebit_claim *claim, moebit_hypothesis hypothesis, bool costly,
                       double baseline, ranking *list)
{
    for (size_t i = 0; catalogue[i] && !(list->count && list->best[0].distance == 0); i++)
        for (hypothesis.model = catalogue[i]; hypothesis.model->id; hypothesis.model++) {
            if (hypothesis.model->costly != costly ||
                first_step(claim, hypothesis.model) == MOEBIT_STEP_OTHER)
                continue;
            double distance = moebit_score_of(claim, &hypothesis).distance;
            /* Two sources of noise hide each other, so a small error may not shrink at once. */
            if (distance < (costly ? 1 / PROMISING : PROMISING) * baseline)
                rank(list, (candidate){hypothesis, distance});
        }
}

static void refine(const moebit_claim *claim, bool costly, ranking *list)
{
    ranking refined = {0};
    for (int i = 0; i < list->count; i++) {
        candidate at = list->best[i];
        bool near = i == 0 || at.distance < fmin(NEAR, 2 * list->best[0].distance);
        if (i < REFINED && near && at.hypothesis.model->costly == costly) {
            double distance = moebit_find_nearest(claim, &at.hypothesis, true).distance;
            at = distance < at.distance ? (candidate){at.hypothesis, distance} : list->best[i];
        }
        rank(&refined, at);
    }
    *list = refined;
}

static bool reproduces(double distance, double baseline, const moebit_assessment *assessment)
{
    return distance <= REPRODUCES * baseline ||
           (distance <= assessment->noise && distance <= EXPLAINS * baseline);
}

int moebit_find_causes(moebit_claim *claim, const moebit_assessment *assessment,
                       moebit_cause causes[MOEBIT_MAX_CAUSES])
{
    claim->inquiry->task = "trying the catalogue's faults";
    claim->gaps = assessment->gaps;
    moebit_focus_on(claim, assessment->gaps);
    /* Beside a fault, the nearest variant is a matter of chance unless it explains much. */
    moebit_hypothesis start = {.numerics = assessment->stated};
    double baseline = moebit_score_of(claim, &assessment->nearest).distance;
    if (baseline < EXPLAINS * moebit_score_of(claim, &start).distance)
        start = assessment->nearest;

    ranking list = {0};
    for (int costly = 0; costly < 2; costly++) {
        if (list.count && reproduces(list.best[0].distance, baseline, assessment))
            break;
        try_models(claim, start, costly, baseline, &list);
        refine(claim, costly, &list);
    }
    int count = 0;
    for (; count < list.count && list.best[count].distance < EXPLAINS * baseline; count++) {
        const moebit_model *model = list.best[count].hypothesis.model;
        double distance = list.best[count].distance;
        causes[count] = (moebit_cause){model->id, moebit_step_name(first_step(claim, model)),
                                       model->description, distance,
                                       reproduces(distance, baseline, assessment)};
    }
    claim->focused = false;
    return count;
}
