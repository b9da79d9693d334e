/* Where in the intermediate an error comes from. A column of w2 takes a share of 1 / H of any error
 * by chance, and far more if its channel is wrong. */
#include "validate/judge/flips/flips.h"

#include <inttypes.h>

#define MOST_OF_IT 0.6
#define WIDEST_RUN 128
#define LEAST_COLS 64 /* with fewer, chance takes too much */

typedef struct place {
    int64_t slot; /* or -1 for all */
    int64_t first, count;
    double share;
} place;

/* `shares` is [slots, channels]. */
static place best_run(const float *shares, int64_t slots, int64_t channels, int64_t count)
{
    place best = {0};
    for (int64_t first = 0; first < channels; first += count) {
        place all = {-1, first, moebit_least(count, channels - first), 0}, one = all;
        for (int64_t slot = 0; slot < slots; slot++) {
            double share = 0;
            for (int64_t i = first; i < first + all.count; i++)
                share += shares[slot * channels + i];
            all.share += share;
            if (share > one.share)
                one.slot = slot, one.share = share;
        }
        /* All channels of all experts are no place. */
        place found = count >= channels || one.share > (1 + MOST_OF_IT) / 2 * all.share ? one : all;
        best = found.share > best.share ? found : best;
    }
    return best;
}

/* Neighbouring columns of w2 overlap, so an error in all channels gives half of them a large share
 * too. A run is a place only if the other channels have little. */
static bool stands_out(const float *shares, int64_t slots, int64_t channels, place found)
{
    double whole = 0;
    for (int64_t i = 0; i < slots * channels; i++)
        whole += found.slot < 0 || i / channels == found.slot ? shares[i] : 0;
    return found.share > MOST_OF_IT && found.share > (1 + MOST_OF_IT) / 2 * whole;
}

static void say(const moebit_trace *trace, int64_t route, place found, char *text, size_t size)
{
    moebit_judge_state *judge = trace->result.judge;
    int64_t slots = trace->routes / trace->result.tokens, token = route / slots;
    moebit_tensor ids = moebit_tensor_named(judge, trace->inputs[MOEBIT_STEP_GEMM2], "topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids), slot = route % slots + found.slot;
    moebit_append(text, size, "most of the error of token %" PRId64 " comes from ", token);
    if (found.count == 1)
        moebit_append(text, size, "channel %" PRId64 " of ", found.first);
    else if (found.count < trace->channels)
        moebit_append(text, size, "channels %" PRId64 "-%" PRId64 " of ", found.first,
                      found.first + found.count - 1);
    if (found.slot < 0)
        moebit_append(text, size, "its experts");
    else if (slot >= top_k)
        moebit_append(text, size, "shared expert %" PRId64, slot - top_k);
    else
        moebit_append(text, size, "expert %.0f", moebit_element_value(&ids, token * top_k + slot));
}

void moebit_locate(moebit_down *down, int64_t row, const float *error, char *text, size_t size)
{
    const moebit_trace *trace = down->trace;
    int64_t slots = trace->routes / trace->result.rows, channels = trace->channels;
    moebit_pool pool = {0};
    float *shares = moebit_pool_take(trace->result.judge, &pool, slots * channels, sizeof(float));
    double total = moebit_dot_floats(error, error, down->cols);
    for (int64_t slot = 0; shares && down->cols >= LEAST_COLS && slot < slots; slot++) {
        float *along = shares + slot * channels;
        if (moebit_down_read(down, row * slots + slot) == 0)
            continue;
        for (int64_t col = 0; col < down->cols; col++)
            for (int64_t i = 0; i < channels; i++)
                along[i] += down->matrix[col * channels + i] * error[col];
        for (int64_t i = 0; i < channels; i++)
            along[i] =
                down->sizes[i] > 0
                    ? (float)(pow(along[i], 2) / down->sizes[i] / total - 1 / (double)down->cols)
                    : 0;
    }
    for (int64_t count = 1; shares; count = count == 1 ? 16 : 2 * count) {
        bool last = count > WIDEST_RUN || 2 * count > channels;
        place found = best_run(shares, slots, channels, last ? channels : count);
        /* One expert is no news if there is no other. */
        bool says = stands_out(shares, slots, channels, found) && !(last && slots == 1);
        if (says)
            say(trace, row * slots, found, text, size);
        if (says || last)
            break;
    }
    moebit_pool_release(&pool);
}
