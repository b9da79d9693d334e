#include "common/runtime/shapes.h"

int64_t moebit_permuted_rows(int64_t routes, int32_t num_experts, int32_t tile_tokens_dim)
{
    if (routes <= 0 || num_experts <= 0 || tile_tokens_dim <= 0)
        return 0;
    const int64_t started = moebit_least(num_experts, routes);
    return (started + (routes - started) / tile_tokens_dim) * tile_tokens_dim;
}

void moebit_permute_defaults(moebit_permute_args *args, size_t size)
{
    const moebit_permute_args defaults = {.tile_tokens_dim = 1};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool check(moebit_context *context, const moebit_permute_args *args)
{
    if (!moebit_expect_range(context, "num_experts", args->num_experts, 1, MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "local_expert_offset", args->local_expert_offset, 0,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "tile_tokens_dim", args->tile_tokens_dim, 1,
                             MOEBIT_MAX_TILE_TOKENS) ||
        !moebit_expect_tensor(context, "topk_ids", &args->topk_ids, MOEBIT_INDICES))
        return false;
    const int64_t routes = moebit_elements(&args->topk_ids);
    const int64_t rows = moebit_permuted_rows(routes, args->num_experts, args->tile_tokens_dim);
    return moebit_expect_range(context, "the number of routes", routes, 0, INT32_MAX) &&
           moebit_expect_range(context, "the number of permuted rows", rows, 0, INT32_MAX) &&
           moebit_expect_flat(context, "expert_offsets", &args->expert_offsets, MOEBIT_I32,
                              args->num_experts + 1) &&
           moebit_expect_flat(context, "row_map", &args->row_map, MOEBIT_I32, routes) &&
           moebit_expect_flat(context, "row_tokens", &args->row_tokens,
                              MOEBIT_I32 | MOEBIT_OPTIONAL, rows) &&
           moebit_expect_indices(context, "topk_ids", &args->topk_ids, MOEBIT_MAX_EXPERTS,
                                 "experts at most");
}

static void compose(moebit_context *context, const void *opaque)
{
    const moebit_permute_args *args = opaque;
    const moebit_permute_job job = {
        .tokens = moebit_tensor_rows(&args->topk_ids),
        .slots = moebit_tensor_cols(&args->topk_ids),
        .ids = moebit_view_of(&args->topk_ids),
        .first_id = args->local_expert_offset,
        .experts = args->num_experts,
        .tile = args->tile_tokens_dim,
        .offsets = args->expert_offsets.data,
        .row_map = args->row_map.data,
        .sources = moebit_address_of(&args->row_tokens),
        .source_divisor = (int32_t)moebit_tensor_cols(&args->topk_ids),
    };
    moebit_fill(context, &args->row_tokens, 0xFF);
    context->backend.permute(context, &job);
}

moebit_status moebit_permute(moebit_context *context, const moebit_permute_args *args)
{
    moebit_permute_args call;
    moebit_permute_defaults(&call, sizeof call);
    if (moebit_begin(context, "permute") && moebit_adopt(context, &call, sizeof call, args) &&
        check(context, &call))
        moebit_execute(context, compose, &call);
    return moebit_end(context);
}
