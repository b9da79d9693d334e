#include "validate/ops/ops.h"

typedef moebit_permute_args arguments;

static const moebit_field fields[] = {
    {MOEBIT_INTEGER("num_experts", num_experts), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INTEGER("local_expert_offset", local_expert_offset), .samples = "1 5"},
    {MOEBIT_INTEGER("tile_tokens_dim", tile_tokens_dim), .flags = MOEBIT_REQUIRED,
     .samples = "1 3 8 192"},
    {MOEBIT_INPUT("topk_ids", topk_ids), .flags = MOEBIT_REQUIRED},
    {MOEBIT_OUTPUT("expert_offsets"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("expanded_idx_to_permuted_idx"), .flags = MOEBIT_DENSE},
    {MOEBIT_OUTPUT("permuted_idx_to_token_idx")},
    {0},
};

static void defaults(void *args)
{
    moebit_permute_defaults(args, sizeof(arguments));
}

static moebit_tensor indices(int64_t count)
{
    return moebit_tensor_1d(NULL, MOEBIT_DTYPE_I32, count);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    if (args->num_experts < 1 || args->num_experts > MOEBIT_MAX_EXPERTS)
        moebit_runner_refuse(runner, "num_experts (%d) is not from 1 to %d", args->num_experts,
                             MOEBIT_MAX_EXPERTS);
    if (args->tile_tokens_dim < 1)
        moebit_runner_refuse(runner, "tile_tokens_dim (%d) is less than 1", args->tile_tokens_dim);
    if (!moebit_runner_ok(runner))
        return;
    args->expert_offsets =
        moebit_runner_output(runner, "out.expert_offsets", indices(args->num_experts + 1), 0);
    args->row_map = moebit_runner_output(runner, "out.expanded_idx_to_permuted_idx",
                                         moebit_matrix_like(&args->topk_ids, MOEBIT_DTYPE_I32), 0);
    args->row_tokens = moebit_runner_scratch(
        runner, "row_tokens",
        indices(moebit_permuted_rows(moebit_count_elements(&args->topk_ids), args->num_experts,
                                     args->tile_tokens_dim)));
    MOEBIT_RUNNER_CALL(runner, moebit_permute, args);

    /* A case holds only the rows that are in use. */
    int32_t used = 0;
    MOEBIT_RUNNER_CALL(runner, moebit_copy, &used,
                       (int32_t *)args->expert_offsets.data + args->num_experts, sizeof used);
    if (used < 0 || used > args->row_tokens.shape[0])
        used = 0;
    moebit_tensor tokens =
        moebit_runner_host_tensor(runner, "out.permuted_idx_to_token_idx", indices(used));
    if (used > 0)
        MOEBIT_RUNNER_CALL(runner, moebit_copy, tokens.data, args->row_tokens.data,
                           moebit_count_bytes(&tokens));
}

static void make(moebit_generator *generator, void *given)
{
    arguments *args = given;
    if (!moebit_key_given(generator, "tile_tokens_dim"))
        args->tile_tokens_dim = 8;
    if (args->num_experts == 0)
        args->num_experts = generator->shape.experts;
    if (moebit_draw_one_in(generator, 3, false)) {
        args->num_experts = (int32_t)moebit_draw_width(generator, 1, 1200, 0);
        generator->tokens *= moebit_draw(generator, 1, 300, 0);
    }
    moebit_tensor ids = moebit_tensor_2d(NULL, moebit_draw_index_type(generator), generator->tokens,
                                         generator->shape.top_k);
    moebit_make_ids(generator, "topk_ids", ids,
                    args->num_experts + 2 * (int64_t)args->local_expert_offset);
}

const moebit_operation moebit_permute_operation = {
    .name = "layout",
    .kind = "permute",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 100,
    .defaults = defaults,
    .run = run,
    .make = make,
};
