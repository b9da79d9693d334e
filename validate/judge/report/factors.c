/* A wrong output that is still a sum of the right experts' contributions. Its GEMMs are then right,
 * and what the factors have in common points at the routing weights or at a scale. */
#include "validate/judge/assessment.h"
#include "validate/judge/faults/faults.h"

#include <inttypes.h>
#include <stdio.h>

#define MOST_LEFT 0.25    /* of a token's squared error */
#define NOISE_LIMIT 3     /* times a typical row's */
#define LEAST_FITTED 0.75 /* of the wrong tokens */
#define LEAST_ALIKE 0.95  /* of the squared errors */
#define LEAST_UNLIKE 0.3  /* likewise */
#define LEAST_GAIN 0.05
#define MOST_SPREAD 0.05 /* of the factors that count as one, over their size */
#define SMALL_SIZE 0.01  /* squared */
#define LEAST_SIZE 1e-3  /* squared; a route below it in both results is fitted to noise */
#define LISTED 4
#define ONE_FACTOR "one factor"

typedef enum grouping {
    ALL_ROUTES,
    BY_TOKEN,
    BY_EXPERT,
} grouping;

typedef struct factors {
    const moebit_stage_result *result;
    const int32_t *ids;
    int64_t slots, routes;
    double *gains; /* by route: its factor, less 1 */
    double *sizes; /* by route: its contribution's share of the squared row */
} factors;

static double squared(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return sum;
}

/* Whether no more than noise is left. */
static bool fit_token(const factors *found, const moebit_assessment *assessment,
                      const moebit_tensor *contributions, int64_t token, float *error)
{
    int64_t cols = found->result->cols;
    const float *expected = (const float *)assessment->expected.data + token * cols;
    const float *actual = (const float *)found->result->actual.data + token * cols;
    double *gains = found->gains + token * found->slots;
    for (int64_t col = 0; col < cols; col++)
        error[col] = actual[col] - expected[col];
    double before = squared(error, cols), size = squared(expected, cols);
    /* A result that is far too small would drown in the roundings of the right one. */
    bool small = squared(actual, cols) < SMALL_SIZE * size;
    if (small)
        memcpy(error, actual, (size_t)cols * sizeof *error);
    if (!isfinite(before) || size == 0 ||
        !moebit_fit_contributions(contributions, token, error, gains))
        return false;
    for (int64_t slot = 0; slot < found->slots; slot++)
        gains[slot] -= small;
    for (int64_t slot = 0; slot < found->slots; slot++)
        found->sizes[token * found->slots + slot] =
            squared((const float *)contributions->data +
                        (slot * contributions->shape[1] + token) * cols,
                    cols) /
            size;
    double left = squared(error, cols);
    return left <= MOST_LEFT * before &&
           left <= pow(NOISE_LIMIT * assessment->noise, 2) * squared(actual, cols);
}

/* Sums over the routes, each by its size. */
typedef struct variation {
    double gains, factors; /* squared */
    double within;         /* of the gains, around their group's mean */
    int64_t routes, groups;
} variation;

static variation variation_of(const factors *found, grouping by, moebit_pool *pool)
{
    moebit_judge_state *judge = found->result->judge;
    int64_t count =
        moebit_most(found->result->tokens, moebit_expert_count(judge, found->result->inputs));
    double(*sums)[2] = moebit_pool_take(judge, pool, count, sizeof *sums);
    variation all = {0};
    for (int64_t route = 0; sums && route < found->routes; route++) {
        int64_t group = by == BY_EXPERT  ? found->ids[route]
                        : by == BY_TOKEN ? route / found->slots
                                         : 0;
        if (!(found->sizes[route] > 0) || group < 0 || group >= count)
            continue;
        sums[group][0] += found->sizes[route];
        sums[group][1] += found->sizes[route] * found->gains[route];
        all.gains += found->sizes[route] * pow(found->gains[route], 2);
        all.factors += found->sizes[route] * pow(1 + found->gains[route], 2);
        all.routes++;
    }
    all.within = all.gains;
    for (int64_t group = 0; sums && group < count; group++)
        if (sums[group][0] > 0) {
            all.within -= pow(sums[group][1], 2) / sums[group][0];
            all.groups++;
        }
    return all;
}

