#include "validate/ops/ops.h"

typedef moebit_evaluate_args arguments;

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("function", function, "function"), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INPUT("x", x), .flags = MOEBIT_REQUIRED | MOEBIT_PER_TOKEN | MOEBIT_ON_HOST},
    {MOEBIT_OUTPUT("y")},
    {0},
};

static void defaults(void *args)
{
    moebit_evaluate_defaults(args, sizeof(arguments));
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->x = moebit_tensor_2d(args->x.data, args->x.dtype, moebit_tensor_rows(&args->x),
                               moebit_tensor_cols(&args->x));
    args->y =
        moebit_runner_output(runner, "out.y", moebit_matrix_like(&args->x, MOEBIT_DTYPE_F32), 0);
    moebit_runner_stage(runner, "x", &args->x, 0);
    MOEBIT_RUNNER_CALL(runner, moebit_evaluate, args);
}

static void make(moebit_generator *generator, void *given)
{
    (void)given;
    moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_F32);
    int64_t cols = moebit_draw_width(generator, 1, 300, generator->shape.hidden);
    moebit_tensor x = moebit_tensor_2d(NULL, dtype, generator->tokens, cols);
    if (moebit_draw_one_in(generator, 3, false))
        moebit_make_noise(generator, "x", x);
    else
        moebit_make_values(generator, "x", x, 4);
}

const moebit_operation moebit_evaluate_operation = {
    .name = "evaluate",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 200,
    .defaults = defaults,
    .run = run,
    .make = make,
};
