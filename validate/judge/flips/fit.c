/* Finding the flips that a row's error holds. There may be more doubts than columns, but each has
 * only a few values, of which one is far likelier than the rest. So each is drawn in turn given all
 * the others (Gibbs sampling), with the error that is left as the noise. Large flips are settled
 * first, the noise falls, and smaller ones come into view. */
#include "validate/judge/flips/flips.h"

#include "validate/generate/random.h"

#include <math.h>

#define LANES 32
#define MOST_SWEEPS 60
#define PATIENCE 4       /* sweeps without progress */
#define PROGRESS 0.97f   /* of the squared error */
#define COLS_FOR_EACH 24 /* of a block's doubts, for their directions to be nearly orthogonal */
#define LEAST_VARIANCE 1e-12f

float moebit_dot_floats(const float *a, const float *b, int64_t count)
{
    float lanes[LANES] = {0}, sum = 0;
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        for (int i = 0; i < LANES; i++)
            lanes[i] += a[at + i] * b[at + i];
    for (; at < count; at++)
        sum += a[at] * b[at];
    for (int i = 0; i < LANES; i++)
        sum += lanes[i];
    return sum;
}

typedef struct sampler {
    float *error;
    int64_t cols;
    float variance; /* of a column's noise */
    bool greedy;
    moebit_random random;
    bool stale; /* the error has changed since its variance was taken */
} sampler;

/* The index of the least energy, or a draw by their Boltzmann weights. */
static int draw(sampler *state, const float *energies, int count)
{
    int best = 0;
    float least = INFINITY;
    for (int i = 0; i < count; i++) {
        if (!isfinite(energies[i]))
            continue;
        float luck = state->greedy
                         ? 0
                         : logf(-logf(moebit_random_uniform(&state->random) + 0x1p-25f) + 0x1p-25f);
        if (energies[i] + luck < least)
            least = energies[i] + luck, best = i;
    }
    return best;
}

/* The projection of the error on the doubt's direction, had it made no change. */
static float projection(const sampler *state, const moebit_doubt *doubt)
{
    return moebit_dot_floats(doubt->direction, state->error, state->cols) +
           doubt->change * doubt->size;
}

/* Gives the least of them. */
static float energies_of(const sampler *state, const moebit_doubt *doubt, int scale, float along,
                         float *energies)
{
    float least = INFINITY;
    for (int code = 0; code < MOEBIT_CODES; code++) {
        float change = doubt->changes[scale][code], cost = doubt->costs[scale][code];
        energies[code] = isfinite(cost)
                             ? cost + change * (change * doubt->size / 2 - along) / state->variance
                             : INFINITY;
        least = fminf(least, energies[code]);
    }
    return least;
}

static bool make_choice(sampler *state, moebit_doubt *doubt, float change, float cost)
{
    doubt->cost = cost;
    float step = change - doubt->change, *error = state->error;
    if (step == 0)
        return false;
    for (int64_t col = 0; col < state->cols; col++)
        error[col] -= step * doubt->direction[col];
    doubt->change = change;
    state->stale = true;
    return true;
}

static bool choose_code(sampler *state, moebit_doubt *doubt, int scale, float along)
{
    float energies[MOEBIT_CODES];
    energies_of(state, doubt, scale, along, energies);
    int code = draw(state, energies, MOEBIT_CODES);
    return make_choice(state, doubt, doubt->changes[scale][code], doubt->costs[scale][code]);
}

static float block_energy(const sampler *state, const moebit_doubt *block, int scale)
{
    float energy = block->scale_costs[scale] +
                   moebit_dot_floats(state->error, state->error, state->cols) / 2 / state->variance;
    for (int32_t i = 0; i < block->group; i++)
        energy += block[i].cost;
    return energy;
}

/* Moves all of a block's elements at once, to the codes that `along` suggests or else to the
 * nearest ones. The move is taken back if it does not pay. */
