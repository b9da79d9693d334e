#include "validate/ops/ops.h"

#include <inttypes.h>

typedef struct arguments {
    moebit_swizzle_args call;
    moebit_tensor input;
    int32_t rows;
    int32_t cols;
} arguments;

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("scale_layout", call.scale_layout, "scale_layout"), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INPUT("x_scale", input), .flags = MOEBIT_REQUIRED | MOEBIT_ON_HOST},
    {MOEBIT_OUTPUT("x_scale")},
    {0},
};

static const moebit_field inverse_fields[] = {
    {MOEBIT_INTEGER("rows", rows), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INTEGER("cols", cols), .flags = MOEBIT_REQUIRED},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_swizzle_defaults(&args->call, sizeof args->call);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_swizzle_args *call = &args->call;
    if (!moebit_runner_has_rank(runner, "x_scale", &args->input, 2, 3))
        return;
    call->swizzled =
        moebit_runner_output(runner, "out.x_scale",
                             moebit_swizzled_shape(call->scale_layout, args->input), MOEBIT_DENSE);
    call->linear = args->input;
    moebit_runner_stage(runner, "x_scale", &call->linear, 0);
    MOEBIT_RUNNER_CALL(runner, moebit_swizzle, call);
}

static void run_inverse(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_swizzle_args *call = &args->call;
    moebit_tensor linear = moebit_tensor_2d(NULL, args->input.dtype, args->rows, args->cols);
    moebit_tensor padded = moebit_swizzled_shape(call->scale_layout, linear);
    int64_t each = moebit_count_elements(&padded);
    int64_t count = moebit_count_elements(&args->input);
    int64_t matrices = args->input.rank == 3 ? args->input.shape[0] : 1;
    if (each > 0 && count > each && args->input.rank == 1) /* a batch, flat as kernels return it */
        matrices = count / each;
    if (matrices ? count % matrices != 0 || count / matrices != each : count != 0)
        moebit_runner_refuse(runner,
                             "x_scale has %" PRId64
                             " elements, but a matrix of %d rows and %d cols "
                             "takes %" PRId64,
                             count, args->rows, args->cols, each);
    if (matrices != 1 || args->input.rank == 3)
        linear = moebit_tensor_3d(NULL, linear.dtype, matrices, args->rows, args->cols);
    call->inverse = true;
    call->linear = moebit_runner_output(runner, "out.x_scale", linear, 0);
    call->swizzled = args->input;
    moebit_runner_stage(runner, "x_scale", &call->swizzled, MOEBIT_DENSE);
    MOEBIT_RUNNER_CALL(runner, moebit_swizzle, call);
}

static moebit_tensor draw_linear(moebit_generator *generator, arguments *args)
{
    if (!args->rows)
        args->rows = (int32_t)(generator->tokens * moebit_draw(generator, 1, 32, 1));
    if (!args->cols)
        args->cols =
            (int32_t)moebit_draw_width(generator, 1, 20, moebit_parts(generator->shape.hidden, 16));
    moebit_dtype dtype = MOEBIT_DTYPE_U8;
    if (moebit_draw_one_in(generator, 3, false))
        dtype = (moebit_dtype)moebit_draw(generator, MOEBIT_DTYPE_F32, MOEBIT_DTYPE_I64, 0);
    int64_t matrices = moebit_draw(generator, 0, 3, 0);
    return matrices ? moebit_tensor_3d(NULL, dtype, matrices, args->rows, args->cols)
                    : moebit_tensor_2d(NULL, dtype, args->rows, args->cols);
}

static void make(moebit_generator *generator, void *args)
{
    moebit_make_noise(generator, "x_scale", draw_linear(generator, args));
}

static void make_inverse(moebit_generator *generator, void *given)
{
    arguments *args = given;
    moebit_make_noise(generator, "x_scale",
                      moebit_swizzled_shape(args->call.scale_layout, draw_linear(generator, args)));
}

const moebit_operation moebit_swizzle_operation = {
    .name = "layout",
    .kind = "swizzle",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 50,
    .defaults = defaults,
    .run = run,
    .make = make,
};

const moebit_operation moebit_unswizzle_operation = {
    .name = "layout",
    .kind = "unswizzle",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}, {inverse_fields, 0}},
    .rounds = 50,
    .defaults = defaults,
    .run = run_inverse,
    .make = make_inverse,
};
