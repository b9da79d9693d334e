#include "validate/ops/ops.h"

typedef struct arguments {
    moebit_permute_rows_args call;
    moebit_tensor input;
    int32_t rows;
} arguments;

static const moebit_field fields[] = {
    {MOEBIT_INPUT("expanded_idx_to_permuted_idx", call.row_map),
     .flags = MOEBIT_REQUIRED | MOEBIT_AS_I32},
    {MOEBIT_INPUT("x", input), .flags = MOEBIT_REQUIRED},
    {MOEBIT_OUTPUT("x")},
    {0},
};

static const moebit_field forward_fields[] = {
    {MOEBIT_INTEGER("rows", rows), .flags = MOEBIT_REQUIRED},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_permute_rows_defaults(&args->call, sizeof args->call);
}

static moebit_tensor output_rows(moebit_runner *runner, const arguments *args, int64_t rows)
{
    moebit_tensor like = moebit_matrix_like(&args->input, args->input.dtype);
    like.shape[0] = rows;
    return moebit_runner_output(runner, "out.x", like, 0);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->call.expanded = args->input;
    args->call.permuted = output_rows(runner, args, args->rows);
    MOEBIT_RUNNER_CALL(runner, moebit_permute_rows, &args->call);
}

static void run_inverse(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->call.inverse = true;
    args->call.permuted = args->input;
    args->call.expanded = output_rows(runner, args, moebit_count_elements(&args->call.row_map));
    MOEBIT_RUNNER_CALL(runner, moebit_permute_rows, &args->call);
}

static void make_rows(moebit_generator *generator, arguments *args, bool inverse)
{
    moebit_tensor map =
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, generator->shape.top_k);
    int64_t routes = moebit_count_elements(&map);
    if (args->rows < routes)
        args->rows = (int32_t)(routes + moebit_draw(generator, 0, 9, 0));
    moebit_make_row_map(generator, "expanded_idx_to_permuted_idx", map, args->rows);
    moebit_dtype dtype =
        (moebit_dtype)moebit_draw(generator, MOEBIT_DTYPE_F32, MOEBIT_DTYPE_I64, MOEBIT_DTYPE_U8);
    int64_t cols = moebit_draw_width(generator, 1, 100, generator->shape.hidden);
    moebit_make_noise(generator, "x",
                      moebit_tensor_2d(NULL, dtype, inverse ? args->rows : routes, cols));
}

static void make(moebit_generator *generator, void *args)
{
    make_rows(generator, args, false);
}

static void make_inverse(moebit_generator *generator, void *args)
{
    make_rows(generator, args, true);
}

const moebit_operation moebit_permute_rows_operation = {
    .name = "layout",
    .kind = "permute_rows",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}, {forward_fields, 0}},
    .rounds = 40,
    .defaults = defaults,
    .run = run,
    .make = make,
};

const moebit_operation moebit_unpermute_rows_operation = {
    .name = "layout",
    .kind = "unpermute_rows",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 40,
    .defaults = defaults,
    .run = run_inverse,
    .make = make_inverse,
};
