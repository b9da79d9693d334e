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

static void run(moebit_job *job, void *given)
{
    arguments *args = given;
    args->x = moebit_tensor_2d(args->x.data, args->x.dtype, moebit_tensor_rows(&args->x),
                               moebit_tensor_cols(&args->x));
    args->y = moebit_job_output(job, "out.y", moebit_matrix_like(&args->x, MOEBIT_DTYPE_F32), 0);
    moebit_job_stage(job, "x", &args->x, 0);
    MOEBIT_JOB_CALL(job, moebit_evaluate, args);
}

static void make(moebit_maker *maker, void *given)
{
    (void)given;
    moebit_dtype dtype = moebit_draw_float_type(maker, MOEBIT_DTYPE_F32);
    int64_t cols = moebit_draw_width(maker, 1, 300, maker->shape.hidden);
    moebit_tensor x = moebit_tensor_2d(NULL, dtype, maker->tokens, cols);
    if (moebit_draw_one_in(maker, 3, false))
        moebit_make_noise(maker, "x", x);
    else
        moebit_make_values(maker, "x", x, 4);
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
