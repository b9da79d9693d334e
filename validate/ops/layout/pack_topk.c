#include "validate/ops/ops.h"

typedef struct arguments {
    moebit_pack_topk_args call;
    moebit_dtype out_dtype;
    moebit_dtype index_dtype;
} arguments;

#define ROUTES (MOEBIT_REQUIRED | MOEBIT_PER_TOKEN)

static const moebit_field fields[] = {
    {MOEBIT_INPUT("topk_ids", call.topk_ids), .flags = ROUTES},
    {MOEBIT_INPUT("topk_weights", call.topk_weights), .flags = ROUTES},
    {MOEBIT_OUTPUT("packed")},
    {0},
};

static const moebit_field inverse_fields[] = {
    {MOEBIT_OUT_DTYPE(out_dtype)},
    {MOEBIT_INDEX_DTYPE(index_dtype)},
    {MOEBIT_INPUT("packed", call.packed), .flags = ROUTES | MOEBIT_AS_I32},
    {MOEBIT_OUTPUT("topk_ids")},
    {MOEBIT_OUTPUT("topk_weights")},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_pack_topk_defaults(&args->call, sizeof args->call);
    args->out_dtype = MOEBIT_DTYPE_F32;
    args->index_dtype = MOEBIT_DTYPE_I32;
}

static void run(moebit_runner *runner, void *given)
{
    moebit_pack_topk_args *call = &((arguments *)given)->call;
    call->packed = moebit_runner_output(runner, "out.packed",
                                        moebit_matrix_like(&call->topk_ids, MOEBIT_DTYPE_I32), 0);
    MOEBIT_RUNNER_CALL(runner, moebit_pack_topk, call);
}

static void run_inverse(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_pack_topk_args *call = &args->call;
    call->inverse = true;
    call->topk_ids = moebit_runner_output(runner, "out.topk_ids",
                                          moebit_matrix_like(&call->packed, args->index_dtype), 0);
    call->topk_weights = moebit_runner_output(
        runner, "out.topk_weights", moebit_matrix_like(&call->packed, args->out_dtype), 0);
    MOEBIT_RUNNER_CALL(runner, moebit_pack_topk, call);
}

static void make(moebit_generator *generator, void *args)
{
    (void)args;
    moebit_tensor routes = moebit_tensor_2d(NULL, moebit_draw_index_type(generator),
                                            generator->tokens, generator->shape.top_k);
    moebit_make_ids(generator, "topk_ids", routes,
                    moebit_draw(generator, 4, MOEBIT_MAX_EXPERTS, generator->shape.experts));
    routes.dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_F32);
    moebit_make_values(generator, "topk_weights", routes, 0.25f);
}

static void make_inverse(moebit_generator *generator, void *args)
{
    (void)args;
    moebit_make_noise(
        generator, "packed",
        moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, generator->shape.top_k));
}

const moebit_operation moebit_pack_topk_operation = {
    .name = "layout",
    .kind = "pack_topk",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 50,
    .defaults = defaults,
    .run = run,
    .make = make,
};

const moebit_operation moebit_unpack_topk_operation = {
    .name = "layout",
    .kind = "unpack_topk",
    .arguments_size = sizeof(arguments),
    .groups = {{inverse_fields, 0}},
    .rounds = 50,
    .defaults = defaults,
    .run = run_inverse,
    .make = make_inverse,
};
