#include "common/runtime/shapes.h"

void moebit_pack_topk_defaults(moebit_pack_topk_args *args, size_t size)
{
    const moebit_pack_topk_args defaults = {0};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static void pack_topk(moebit_context *context, const moebit_pack_topk_args *args)
{
    const moebit_pack_topk_job job = {
        .rows = moebit_tensor_rows(&args->topk_ids),
        .cols = moebit_tensor_cols(&args->topk_ids),
        .inverse = args->inverse,
        .ids = moebit_view_of(&args->topk_ids),
        .weights = moebit_view_of(&args->topk_weights),
        .packed = moebit_view_of(&args->packed),
    };
    if (moebit_expect_tensor(context, "topk_ids", &args->topk_ids, MOEBIT_INDICES) &&
        moebit_expect_matrix(context, "topk_weights", &args->topk_weights, MOEBIT_FLOATS, job.rows,
                             job.cols) &&
        moebit_expect_matrix(context, "packed", &args->packed, MOEBIT_I32, job.rows, job.cols) &&
        (args->inverse || moebit_expect_indices(context, "topk_ids", &args->topk_ids,
                                                MOEBIT_MAX_EXPERTS, "experts at most")))
        MOEBIT_RUN(context, pack_topk, &job);
}

moebit_status moebit_pack_topk(moebit_context *context, const moebit_pack_topk_args *args)
{
    moebit_pack_topk_args call;
    moebit_pack_topk_defaults(&call, sizeof call);
    if (moebit_begin(context, "pack_topk") && moebit_adopt(context, &call, sizeof call, args))
        pack_topk(context, &call);
    return moebit_end(context);
}
