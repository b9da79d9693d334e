/* Permuted rows, and the token tiles that pad them. */
#include "common/check.h"

#define LEAST_TILE 8

int64_t moebit_permuted_rows(int64_t routes, int32_t num_experts, int32_t tile_tokens_dim)
{
    if (routes <= 0 || num_experts <= 0 || tile_tokens_dim <= 0)
        return 0;
    const int64_t started = moebit_least(num_experts, routes);
    return (started + (routes - started) / tile_tokens_dim) * tile_tokens_dim;
}

static int64_t power_of_two_from(int64_t least, int64_t limit)
{
    int64_t power = 1;
    while (power < least && power < limit)
        power *= 2;
    return power;
}

int32_t moebit_tile_tokens_dim(moebit_tile_rule rule, int32_t tokens, int32_t num_experts,
                               int32_t top_k, int32_t limit)
{
    if (tokens < 0 || top_k < 0 || num_experts <= 0 || limit <= 0 ||
        (unsigned)rule > MOEBIT_TILE_RULE_LAUNCHER_192)
        return -1;
    const int64_t routes = (int64_t)tokens * top_k;
    if (rule == MOEBIT_TILE_RULE_FLASHINFER) {
        const int64_t share = moebit_least(routes / num_experts, limit) * 13 / 10;
        return (int32_t)moebit_least(moebit_most(power_of_two_from(share, limit), LEAST_TILE),
                                     limit);
    }
    moebit_fp_state caller;
    moebit_fp_enter(&caller);
    const volatile float share = (float)routes / (float)num_experts;
    moebit_fp_leave(&caller);
    const int64_t centre = moebit_least(power_of_two_from((int64_t)ceilf(share), limit), limit);
    if (rule == MOEBIT_TILE_RULE_LAUNCHER_192 && centre == 256)
        return 192;
    return (int32_t)moebit_most(power_of_two_from(centre, limit) / 2, LEAST_TILE);
}

void moebit_permute_defaults(moebit_permute_args *args, size_t size)
{
    const moebit_permute_args defaults = {.tile_tokens_dim = 1};
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

static bool check_permute(moebit_context *context, const moebit_permute_args *args)
{
    if (!moebit_expect_range(context, "num_experts", args->num_experts, 1, MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "local_expert_offset", args->local_expert_offset, 0,
                             MOEBIT_MAX_EXPERTS) ||
        !moebit_expect_range(context, "tile_tokens_dim", args->tile_tokens_dim, 1, INT32_MAX) ||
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
                              MOEBIT_I32 | MOEBIT_OPTIONAL, rows);
}

static void compose_permute(moebit_context *context, const void *opaque)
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
        .sources = moebit_data(&args->row_tokens),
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
        check_permute(context, &call))
        moebit_execute(context, compose_permute, &call);
    return moebit_end(context);
}

void moebit_permute_rows_defaults(moebit_permute_rows_args *args, size_t size)
{
    const moebit_permute_rows_args defaults = {0};
    moebit_give_defaults(args, size, &defaults, sizeof defaults);
}

static void permute_rows(moebit_context *context, const moebit_permute_rows_args *args)
{
    const moebit_tensor *permuted = &args->permuted;
    if (!moebit_expect_tensor(context, "row_map", &args->row_map, MOEBIT_I32) ||
        !moebit_expect_tensor(context, "permuted", permuted, MOEBIT_ANY_DTYPE) ||
        !moebit_expect_matrix(context, "expanded", &args->expanded, MOEBIT_ONLY(permuted->dtype),
                              moebit_elements(&args->row_map), moebit_tensor_cols(permuted)))
        return;
    const moebit_permute_rows_job job = {
        .rows = moebit_elements(&args->row_map),
        .cols = moebit_tensor_cols(permuted) * (int64_t)moebit_dtype_size(permuted->dtype),
        .slots = moebit_tensor_cols(&args->row_map),
        .map_stride = moebit_stride(&args->row_map),
        .row_map = args->row_map.data,
        .inverse = args->inverse,
        .expanded = args->expanded.data,
        .permuted = permuted->data,
        .expanded_stride = moebit_stride_bytes(&args->expanded),
        .permuted_stride = moebit_stride_bytes(permuted),
        .permuted_rows = moebit_tensor_rows(permuted),
    };
    if (!args->inverse)
        moebit_fill(context, permuted, 0);
    MOEBIT_RUN(context, permute_rows, &job);
}

moebit_status moebit_permute_rows(moebit_context *context, const moebit_permute_rows_args *args)
{
    moebit_permute_rows_args call;
    moebit_permute_rows_defaults(&call, sizeof call);
    if (moebit_begin(context, "permute_rows") && moebit_adopt(context, &call, sizeof call, args))
        permute_rows(context, &call);
    return moebit_end(context);
}
