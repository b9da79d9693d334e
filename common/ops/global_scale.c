#include "common/ops/global_scale.h"

#include <stdlib.h>

#define NEGLIGIBLE 0.01 /* of the norm: a tenth of what rounding to E2M1 loses anyway */
#define BLOCKS_AT_A_TIME (1 << 20)
#define LARGEST_SCALE_BYTE 0x7E

typedef struct survey {
    const moebit_tensor *x;
    float *fitting;
} survey;

struct totals {
    double flushed, whole; /* sums of the squares of the blocks' maxima */
    float amax;
};

bool moebit_expect_global_scale(moebit_context *context, const char *name,
                                const moebit_tensor *scale)
{
    if (!moebit_present(scale) || context->backend.device_memory)
        return true;
    const float value = *(const float *)scale->data;
    return value > 0 || moebit_invalid(context, "%s (%g) must be positive", name, value);
}

bool moebit_await_values(moebit_context *context)
{
    moebit_wait(context);
    if (context->status != MOEBIT_INVALID)
        return moebit_ok(context);
    context->status = MOEBIT_OK; /* the backend cannot know the mend */
    return moebit_invalid(context, "in a CUDA graph nvfp4 needs a global_scale, such as 1");
}

bool moebit_scales_are_in_range(moebit_context *context, const moebit_tensor *scale)
{
    const moebit_view copy = moebit_fetch(context, scale);
    const int64_t cols = moebit_tensor_cols(scale);
    uint8_t outside = 0;
    for (int64_t row = 0; copy.data && moebit_ok(context) && row < moebit_tensor_rows(scale);
         row++) {
        const uint8_t *bytes = (const uint8_t *)copy.data + row * copy.stride;
        for (int64_t col = 0; col < cols; col++)
            outside |= (uint8_t)(bytes[col] - 2) >= LARGEST_SCALE_BYTE - 2;
    }
    free(copy.data);
    return !outside;
}

static void add_maxima(moebit_context *context, const moebit_tensor *maxima, struct totals *totals)
{
    const moebit_view copy = moebit_fetch(context, maxima);
    const int64_t count = copy.data && moebit_ok(context) ? moebit_elements(maxima) : 0;
    for (int64_t i = 0; i < count; i++) {
        const float amax = ((const float *)copy.data)[i];
        if (!isfinite(amax))
            continue;
        totals->whole += (double)amax * amax;
        totals->flushed +=
            amax < MOEBIT_E2M1_MAX * MOEBIT_LEAST_BLOCK_SCALE ? (double)amax * amax : 0;
        totals->amax = amax > totals->amax ? amax : totals->amax;
    }
    free(copy.data);
}

float moebit_fitting_global_scale_step(moebit_context *context, const moebit_tensor *x)
{
    struct totals totals = {0};
    const int64_t rows = moebit_tensor_rows(x), cols = moebit_tensor_cols(x);
    const int64_t block = moebit_format_block(MOEBIT_FORMAT_NVFP4), blocks = cols / block;
    const int64_t step =
        moebit_least(moebit_ceil_div(BLOCKS_AT_A_TIME, moebit_most(blocks, 1)), rows);
    float *maxima = moebit_take(context, step * blocks, sizeof *maxima);
    for (int64_t first = 0; first < rows && moebit_running(context); first += step) {
        const moebit_tensor part = moebit_slice(x, first, moebit_least(step, rows - first));
        const moebit_amax_job job = {
            .rows = part.shape[0],
            .cols = blocks,
            .width = block,
            .source = {.x = moebit_view_of(&part), .cols = cols, .routes_per_row = 1},
            .amax = maxima};
        MOEBIT_RUN(context, amax, &job);
        const moebit_tensor found = moebit_tensor_2d(maxima, MOEBIT_DTYPE_F32, job.rows, blocks);
        add_maxima(context, &found, &totals);
    }
    if (totals.flushed <= NEGLIGIBLE * NEGLIGIBLE * totals.whole &&
        totals.amax <= MOEBIT_NVFP4_RANGE)
        return 1;
    return fminf(MOEBIT_NVFP4_RANGE / totals.amax, 0x1p126f);
}

static void compose(moebit_context *context, const void *opaque)
{
    const survey *plan = opaque;
    *plan->fitting = moebit_fitting_global_scale_step(context, plan->x);
}

float moebit_fitting_global_scale(moebit_context *context, const moebit_tensor *x)
{
    float fitting = 1;
    moebit_execute(context, compose, &(survey){x, &fitting});
    return fitting;
}
