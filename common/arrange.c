/* Scale swizzles and the kernels' weight layouts. */
#include "common/arrange.h"

#define BLOCK_LAYOUT_BYTES 128
#define CUTEDSL_GROUP 64
#define WORD_BYTES 4

int64_t moebit_scale_rows(moebit_scale_layout layout, int64_t rows)
{
    return moebit_round_up(rows, layout == MOEBIT_SCALE_LAYOUT_128X4    ? 128
                                 : layout == MOEBIT_SCALE_LAYOUT_8X4    ? 8
                                 : layout == MOEBIT_SCALE_LAYOUT_PACKED ? WORD_BYTES
                                                                        : 1);
}

int64_t moebit_scale_cols(moebit_scale_layout layout, int64_t cols)
{
    return moebit_round_up(cols, layout == MOEBIT_SCALE_LAYOUT_LINEAR ||
                                         layout == MOEBIT_SCALE_LAYOUT_TRANSPOSED
                                     ? 1
                                     : WORD_BYTES);
}

int64_t moebit_arranged_elements(const moebit_arrangement *order, int64_t rows, int64_t cols)
{
    return moebit_scale_rows(order->swizzle, rows) * moebit_scale_cols(order->swizzle, cols);
}

moebit_arrange_job moebit_arrange_job_for(moebit_arrangement order, const moebit_tensor *plain,
                                          int64_t matrix_rows, void *arranged, bool inverse)
{
    int64_t element_bytes = (int64_t)moebit_dtype_size(plain->dtype);
    int64_t cols = moebit_tensor_cols(plain);
    if (order.swizzle == MOEBIT_SCALE_LAYOUT_LINEAR) { /* rows stay whole, so move long pieces */
        const int64_t row_bytes = cols * element_bytes;
        element_bytes = BLOCK_LAYOUT_BYTES;
        while (row_bytes % element_bytes != 0 || order.tile_cols % element_bytes != 0)
            element_bytes /= 2;
        cols = row_bytes / element_bytes;
        order.tile_cols /= element_bytes;
    } else if (moebit_goes_by_columns(order.swizzle)) {
        order.tile_cols = moebit_scale_cols(order.swizzle, 1);
    }
    const int64_t padded_rows = moebit_scale_rows(order.swizzle, matrix_rows);
    return (moebit_arrange_job){
        .rows = matrix_rows == 0 ? 0 : moebit_tensor_rows(plain) / matrix_rows * padded_rows,
        .cols = moebit_scale_cols(order.swizzle, cols),
        .matrix_rows = matrix_rows,
        .matrix_cols = cols,
        .padded_rows = padded_rows,
        .element_bytes = (int32_t)element_bytes,
        .inverse = inverse,
        .order = order,
        .plain = plain->data,
        .plain_stride = moebit_stride_bytes(plain),
        .arranged = arranged,
    };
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
    default:
        if (format == MOEBIT_FORMAT_NVFP4)
            return 16;
        return format == MOEBIT_FORMAT_MXFP8 || format == MOEBIT_FORMAT_BF16 ? 32 : 8;
    }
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
        .up_first =
            layout != MOEBIT_WEIGHT_LAYOUT_INTERLEAVED && layout != MOEBIT_WEIGHT_LAYOUT_MEGAMOE,
        .shuffle = !trtllm || args->epilogue_tile_m == 0 ? 0
                   : args->epilogue_tile_m % 128 == 0    ? 32
                                                         : 16,
    };
    *order = (moebit_weight_order){rows, rows, rows, false};
    order->data.tile_cols = args->block_bytes;
    if (layout >= MOEBIT_WEIGHT_LAYOUT_TRTLLM && traits->scale_dtype == MOEBIT_DTYPE_U8)
        order->scale.swizzle = MOEBIT_SCALE_LAYOUT_128X4;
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
           (args->format != MOEBIT_FORMAT_FP8_BLOCK ||
            order_fp8_block_scales(context, matrix->rows, order));
}

