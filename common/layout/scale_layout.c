/* The layouts of block scales, and how the stages read and write each. */
#include "common/layout/arrange.h"

bool moebit_scale_layout_applies(moebit_scale_layout layout, moebit_format format)
{
    return layout == MOEBIT_SCALE_LAYOUT_LINEAR ||
           moebit_format_describe(format)->scale_dtype == MOEBIT_DTYPE_U8 ||
           (moebit_scaling_of(format) == MOEBIT_SCALING_TILE && moebit_goes_by_columns(layout));
}

int64_t moebit_scale_rows(moebit_scale_layout layout, int64_t rows)
{
    return moebit_round_up(rows, moebit_describe_scale_layout(layout).row_multiple);
}

int64_t moebit_scale_cols(moebit_scale_layout layout, int64_t cols)
{
    return moebit_round_up(cols, moebit_describe_scale_layout(layout).col_multiple);
}

moebit_arrange_job moebit_scale_job_for(moebit_scale_layout layout, const moebit_tensor *linear,
                                        int64_t matrix_rows, void *arranged, bool inverse)
{
    moebit_arrange_job job = moebit_arrange_job_for((moebit_arrangement){.swizzle = layout}, linear,
                                                    matrix_rows, arranged, inverse);
    job.exponents = layout == MOEBIT_SCALE_LAYOUT_PACKED && linear->dtype == MOEBIT_DTYPE_F32;
    if (job.exponents)
        job.element_bytes = 1;
    return job;
}

static moebit_quantized with_linear_scratch(moebit_context *context, moebit_quantized matrix)
{
    matrix.scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    matrix.scale = (moebit_tensor){0};
    moebit_complete_quantized(context, &matrix);
    return matrix;
}

static void move_scales(moebit_context *context, const moebit_quantized *matrix,
                        const moebit_quantized *linear, bool inverse)
{
    const moebit_arrange_job job =
        moebit_scale_job_for(matrix->scale_layout, &linear->scale, moebit_block_scale_rows(matrix),
                             matrix->scale.data, inverse);
    MOEBIT_RUN(context, arrange, &job);
}

moebit_quantized moebit_readable_scales(moebit_context *context, const moebit_quantized *matrix)
{
    if (!moebit_goes_by_columns(matrix->scale_layout))
        return *matrix;
    const moebit_quantized linear = with_linear_scratch(context, *matrix);
    move_scales(context, matrix, &linear, true);
    return linear;
}

moebit_quantized moebit_open_scales(moebit_context *context, const moebit_quantized *matrix)
{
    if (moebit_goes_by_columns(matrix->scale_layout))
        return with_linear_scratch(context, *matrix);
    if (matrix->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR)
        moebit_fill(context, &matrix->scale, 0);
    return *matrix;
}

void moebit_close_scales(moebit_context *context, const moebit_quantized *matrix,
                         const moebit_quantized *opened)
{
    if (opened->scale_layout != matrix->scale_layout)
        move_scales(context, matrix, opened, false);
}
