/* A trial of a hypothesis on each token's heaviest route alone. It spares a large layer most
 * computations, since most hypotheses fail it. */
#ifndef MOEBIT_VALIDATE_JUDGE_SCREEN_H
#define MOEBIT_VALIDATE_JUDGE_SCREEN_H

#include "validate/judge/recompute.h"

typedef struct moebit_screen {
    moebit_stage_result routes;
    const float *wholes, *terms; /* the result, and those routes' part; NULL if there is no trial */
    moebit_pool pool;
} moebit_screen;

/* For the tokens in focus, against `base`. */
void moebit_screen_open(moebit_screen *screen, const moebit_stage_result *result,
                        const moebit_hypothesis *base);
void moebit_screen_close(moebit_screen *screen);

typedef struct moebit_trial {
    bool applies, changes;
    bool promising; /* some token could come within the limit, or the trial cannot tell */
    bool pays;      /* likewise, without any benefit of the doubt */
    bool costly;    /* the weights were prepared anew */
} moebit_trial;

/* `limit` is a multiple of the base's distance. */
moebit_trial moebit_screen_try(const moebit_screen *screen, const moebit_hypothesis *hypothesis,
                               double limit);

#endif
