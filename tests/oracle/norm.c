/* RMSNorm before any quantizer. Subnormals are kept. */
#include "tests/oracle/oracle.h"

#include <math.h>

static int64_t vector_width(moebit_norm_tree tree, int64_t count)
{
    int64_t width = 8;
    while (count % width &&
           (tree == MOEBIT_NORM_TREE_FLASHINFER_CUTE || tree == MOEBIT_NORM_TREE_FLASHINFER_CUDA))
        width /= 2;
    return width;
}

static int64_t thread_count(moebit_norm_tree tree, int64_t count)
{
    static const int64_t cute_limits[] = {64, 128, 3072, 6144, 16384, INT64_MAX};
    int64_t vectors = (count + 7) / 8, rung = 0;
    switch (tree ? tree : MOEBIT_NORM_TREE_BLOCK256) {
    case MOEBIT_NORM_TREE_FLASHINFER_CUTE:
        while (count > cute_limits[rung])
            rung++;
        return (int64_t)8 << rung;
    case MOEBIT_NORM_TREE_FLASHINFER_CUDA:
        vectors = count / vector_width(tree, count);
        break;
    case MOEBIT_NORM_TREE_EXPERT_NORM:
        return 128;
    case MOEBIT_NORM_TREE_BOUNDARY:
        break;
    case MOEBIT_NORM_TREE_BOUNDARY_2:
        vectors = (count + 15) / 16;
        break;
    case MOEBIT_NORM_TREE_BOUNDARY_4:
        vectors = (count + 31) / 32;
        break;
    case MOEBIT_NORM_TREE_BLOCK256:
        return 256;
    }
    return vectors > 1024 ? 1024 : (vectors + 31) / 32 * 32;
}

float oracle_rstd(const moebit_numerics *numerics, const float *values, int64_t count, float eps)
{
    moebit_norm_tree tree = numerics->norm_tree;
    int64_t width = vector_width(tree, count), threads = thread_count(tree, count);
    float lanes[32][32] = {{0}}, warps[32] = {0};
    for (int64_t i = 0; i < count; i++) {
        int64_t thread = i / width % threads;
        float *sum = &lanes[thread / 32][thread % 32];
        *sum = fmaf(values[i], values[i], *sum);
    }
    bool rising = tree == MOEBIT_NORM_TREE_FLASHINFER_CUTE;
    for (int warp = 0; warp < 32; warp++)
        warps[tree == MOEBIT_NORM_TREE_EXPERT_NORM ? 0 : warp] += butterfly(lanes[warp], rising);
    float sum = butterfly(warps, rising);
    moebit_norm_mean how = tree == MOEBIT_NORM_TREE_FLASHINFER_CUDA ? MOEBIT_NORM_MEAN_RCP
                           : tree == MOEBIT_NORM_TREE_EXPERT_NORM   ? MOEBIT_NORM_MEAN_MULTIPLY
                                                                    : MOEBIT_NORM_MEAN_DIVIDE;
    how = numerics->norm_mean ? numerics->norm_mean : how;
    float mean = how == MOEBIT_NORM_MEAN_RCP        ? sum * rcp_approx((float)count)
                 : how == MOEBIT_NORM_MEAN_MULTIPLY ? sum * (1 / (float)count)
                                                    : sum / (float)count;
    bool approximate = numerics->rsqrt == MOEBIT_ACCURACY_APPROX;
    return oracle_function(approximate ? MOEBIT_FUNCTION_RSQRT_APPROX : MOEBIT_FUNCTION_RSQRT,
                           mean + eps);
}

static float gain_at(const moebit_norm_args *args, int64_t col)
{
    return args->weight.dtype ? get(args->weight, 0, col) + args->gain_center : 1;
}

static void norm_row(const moebit_norm_args *args, int64_t row)
{
    const element_type *type = element_type_of(args->x.dtype);
    int64_t count = cols_of(args->x);
    float *h = get_row(args->x, row);
    for (int64_t i = 0; i < count; i++) {
        if (args->residual.dtype)
            h[i] += get(args->residual, row, i);
        if (args->residual_out.dtype)
            set(args->residual_out, row, i, h[i]);
        if (args->residual_rounding == MOEBIT_ORDER_BEFORE)
            h[i] = round_to(type, h[i]);
        if (args->weight_before_norm)
            h[i] *= gain_at(args, i);
    }
    float r = oracle_rstd(args->numerics, h, count, args->eps);
    for (int64_t i = 0; i < count; i++) {
        float g = args->weight_before_norm ? 1 : gain_at(args, i);
        if (args->variant == MOEBIT_NORM_WEIGHT_FIRST)
            set(args->y, row, i, round_to(type, round_to(type, h[i]) * g) * r);
        else if (args->variant == MOEBIT_NORM_ROUND_THEN_WEIGHT)
            set(args->y, row, i, round_to(type, h[i] * r) * g);
        else
            set(args->y, row, i, (h[i] * r) * g);
    }
}

void oracle_norm(const moebit_norm_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("norm_variant", (int)args->variant);
    for (int64_t row = 0; row < rows_of(args->x); row++)
        norm_row(args, row);
}
