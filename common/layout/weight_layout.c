/* The order in which each kernel wants its weights, scales and biases. */
#include "common/layout/arrange.h"

#define BLOCK_LAYOUT_BYTES 128
#define CUTEDSL_GROUP 64

static int64_t gate_up_group(moebit_weight_layout layout, moebit_format format, int64_t half)
{
    switch (layout) {
    case MOEBIT_WEIGHT_LAYOUT_GATE_UP:
        return 0;
    case MOEBIT_WEIGHT_LAYOUT_INTERLEAVED:
        return 1;
    case MOEBIT_WEIGHT_LAYOUT_TRTLLM:
        return format == MOEBIT_FORMAT_FP8_BLOCK ? half : 1;
    case MOEBIT_WEIGHT_LAYOUT_CUTEDSL:
        return CUTEDSL_GROUP;
    case MOEBIT_WEIGHT_LAYOUT_CUTLASS:
        return half;
    case MOEBIT_WEIGHT_LAYOUT_MEGAMOE:
        if (format == MOEBIT_FORMAT_NVFP4)
            return 16;
        return format == MOEBIT_FORMAT_MXFP8 || format == MOEBIT_FORMAT_BF16 ? 32 : 8;
    }
    return 0;
}

static bool order_fp8_block_scales(moebit_context *context, int64_t rows,
                                   moebit_weight_order *order)
{
    const int64_t group = order->data.group;
    order->mixed_blocks = group != 0 && 2 * group != rows;
    order->scale = (moebit_arrangement){0};
    if (order->mixed_blocks)
        return true;
    order->scale.group = group / MOEBIT_FP8_BLOCK;
    order->scale.up_first = order->data.up_first;
    return moebit_expect_multiple(context, "the intermediate size", group, MOEBIT_FP8_BLOCK,
                                  "fp8_block");
}

bool moebit_order_weights(moebit_context *context, const moebit_arrange_args *args,
                          const moebit_quantized *matrix, moebit_weight_order *order)
{
    const moebit_weight_layout layout = args->layout;
    const char *name = moebit_choice_name("weight_layout", (int)layout);
    const bool trtllm = layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM;
    const moebit_format_traits *traits = moebit_format_describe(args->format);
    if (!moebit_expect_choice(context, "weight_layout", (int)layout) ||
        !moebit_expect_range(context, "epilogue_tile_m", args->epilogue_tile_m, 0, INT32_MAX))
        return false;
    if (args->block_bytes != 0 && !(trtllm && args->block_bytes == BLOCK_LAYOUT_BYTES))
        return moebit_invalid(context, "block_bytes (%d) must be 0, or 128 in the trtllm layout",
                              args->block_bytes);

    const moebit_arrangement rows = {
        .group = args->gated ? gate_up_group(layout, args->format, matrix->rows / 2) : 0,
        .up_first = moebit_describe_weight_layout(layout).up_first,
        .shuffle = !trtllm || args->epilogue_tile_m == 0 ? 0
                   : args->epilogue_tile_m % 128 == 0    ? 32
                                                         : 16,
    };
    *order = (moebit_weight_order){rows, rows, rows, false};
    order->data.tile_cols = args->block_bytes;
    if (traits->scale_dtype == MOEBIT_DTYPE_U8)
        order->scale.swizzle = moebit_weight_scale_layout(layout);
    const int64_t row_bytes =
        matrix->cols / traits->packing * (int64_t)moebit_dtype_size(traits->dtype);
    return moebit_expect_multiple(context, "the number of rows", matrix->rows, args->gated ? 2 : 1,
                                  "gate and up") &&
           moebit_expect_multiple(context, "the intermediate size", matrix->rows / 2, rows.group,
                                  name) &&
           moebit_expect_multiple(context, "the number of rows", matrix->rows, rows.shuffle,
                                  "the row shuffle") &&
           moebit_expect_multiple(context, "the bytes in a row", row_bytes, args->block_bytes,
                                  "the block layout") &&
           (moebit_scaling_of(args->format) != MOEBIT_SCALING_TILE ||
            order_fp8_block_scales(context, matrix->rows, order));
}
