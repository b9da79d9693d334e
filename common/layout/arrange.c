/* Moving a stack of matrices into an arrangement, or back. */
#include "common/layout/arrange.h"

#define LONGEST_PIECE_BYTES 128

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
        element_bytes = LONGEST_PIECE_BYTES;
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

void moebit_swizzle_defaults(moebit_swizzle_args *args, size_t size)
{
    const moebit_swizzle_args defaults = {.scale_layout = MOEBIT_SCALE_LAYOUT_128X4};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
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
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

/* One expert's shape, from whichever tensors there are; they must agree. */
static bool measure(moebit_context *context, const moebit_arrange_args *args,
                    moebit_quantized *matrix)
{
    const moebit_format_traits *traits = moebit_format_describe(args->format);
    const unsigned scales =
        moebit_is_float(traits->scale_dtype) ? MOEBIT_FLOATS : MOEBIT_SCALE_BYTES;
    if (!moebit_expect_tensor(context, "data", &args->data,
                              MOEBIT_ONLY(traits->dtype) | MOEBIT_OPTIONAL) ||
        !moebit_expect_tensor(context, "scale", &args->scale, scales | MOEBIT_OPTIONAL) ||
        !moebit_expect_tensor(context, "bias", &args->bias, MOEBIT_FLOATS | MOEBIT_OPTIONAL) ||
        (!moebit_has_weight_scales(args->format) &&
         !moebit_expect_absent(context, "scale", &args->scale, "to a format without blocks")))
        return false;
    matrix->block_rows = moebit_weight_block_rows(args->format);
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
