#include "validate/judge/claim.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OWN_ROUNDING 0x1p-6 /* of an element: a few BF16 roundings */

moebit_format moebit_result_format(const moebit_claim *claim)
{
    bool quantized = claim->last == MOEBIT_STEP_QUANTIZE || claim->last == MOEBIT_STEP_REQUANTIZE ||
                     (claim->last == MOEBIT_STEP_NORM && strcmp(claim->name, "out.y") == 0);
    if (!quantized || strstr(claim->name, "scale"))
        return MOEBIT_FORMAT_NONE;
    return moebit_choice_key(claim->inputs, claim->inquiry->layer ? "act_format" : "format",
                             "format", MOEBIT_FORMAT_NONE);
}

moebit_blocks moebit_result_blocks(const moebit_claim *claim, const moebit_file *results)
{
    int layout = moebit_choice_key(claim->inputs, "scale_layout", "scale_layout", 0);
    return moebit_blocks_named(claim->inquiry, results, claim->name, moebit_result_format(claim),
                               claim->inquiry->layer ? MOEBIT_SCALE_LAYOUT_LINEAR : layout);
}

static void sort_by_id(int32_t *ids, float *values, int64_t slots)
{
    for (int64_t i = 1; i < slots; i++)
        for (int64_t j = i; j > 0 && ids[j] < ids[j - 1]; j--) {
            int32_t id = ids[j];
            float value = values[j];
            ids[j] = ids[j - 1], values[j] = values[j - 1];
            ids[j - 1] = id, values[j - 1] = value;
        }
}

static moebit_tensor route_values(const moebit_claim *claim, const moebit_file *results,
                                  moebit_pool *pool)
{
    moebit_inquiry *inquiry = claim->inquiry;
    moebit_tensor ids =
        moebit_widened(inquiry, pool, moebit_tensor_named(inquiry, results, "out.topk_ids"));
    moebit_tensor values =
        moebit_widened(inquiry, pool, moebit_tensor_named(inquiry, results, claim->name));
    if (!values.data || !ids.data || !moebit_file_find(claim->stored, "out.topk_ids"))
        return values;
    for (int64_t i = 0; values.dtype == MOEBIT_DTYPE_I32 && i < moebit_count_elements(&ids); i++)
        memcpy((float *)values.data + i, &(float){(float)((int32_t *)ids.data)[i]}, sizeof(float));
    values.dtype = MOEBIT_DTYPE_F32;
    int64_t slots = moebit_tensor_cols(&ids);
    for (int64_t at = 0; at < moebit_count_elements(&ids); at += slots)
        sort_by_id((int32_t *)ids.data + at, (float *)values.data + at, slots);
    return values;
}

moebit_tensor moebit_claim_values(const moebit_claim *claim, const moebit_file *results,
                                  moebit_pool *pool)
{
    moebit_inquiry *inquiry = claim->inquiry;
    if (!moebit_inquiry_ok(inquiry) || !moebit_file_find(results, claim->name))
        return (moebit_tensor){0};
    if (claim->last == MOEBIT_STEP_ROUTE)
        return route_values(claim, results, pool);
    if (moebit_result_format(claim) == MOEBIT_FORMAT_NONE)
        return moebit_widened(inquiry, pool, moebit_tensor_named(inquiry, results, claim->name));
    moebit_blocks blocks = moebit_result_blocks(claim, results);
    return moebit_decoded(inquiry, pool, &blocks);
}

moebit_gap moebit_row_gap(const moebit_claim *claim, const float *ours, const float *theirs,
                          int64_t row)
{
    double error = 0, our_size = 0, their_size = 0, basis = 0, product = 0, peak = 0;
    int64_t unmatched = 0;
    for (int64_t at = row * claim->cols; at < (row + 1) * claim->cols; at++) {
        double a = ours[at], b = theirs[at];
        if (!isfinite(a) || !isfinite(b)) {
            unmatched += !isfinite(a) != !isfinite(b);
            continue;
        }
        error += (a - b) * (a - b);
        our_size += a * a;
        their_size += b * b;
        product += a * b;
        double beyond = fabs(a - b) - OWN_ROUNDING * fabs(a);
        peak = beyond > peak ? beyond : peak;
        if (claim->magnitudes && isfinite(claim->magnitudes[at]))
            basis += (double)claim->magnitudes[at] * claim->magnitudes[at];
    }
    basis = fmax(basis, fmax(our_size, their_size));
    double rms = sqrt(basis / (double)claim->cols);
    moebit_gap gap = {.slope = our_size > 0 ? (float)(product / our_size) : 1, .rms = (float)rms};
    if (our_size > 0 && their_size > 0)
        gap.octaves = (float)fabs(log2(their_size / our_size)) / 2;
    if (error > 0) {
        gap.distance = moebit_is_index(claim->dtype) ? 1 : (float)sqrt(error / basis);
        gap.peak = (float)(peak / rms);
    }
    gap.nonfinite = unmatched > 0;
    if (unmatched)
        gap.distance = 1 + (float)unmatched / (float)claim->cols;
    return gap;
}

const char *moebit_row_unit(const moebit_claim *claim)
{
    return !claim->inquiry->layer ? "row" : claim->rows == claim->tokens ? "token" : "route";
}

bool moebit_stored_zeros(const moebit_claim *claim, int64_t first, int64_t end)
{
    for (int64_t at = first * claim->cols; at < end * claim->cols; at++)
        if (((const float *)claim->theirs.data)[at] != 0)
            return false;
    return true;
}

int64_t moebit_worst_row(const moebit_claim *claim, const moebit_gap *gaps)
{
    int64_t worst = 0;
    for (int64_t row = 1; row < claim->rows; row++)
        worst = gaps[row].distance > gaps[worst].distance ? row : worst;
    return worst;
}

static int by_value(const void *a, const void *b)
{
    float left = *(const float *)a, right = *(const float *)b;
    return (left > right) - (left < right);
}

float moebit_median(float *values, int64_t count)
{
    if (count == 0)
        return 0;
    qsort(values, (size_t)count, sizeof *values, by_value);
    return values[(count - 1) / 2];
}
