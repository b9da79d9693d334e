#include "validate/ops/ops.h"

typedef moebit_dot_args arguments;

#define OPERAND_FORMATS \
    (~(MOEBIT_FORMAT_BIT(NONE) | MOEBIT_FORMAT_BIT(FP8_TENSOR) | MOEBIT_FORMAT_BIT(FP8_TOKEN)))

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("a_format", a_format, "format"), .flags = MOEBIT_REQUIRED,
     .only = OPERAND_FORMATS},
    {MOEBIT_CHOICE("b_format", b_format, "format"), .flags = MOEBIT_REQUIRED,
     .only = OPERAND_FORMATS},
    {MOEBIT_CHOICE("pairing", pairing, "pairing")},
    {MOEBIT_INPUT("a", a), .flags = MOEBIT_REQUIRED | MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("a_scale", a_scale), .flags = MOEBIT_BYTES | MOEBIT_AS_F32 | MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("b", b), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INPUT("b_scale", b_scale), .flags = MOEBIT_BYTES | MOEBIT_AS_F32},
    {MOEBIT_INPUT("c", c), .flags = MOEBIT_PER_TOKEN},
    {MOEBIT_OUTPUT("d")},
    {0},
};

static void defaults(void *args)
{
    moebit_dot_defaults(args, sizeof(arguments));
}

static moebit_tensor product_shape(const arguments *args, int64_t rows, int64_t cols)
{
    return args->pairing == MOEBIT_PAIRING_ROWS
               ? moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, rows)
               : moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, cols);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->numerics = runner->numerics;
    args->d = moebit_runner_output(
        runner, "out.d",
        product_shape(args, moebit_tensor_rows(&args->a), moebit_tensor_rows(&args->b)), 0);
    MOEBIT_RUNNER_CALL(runner, moebit_dot, args);
}

static void make(moebit_generator *generator, void *given)
{
    arguments *args = given;
    /* Most instructions take two operands of one format. */
    if (moebit_draw_one_in(generator, 2, false))
        args->b_format = args->a_format;
    int64_t a_block = moebit_format_describe(args->a_format)->block;
    int64_t b_block = moebit_format_describe(args->b_format)->block;
    int64_t depth = moebit_draw_width(generator, a_block > b_block ? a_block : b_block, 400,
                                      generator->shape.hidden);
    int64_t rows = generator->tokens;
    int64_t cols = moebit_draw(generator, 1, 20, generator->shape.intermediate);
    if (args->pairing == MOEBIT_PAIRING_ROWS)
        cols = rows = rows * moebit_draw(generator, 1, 8, 1);

    moebit_quantized_request operand = {.name = "a",
                                        .scale_name = "a_scale",
                                        .format = args->a_format,
                                        .plain =
                                            moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, depth),
                                        .block_rows = 1,
                                        .deviation = 1};
    moebit_make_quantized(generator, &operand);
    operand.name = "b";
    operand.scale_name = "b_scale";
    operand.format = args->b_format;
    operand.plain.shape[0] = cols;
    operand.block_rows = moebit_draw_one_in(generator, 2, true) ? 128 : 1;
    operand.deviation = -1;
    moebit_make_quantized(generator, &operand);
    if (moebit_draw_one_in(generator, 3, false))
        moebit_make_values(generator, "c", product_shape(args, rows, cols), 16);
}

const moebit_operation moebit_dot_operation = {
    .name = "dot",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .numerics = MOEBIT_READS_DOT,
    .rounds = 1500,
    .defaults = defaults,
    .run = run,
    .make = make,
};