void moebit_swizzle_defaults(moebit_swizzle_args *args, size_t size)
{
    const moebit_swizzle_args defaults = {.scale_layout = MOEBIT_SCALE_LAYOUT_128X4};
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

static int64_t rows_of_a_matrix(const moebit_tensor *stack)
{
    return stack->rank >= 2 ? stack->shape[stack->rank - 2] : 1;
}

/* Checks the arranged tensor against its plain one, which is checked already. */
static bool plan_move(moebit_context *context, const char *name, moebit_arrangement order,
                      const moebit_tensor *plain, int64_t matrix_rows,
                      const moebit_tensor *arranged, bool inverse, moebit_arrange_job *job)
{
    *job = (moebit_arrange_job){0};
    if (!moebit_present(plain))
        return moebit_expect_absent(context, name, arranged, "without its plain tensor");
    *job = moebit_arrange_job_for(order, plain, matrix_rows, arranged->data, inverse);
    const int64_t elements =
        job->rows * moebit_scale_cols(order.swizzle, moebit_tensor_cols(plain));
    return moebit_expect_flat(context, name, arranged, MOEBIT_ONLY(plain->dtype), elements);
}

moebit_status moebit_swizzle(moebit_context *context, const moebit_swizzle_args *args)
{
    moebit_swizzle_args call;
    moebit_arrange_job job;
    moebit_swizzle_defaults(&call, sizeof call);
    if (moebit_begin(context, "swizzle") && moebit_adopt(context, &call, sizeof call, args) &&
        moebit_expect_choice(context, "scale_layout", (int)call.scale_layout) &&
        moebit_expect_tensor(context, "linear", &call.linear, MOEBIT_ANY_DTYPE) &&
        plan_move(context, "swizzled", (moebit_arrangement){.swizzle = call.scale_layout},
                  &call.linear, rows_of_a_matrix(&call.linear), &call.swizzled, call.inverse, &job))
        MOEBIT_RUN(context, arrange, &job);
    return moebit_end(context);
}

void moebit_arrange_defaults(moebit_arrange_args *args, size_t size)
{
    const moebit_arrange_args defaults = {
        .layout = MOEBIT_WEIGHT_LAYOUT_TRTLLM,
        .format = MOEBIT_FORMAT_NVFP4,
        .epilogue_tile_m = 128,
    };
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

/* One expert's shape, from whichever tensors there are; they must agree. */
static bool measure(moebit_context *context, const moebit_arrange_args *args,
                    moebit_quantized *matrix)
{
    const moebit_format_traits *traits = moebit_format_describe(args->format);
    const unsigned scales = traits->scale_dtype == MOEBIT_DTYPE_F32
                                ? MOEBIT_FLOATS
                                : MOEBIT_ONLY(MOEBIT_DTYPE_U8) | MOEBIT_ONLY(MOEBIT_DTYPE_E4M3);
    if (!moebit_expect_tensor(context, "data", &args->data,
                              MOEBIT_ONLY(traits->dtype) | MOEBIT_OPTIONAL) ||
        !moebit_expect_tensor(context, "scale", &args->scale, scales | MOEBIT_OPTIONAL) ||
        !moebit_expect_tensor(context, "bias", &args->bias, MOEBIT_FLOATS | MOEBIT_OPTIONAL) ||
        (traits->block == 0 && args->format != MOEBIT_FORMAT_FP8_TOKEN &&
         !moebit_expect_absent(context, "scale", &args->scale, "to a format without blocks")))
        return false;
    matrix->block_rows = args->format == MOEBIT_FORMAT_FP8_BLOCK ? MOEBIT_FP8_BLOCK : 1;
    if (moebit_present(&args->data)) {
        matrix->rows = rows_of_a_matrix(&args->data);
        matrix->cols = moebit_tensor_cols(&args->data) * traits->packing;
    } else if (moebit_present(&args->bias)) {
        matrix->rows = moebit_tensor_cols(&args->bias);
    } else {
        matrix->rows =
            moebit_present(&args->scale) ? rows_of_a_matrix(&args->scale) * matrix->block_rows : 0;
    }
    const int64_t scale_rows = moebit_block_scale_rows(matrix);
    return (!moebit_present(&args->scale) ||
            moebit_expect_range(context, "the rows of an expert's scale",
                                rows_of_a_matrix(&args->scale), scale_rows, scale_rows)) &&
           (!moebit_present(&args->bias) ||
            moebit_expect_range(context, "the length of an expert's bias",
                                moebit_tensor_cols(&args->bias), matrix->rows, matrix->rows)) &&
           moebit_expect_flat(context, "bias", &args->bias, MOEBIT_FLOATS | MOEBIT_OPTIONAL,
                              moebit_elements(&args->bias));
}

static void arrange(moebit_context *context, const moebit_arrange_args *args)
{
    moebit_quantized matrix = {.format = args->format};
    moebit_weight_order order;
    moebit_arrange_job jobs[3];
    if (!moebit_expect_format(context, "format", args->format) ||
        !measure(context, args, &matrix) || !moebit_order_weights(context, args, &matrix, &order))
        return;
    if (order.mixed_blocks && moebit_present(&args->scale)) {
        moebit_fail(context, MOEBIT_UNSUPPORTED,
                    "the %s layout mixes gate and up rows within the 128-row blocks of fp8_block, "
                    "so their scales cannot follow",
                    moebit_choice_name("weight_layout", (int)args->layout));
        return;
    }
    const moebit_tensor bias = moebit_slice_flat(&args->bias, 0, moebit_elements(&args->bias), 1);
    if (plan_move(context, "arranged_data", order.data, &args->data, matrix.rows,
                  &args->arranged_data, args->inverse, &jobs[0]) &&
        plan_move(context, "arranged_scale", order.scale, &args->scale,
                  moebit_block_scale_rows(&matrix), &args->arranged_scale, args->inverse,
                  &jobs[1]) &&
        plan_move(context, "arranged_bias", order.bias, &bias, matrix.rows, &args->arranged_bias,
                  args->inverse, &jobs[2]))
        for (int i = 0; i < 3; i++)
            MOEBIT_RUN(context, arrange, &jobs[i]);
}

moebit_status moebit_arrange(moebit_context *context, const moebit_arrange_args *args)
{
    moebit_arrange_args call;
    moebit_arrange_defaults(&call, sizeof call);
    if (moebit_begin(context, "arrange") && moebit_adopt(context, &call, sizeof call, args))
        arrange(context, &call);
    return moebit_end(context);
}