static void try_scale(sampler *state, moebit_doubt *block, int scale, const float *along)
{
    float changes[MOEBIT_MOST_SHARING], costs[MOEBIT_MOST_SHARING];
    const int32_t count = block->group;
    float energies[2] = {block_energy(state, block, block->scale)};
    for (int32_t i = 0; i < count; i++) {
        changes[i] = block[i].change, costs[i] = block[i].cost;
        if (along)
            choose_code(state, &block[i], scale, along[i]);
        else
            make_choice(state, &block[i], block[i].changes[scale][0], 0);
    }
    for (int32_t i = 0; i < count; i++)
        choose_code(state, &block[i], scale, projection(state, &block[i]));
    energies[1] = block_energy(state, block, scale);
    if (draw(state, energies, 2))
        block->scale = scale;
    for (int32_t i = 0; block->scale != scale && i < count; i++)
        make_choice(state, &block[i], changes[i], costs[i]);
}

/* Where a block's directions are nearly orthogonal, their projections propose its scale. Otherwise
 * many elements would mend the same error, so each step of an fp32 scale is tried. */
static void choose_block(sampler *state, moebit_doubt *block)
{
    float along[MOEBIT_MOST_SHARING], energies[MOEBIT_BLOCK_SCALES], unused[MOEBIT_CODES];
    const int32_t count = block->group;
    int scales = 1;
    while (scales < MOEBIT_BLOCK_SCALES && isfinite(block->scale_costs[scales]))
        scales++;
    const bool crowded =
        scales > 1 + MOEBIT_OTHER_SCALES && (int64_t)count * COLS_FOR_EACH > state->cols;
    for (int scale = 0; crowded && scale < scales; scale++)
        if (scale != block->scale)
            try_scale(state, block, scale, NULL);
    for (int32_t i = 0; i < count; i++)
        along[i] = projection(state, &block[i]);
    for (int scale = 0; scale < scales; scale++) {
        energies[scale] = block->scale_costs[scale];
        for (int32_t i = 0; i < count; i++)
            energies[scale] += energies_of(state, &block[i], scale, along[i], unused);
    }
    const int scale = scales > 1 ? draw(state, energies, scales) : 0;
    if (scale != block->scale) {
        try_scale(state, block, scale, along);
        return;
    }
    bool stale = false;
    for (int32_t i = 0; i < count; i++)
        stale |=
            choose_code(state, &block[i], scale, stale ? projection(state, &block[i]) : along[i]);
}

static float sweep(sampler *state, moebit_doubt *doubts, int64_t count)
{
    for (int64_t at = 0; at < count; at += doubts[at].group) {
        if (state->stale)
            state->variance =
                LEAST_VARIANCE +
                moebit_dot_floats(state->error, state->error, state->cols) / (float)state->cols;
        state->stale = false;
        choose_block(state, &doubts[at]);
    }
    return moebit_dot_floats(state->error, state->error, state->cols);
}

void moebit_fit_doubts(moebit_doubt *doubts, int64_t count, float *error, int64_t cols)
{
    sampler state = {error, cols, .stale = true};
    float least = INFINITY;
    for (int round = 0, idle = 0; round < MOST_SWEEPS && idle < PATIENCE; round++) {
        float left = sweep(&state, doubts, count);
        idle = left < PROGRESS * least ? 0 : idle + 1;
        least = idle ? least : left;
    }
    state.greedy = true;
    sweep(&state, doubts, count);
}

static int nearest_choice(const moebit_doubt *doubt, int scale, float error)
{
    const float *changes = doubt->changes[scale];
    int best = 0;
    for (int code = 1; code < MOEBIT_CODES; code++)
        if (isfinite(doubt->costs[scale][code]) &&
            fabsf(error - changes[code]) < fabsf(error - changes[best]))
            best = code;
    return best;
}

void moebit_match_doubts(moebit_doubt *doubts, int64_t count, float *error)
{
    for (moebit_doubt *block = doubts; block < doubts + count; block += block->group) {
        double least = INFINITY;
        for (int scale = 0; scale < MOEBIT_BLOCK_SCALES && isfinite(block->scale_costs[scale]);
             scale++) {
            double left = 0;
            for (const moebit_doubt *at = block; at < block + block->group; at++) {
                float off = error[at->channel];
                left += pow(off - at->changes[scale][nearest_choice(at, scale, off)], 2);
            }
            if (left < least)
                least = left, block->scale = scale;
        }
        for (moebit_doubt *at = block; at < block + block->group; at++) {
            int code = nearest_choice(at, block->scale, error[at->channel]);
            at->cost = at->costs[block->scale][code];
            error[at->channel] -= at->change = at->changes[block->scale][code];
        }
    }
}
