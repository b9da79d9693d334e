#include "common/runtime/shapes.h"

void moebit_permute_rows_defaults(moebit_permute_rows_args *args, size_t size)
{
    const moebit_permute_rows_args defaults = {0};
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static void permute_rows(moebit_context *context, const moebit_permute_rows_args *args)
{
    const moebit_tensor *permuted = &args->permuted;
    if (!moebit_expect_tensor(context, "row_map", &args->row_map, MOEBIT_I32) ||
        !moebit_expect_tensor(context, "permuted", permuted, MOEBIT_ANY_DTYPE) ||
        !moebit_expect_matrix(context, "expanded", &args->expanded, MOEBIT_ONLY(permuted->dtype),
                              moebit_elements(&args->row_map), moebit_tensor_cols(permuted)) ||
        !moebit_expect_indices(context, "row_map", &args->row_map, moebit_tensor_rows(permuted),
                               "permuted rows"))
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