/* Groups of one route would say nothing. */
static bool are_alike(variation all)
{
    return all.routes >= 2 * all.groups && all.within <= (1 - LEAST_ALIKE) * all.gains &&
           all.within <= MOST_SPREAD * MOST_SPREAD * all.factors;
}

/* A scale gives an expert about one factor in every token, and a weight does not. */
static bool are_unlike(variation all)
{
    const double repeated = (double)(all.routes - all.groups) / (double)all.routes;
    return repeated > 0 && all.within > LEAST_UNLIKE * repeated * all.gains;
}

static const char *kind_of(const factors *found, moebit_pool *pool)
{
    if (are_alike(variation_of(found, ALL_ROUTES, pool)))
        return ONE_FACTOR;
    if (are_alike(variation_of(found, BY_TOKEN, pool)))
        return "a factor for each token";
    const variation by_expert = variation_of(found, BY_EXPERT, pool);
    return are_alike(by_expert)    ? "a factor for each expert"
           : are_unlike(by_expert) ? "other weights"
                                   : "their sizes";
}

static bool is_negligible(const factors *found, int64_t route)
{
    return found->sizes[route] * fmax(1, pow(1 + found->gains[route], 2)) < LEAST_SIZE;
}

static void say_token(const factors *found, int64_t token, char *text, size_t size)
{
    int listed = 0;
    double largest = 0;
    for (int64_t route = token * found->slots; route < (token + 1) * found->slots; route++)
        largest = fmax(largest, is_negligible(found, route) ? 0 : fabs(1 + found->gains[route]));
    for (int64_t route = token * found->slots; route < (token + 1) * found->slots; route++) {
        if (is_negligible(found, route) || fabs(found->gains[route]) < LEAST_GAIN ||
            listed++ > LISTED)
            continue;
        if (listed == 1)
            moebit_append(text, size, " (token %" PRId64 ":", token);
        if (listed > LISTED)
            moebit_append(text, size, ", ...");
        else
            moebit_append(
                text, size, "%s expert %" PRId32 " times %.3g", listed > 1 ? "," : "",
                found->ids[route],
                fabs(1 + found->gains[route]) < LEAST_GAIN * largest ? 0 : 1 + found->gains[route]);
    }
    if (listed)
        moebit_append(text, size, ")");
}

void moebit_find_factors(const moebit_stage_result *result, moebit_assessment *assessment,
                         const moebit_tensor *contributions, const int32_t *ids)
{
    moebit_pool pool = {0};
    factors found = {result, ids, contributions->shape[0],
                     .routes = contributions->shape[0] * result->tokens};
    found.gains = moebit_pool_take(result->judge, &pool, found.routes, sizeof(double));
    found.sizes = moebit_pool_take(result->judge, &pool, found.routes, sizeof(double));
    float *error = moebit_pool_take(result->judge, &pool, result->cols, sizeof *error);
    int64_t wrong = 0, fitted = 0;
    for (int64_t token = 0; error && token < result->tokens; token++) {
        bool fits = fit_token(&found, assessment, contributions, token, error);
        bool counts = assessment->wrong[token] && !moebit_stored_zeros(result, token, token + 1);
        wrong += counts;
        fitted += counts && fits;
    }
    if (fitted > 0 && (double)fitted >= LEAST_FITTED * (double)wrong) {
        const char *kind = kind_of(&found, &pool);
        snprintf(assessment->pattern, sizeof assessment->pattern,
                 "the experts' terms are right but for %s", kind);
        if (strcmp(kind, ONE_FACTOR) != 0)
            say_token(&found, moebit_worst_row(result, assessment->row_errors), assessment->pattern,
                      sizeof assessment->pattern);
    }
    moebit_pool_release(&pool);
}
