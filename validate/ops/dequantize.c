#include "validate/ops/ops.h"

typedef struct arguments {
    moebit_dequantize_args call;
    moebit_dtype out_dtype;
} arguments;

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("format", call.format, "format"), .flags = MOEBIT_REQUIRED,
     .only = ~MOEBIT_FORMAT_BIT(NONE)},
    {MOEBIT_CHOICE("scale_layout", call.scale_layout, "scale_layout")},
    {MOEBIT_INTEGER("block_rows", call.block_rows), .samples = "128"},
    {MOEBIT_OUT_DTYPE(out_dtype)},
    {MOEBIT_INPUT("x", call.data), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INPUT("x_scale", call.scale), .flags = MOEBIT_BYTES | MOEBIT_AS_F32 | MOEBIT_ON_HOST},
    {MOEBIT_INPUT("global_scale", call.global_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("global_decode_scale", call.global_decode_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("token_scale", call.token_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_OUTPUT("y")},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_dequantize_defaults(&args->call, sizeof args->call);
    args->out_dtype = MOEBIT_DTYPE_F32;
}

void moebit_check_scale_axes(moebit_runner *runner, moebit_scale_layout layout,
                             const moebit_tensor *data, const moebit_tensor *scale)
{
    const int64_t rows = moebit_tensor_rows(data), padded = moebit_scale_rows(layout, rows);
    const int64_t last = moebit_tensor_cols(scale);
    if (moebit_goes_by_columns(layout) && scale->rank == 2 && scale->shape[0] == rows && rows > 1 &&
        last > 1 && last != padded && last != 4 * padded)
        moebit_runner_refuse(runner, "x_scale has the shape of linear scales, not of %s ones",
                             moebit_choice_name("scale_layout", (int)layout));
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_dequantize_args *call = &args->call;
    moebit_check_scale_axes(runner, args->call.scale_layout, &args->call.data, &args->call.scale);
    moebit_tensor y = moebit_matrix_like(&call->data, args->out_dtype);
    y.shape[1] *= moebit_format_describe(call->format)->packing;
    call->y = moebit_runner_output(runner, "out.y", y, 0);
    moebit_runner_stage(runner, "x_scale", &call->scale, moebit_layout_flags(call->scale_layout));
    MOEBIT_RUNNER_CALL(runner, moebit_dequantize, call);
}

static void make(moebit_generator *generator, void *given)
{
    moebit_dequantize_args *call = &((arguments *)given)->call;
    const moebit_format_traits *traits = moebit_format_describe(call->format);
    if (generator->randomized && !moebit_scale_layout_applies(call->scale_layout, call->format))
        call->scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    if (generator->randomized && call->format != MOEBIT_FORMAT_FP8_BLOCK)
        call->block_rows = 1;
    if (moebit_draw_one_in(generator, 8, false))
        generator->tokens = moebit_draw(generator, 120, 140, 0);
    int64_t step = call->format == MOEBIT_FORMAT_FP8_BLOCK ? 1 : traits->block;
    int64_t cols = moebit_draw_width(generator, step, 300, generator->shape.hidden);
    moebit_quantized_request request = {
        .name = "x",
        .scale_name = "x_scale",
        .format = call->format,
        .plain = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, generator->tokens, cols),
        .block_rows = call->block_rows,
        .scale_layout = call->scale_layout,
        .deviation = 1};
    float decode = moebit_make_quantized(generator, &request);
    if (call->format != MOEBIT_FORMAT_NVFP4)
        return;
    moebit_tensor scales = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    int64_t form = moebit_draw(generator, 0, 3, 0);
    if (form == 0)
        moebit_make_around(generator, "global_decode_scale", scales, decode, 0);
    if (form == 1)
        moebit_make_around(generator, "global_scale", scales, 1 / decode, 0);
    scales.shape[0] = generator->tokens;
    if (form == 2)
        moebit_make_around(generator, "token_scale", scales, decode, decode / 2);
}

const moebit_operation moebit_dequantize_operation = {
    .name = "dequantize",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 250,
    .defaults = defaults,
    .run = run,
    .make = make,
};
