#include "validate/judge/screen.h"

#include "validate/judge/assessment.h"

#include <math.h>

#define ADDITIVE 0.3       /* how far from once a token may hold its route's term */
#define LEAST_TERM 0.01    /* of the stored token's norm */
#define MOST_TERM 4.0      /* likewise */
#define CHANCE 3.0         /* standard errors */
#define LEAST_RETURN 0.667 /* of a change is found in the error, if it is to pay */

static double product(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static int64_t values_of_a_token(const moebit_stage_result *result)
{
    return result->rows / result->tokens * result->cols;
}

static const float *values_under(const moebit_stage_result *result, const moebit_hypothesis *base,
                                 moebit_pool *pool)
{
    moebit_recomputation run;
    const float *values = moebit_recompute(result, base, &run)
                              ? moebit_widened(result->judge, pool, run.values).data
                              : NULL;
    moebit_recomputation_release(&run);
    return values;
}

void moebit_screen_open(moebit_screen *screen, const moebit_stage_result *result,
                        const moebit_hypothesis *base)
{
    *screen = (moebit_screen){.routes = *result};
    /* A fault may spare some ranks. */
    if (!moebit_is_large(result) || result->judge->split)
        return;
    screen->routes.focused = true;
    for (int64_t token = 0; !result->focused && token < result->tokens; token++)
        screen->routes.focus[token] = true;
    screen->wholes = values_under(&screen->routes, base, &screen->pool);
    screen->routes.heaviest_only = true;
    const float *terms = screen->wholes ? values_under(&screen->routes, base, &screen->pool) : NULL;
    const int64_t count = values_of_a_token(result);
    for (int64_t token = 0, at = 0; terms && token < result->tokens; token++, at += count) {
        double held = product(screen->wholes + at, terms + at, count) /
                      product(terms + at, terms + at, count);
        if (screen->routes.focus[token] && !(fabs(held - 1) < ADDITIVE))
            return;
    }
    screen->terms = terms;
}

void moebit_screen_close(moebit_screen *screen)
{
    moebit_pool_release(&screen->pool);
    screen->terms = NULL;
}

/* Takes the token's other routes to change as this one does. */
static void weigh_token(const moebit_screen *screen, const float *values, int64_t token,
                        double limit, moebit_trial *trial)
{
    const int64_t count = values_of_a_token(&screen->routes), first = token * count;
    const float *actual = (const float *)screen->routes.actual.data + first;
    const float *whole = screen->wholes + first, *old = screen->terms + first;
    const float *term = values + first;
    double error = 0, change = 0, along = 0;
    for (int64_t i = 0; i < count; i++) {
        double off = (double)actual[i] - whole[i], moved = (double)term[i] - old[i];
        error += off * off;
        change += moved * moved;
        along += off * moved;
    }
    trial->changes |= change != 0;
    if (!isfinite(error))
        trial->promising = trial->pays = true;
    if (change == 0 || !isfinite(error + change))
        return;
    const double stored = product(actual, actual, count), ours = product(whole, whole, count);
    const double share = product(old, old, count) / ours;
    const double size = sqrt(product(term, term, count) / stored);
    if (size > MOST_TERM || size < LEAST_TERM * sqrt(share))
        return;
    trial->pays |= change - 2 * along < (limit * limit - 1) * share * error;
    along += CHANCE * sqrt(error * change / (double)count);
    /* Where h is saturated, no more than the size can be right. */
    trial->promising |=
        fabs(log2(stored / ours)) / 2 > MOEBIT_FAR_OCTAVES || along > LEAST_RETURN * change;
}

moebit_trial moebit_screen_try(const moebit_screen *screen, const moebit_hypothesis *hypothesis,
                               double limit)
{
    if (!screen->terms)
        return (moebit_trial){.applies = true, .changes = true, .promising = true, .pays = true};
    moebit_recomputation run;
    moebit_trial trial = {.applies = moebit_recompute(&screen->routes, hypothesis, &run)};
    trial.costly = run.prepared_anew;
    for (int64_t token = 0; trial.applies && token < screen->routes.tokens; token++)
        if (screen->routes.focus[token]) {
            trial.promising |= run.unpredicted[token];
            weigh_token(screen, run.values.data, token, limit, &trial);
        }
    moebit_recomputation_release(&run);
    return trial;
}
