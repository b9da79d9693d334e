#include "common/layout/arrange.h"
#include "common/runtime/shapes.h"
#include "moebit/quantize.h"

typedef struct dequantize_plan {
    moebit_quantized x;
    moebit_dequantize_job job; /* but for its x */
} dequantize_plan;

void moebit_dequantize_defaults(moebit_dequantize_args *args, size_t size)
{
    const moebit_dequantize_args defaults = {.format = MOEBIT_FORMAT_NVFP4, .block_rows = 1};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool check_global_scales(moebit_context *context, const moebit_dequantize_args *args,
                                int64_t rows)
{
    const int given = moebit_present(&args->global_scale) +
                      moebit_present(&args->global_decode_scale) +
                      moebit_present(&args->token_scale);
    if (given > 1)
        return moebit_invalid(context,
                              "give one of global_scale, global_decode_scale and token_scale");
    if (given && args->format != MOEBIT_FORMAT_NVFP4)
        return moebit_invalid(context, "%s takes no global or token scale besides `scale`",
                              moebit_format_name(args->format));
    const unsigned dtypes = MOEBIT_F32 | MOEBIT_OPTIONAL;
    return moebit_expect_flat(context, "global_scale", &args->global_scale, dtypes, 1) &&
           moebit_expect_flat(context, "global_decode_scale", &args->global_decode_scale, dtypes,
                              1) &&
           moebit_expect_flat(context, "token_scale", &args->token_scale, dtypes, rows);
}

static void compose(moebit_context *context, const void *opaque)
{
    const dequantize_plan *plan = opaque;
    const moebit_quantized x = moebit_readable_scales(context, &plan->x);
    moebit_dequantize_job job = plan->job;
    job.x = moebit_operand_of(&x);
    MOEBIT_RUN(context, dequantize, &job);
}

static void dequantize(moebit_context *context, const moebit_dequantize_args *args)
{
    const bool by_token = moebit_has_row_scales(args->format);
    const bool outer = moebit_has_outer_scale(args->format);
    moebit_quantized x = {
        .format = args->format,
        .scale_layout = args->scale_layout,
        .block_rows = args->block_rows,
        .data = args->data,
        .scale = outer ? (moebit_tensor){0} : args->scale,
    };
    const bool linear = args->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR && args->block_rows == 1;
    const moebit_named_tensor by_row[] = {
        {"data", &args->data}, {"y", &args->y}, {linear ? "scale" : NULL, &x.scale}, {0}};
    if (!moebit_expect_format(context, "format", args->format) ||
        !moebit_measure_quantized(context, &x, "data") ||
        !moebit_expect_blocks(context, &x, "the width of data") ||
        !moebit_expect_quantized(context, &x, "data", "scale", 0) ||
        (outer && !moebit_expect_outer_scale(context, args->format, &args->scale, x.rows)) ||
        !check_global_scales(context, args, x.rows) || !moebit_expect_same_rows(context, by_row) ||
        !moebit_expect_matrix(context, "y", &args->y, MOEBIT_FLOATS, x.rows, x.cols))
        return;

    moebit_dequantize_job job = {
        .rows = x.rows,
        .cols = x.cols,
        .encode = moebit_address_of(&args->global_scale),
        .decode = outer ? args->scale.data : moebit_address_of(&args->global_decode_scale),
        .y = moebit_view_of(&args->y),
    };
    if (by_token)
        job.decode_stride = args->scale.rank >= 2 ? moebit_stride(&args->scale) : 1;
    if (moebit_present(&args->token_scale)) {
        job.decode = args->token_scale.data;
        job.decode_stride = 1;
    }
    moebit_execute(context, compose, &(dequantize_plan){x, job});
}

moebit_status moebit_dequantize(moebit_context *context, const moebit_dequantize_args *args)
{
    moebit_dequantize_args call;
    moebit_dequantize_defaults(&call, sizeof call);
    if (moebit_begin(context, "dequantize") && moebit_adopt(context, &call, sizeof call, args))
        dequantize(context, &call);
    return moebit_end(context);
}
