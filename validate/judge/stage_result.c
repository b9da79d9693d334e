#include "validate/judge/stage_result.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OWN_ROUNDING 0x1p-6 /* of an element: a few BF16 roundings */

moebit_format moebit_result_format(const moebit_stage_result *result)
{
    bool quantized = result->last == MOEBIT_STEP_QUANTIZE ||
                     result->last == MOEBIT_STEP_REQUANTIZE ||
                     (result->last == MOEBIT_STEP_NORM && strcmp(result->name, "out.y") == 0);
    if (!quantized || strstr(result->name, "scale"))
        return MOEBIT_FORMAT_NONE;
    return moebit_choice_key(result->inputs, result->judge->layer ? "act_format" : "format",
                             "format", MOEBIT_FORMAT_NONE);
}

moebit_blocks moebit_result_blocks(const moebit_stage_result *result, const moebit_file *results)
{
    int layout = moebit_choice_key(result->inputs, "scale_layout", "scale_layout", 0);
    return moebit_blocks_named(result->judge, results, result->name, moebit_result_format(result),
                               result->judge->layer ? MOEBIT_SCALE_LAYOUT_LINEAR : layout);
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

static moebit_tensor route_values(const moebit_stage_result *result, const moebit_file *results,
                                  moebit_pool *pool)
{
    moebit_judge_state *judge = result->judge;
    moebit_tensor ids =
        moebit_widened(judge, pool, moebit_tensor_named(judge, results, "out.topk_ids"));
    moebit_tensor values =
        moebit_widened(judge, pool, moebit_tensor_named(judge, results, result->name));
    if (!values.data || !ids.data || !moebit_file_find(result->file, "out.topk_ids"))
        return values;
    for (int64_t i = 0; values.dtype == MOEBIT_DTYPE_I32 && i < moebit_count_elements(&ids); i++)
        memcpy((float *)values.data + i, &(float){(float)((int32_t *)ids.data)[i]}, sizeof(float));
    values.dtype = MOEBIT_DTYPE_F32;
    int64_t slots = moebit_tensor_cols(&ids);
    for (int64_t at = 0; at < moebit_count_elements(&ids); at += slots)
        sort_by_id((int32_t *)ids.data + at, (float *)values.data + at, slots);
    return values;
}

moebit_tensor moebit_result_values(const moebit_stage_result *result, const moebit_file *results,
                                   moebit_pool *pool)
{
    moebit_judge_state *judge = result->judge;
    if (!moebit_judge_ok(judge) || !moebit_file_find(results, result->name))
        return (moebit_tensor){0};
    if (result->last == MOEBIT_STEP_ROUTE)
        return route_values(result, results, pool);
    if (moebit_result_format(result) == MOEBIT_FORMAT_NONE)
        return moebit_widened(judge, pool, moebit_tensor_named(judge, results, result->name));
    moebit_blocks blocks = moebit_result_blocks(result, results);
    return moebit_decoded(judge, pool, &blocks);
}

moebit_row_error moebit_measure_row(const moebit_stage_result *result, const float *expected,
                                    const float *actual, int64_t row)
{
    double error = 0, our_size = 0, their_size = 0, basis = 0, product = 0, peak = 0;
    int64_t unmatched = 0;
    for (int64_t at = row * result->cols; at < (row + 1) * result->cols; at++) {
        double a = expected[at], b = actual[at];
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
        if (result->magnitudes && isfinite(result->magnitudes[at]))
            basis += (double)result->magnitudes[at] * result->magnitudes[at];
    }
    basis = fmax(basis, fmax(our_size, their_size));
    double rms = sqrt(basis / (double)result->cols);
    moebit_row_error row_error = {.slope = our_size > 0 ? (float)(product / our_size) : 1,
                                  .rms = (float)rms};
    if (our_size > 0 && their_size > 0)
        row_error.octaves = (float)fabs(log2(their_size / our_size)) / 2;
    if (error > 0) {
        row_error.distance = moebit_is_index(result->dtype) ? 1 : (float)sqrt(error / basis);
        row_error.peak = (float)(peak / rms);
    }
    row_error.nonfinite = unmatched > 0;
    if (unmatched)
        row_error.distance = 1 + (float)unmatched / (float)result->cols;
    return row_error;
}

const char *moebit_row_unit(const moebit_stage_result *result)
{
    return !result->judge->layer ? "row" : result->rows == result->tokens ? "token" : "route";
}

bool moebit_stored_zeros(const moebit_stage_result *result, int64_t first, int64_t end)
{
    for (int64_t at = first * result->cols; at < end * result->cols; at++)
        if (((const float *)result->actual.data)[at] != 0)
            return false;
    return true;
}

int64_t moebit_worst_row(const moebit_stage_result *result, const moebit_row_error *row_errors)
{
    int64_t worst = 0;
    for (int64_t row = 1; row < result->rows; row++)
        worst = row_errors[row].distance > row_errors[worst].distance ? row : worst;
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
