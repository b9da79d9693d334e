/* The tuned kernels against the cpu backend, at sizes and scales that `moebit selftest` does not
 * reach. */
#include "tests/support/device.h"
#include "tests/support/layer.h"
#include "tests/support/skip.h"

#include <cuda_runtime_api.h>
#include <math.h>

static moebit_context *gpu;

/* One row in eight has zeros of both signs, tiny values, and now and then an infinity or a NaN. */
static moebit_tensor spiced_rows(int64_t rows, int64_t cols)
{
    const float spices[] = {0.0f, -0.0f, 0x1p-130f, -0x1p-130f, -0x1p-120f, 300, INFINITY, NAN};
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_BF16, rows, cols);
    for (int64_t row = 0; row < rows; row++) {
        const int last_spice = COUNT(spices) - (row % 64 == 63 ? 1 : 3);
        for (int64_t col = 0; col < cols; col++)
            set(x, row, col,
                row % 8 == 7 && random_between(0, 3) == 0 ? spices[random_between(0, last_spice)]
                                                          : random_normal());
    }
    return x;
}

static void assert_norm_as_on_cpu(moebit_norm_args want)
{
    moebit_norm_args got = want;
    moebit_tensor *const tensors[] = {&got.x, &got.weight,  &got.residual,    &got.global_scale,
                                      &got.y, &got.y_scale, &got.residual_out};
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = uploaded(gpu, *tensors[i]);
    assert_int_equal(moebit_norm(gpu, &got), MOEBIT_OK);
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = taken_back(gpu, *tensors[i]);
    assert_ok(moebit_norm(context, &want));
    assert_same("y_scale", got.y_scale, want.y_scale);
    assert_same("y", got.y, want.y);
    assert_same("residual_out", got.residual_out, want.residual_out);
}

/* A block of the kernel takes several rows, and a thread up to four blocks of the format. Under the
 * least global scale, a tiny element of a block with a huge one underflows to zero. */
TEST(norm_and_quantize_of_wide_rows)
{
    const int64_t widths[] = {64, 2112, 7168, 8192}, rows = 640;
    const float encodes[] = {448, 1, 0x1p-6f, 0x1p-30f, 3};
    for (int i = 0; i < COUNT(widths) * COUNT(encodes); i++) {
        const int64_t cols = widths[i / COUNT(encodes)];
        const float encode = encodes[i % COUNT(encodes)];
        describe("%d columns, global scale %a", (int)cols, encode);
        moebit_norm_args args;
        moebit_norm_defaults(&args, sizeof args);
        args.numerics = numerics_of("hopper");
        args.format = MOEBIT_FORMAT_NVFP4;
        args.scale_layout = i % 3 == 0 ? MOEBIT_SCALE_LAYOUT_128X4 : MOEBIT_SCALE_LAYOUT_LINEAR;
        args.x = spiced_rows(rows, cols);
        args.global_scale = scalar_of(encode);
        if (i % 7 != 0) {
            args.weight = new_vector(MOEBIT_DTYPE_BF16, cols);
            for (int64_t col = 0; col < cols; col++)
                set(args.weight, 0, col, random_normal() / (col % 16 == 0 ? fminf(encode, 1) : 1));
        }
        if (i % 2 == 0) {
            args.residual = spiced_rows(rows, cols);
            args.residual_out = new_like(args.x);
        }
        args.y = new_matrix(MOEBIT_DTYPE_U8, rows, cols / 2);
        args.y_scale = new_matrix(MOEBIT_DTYPE_U8, rows, cols / 16);
        assert_norm_as_on_cpu(args);
    }
}

static void assert_as_on_cpu(layer want)
{
    moebit_weights *weights = NULL;
    assert_int_equal(moebit_weights_create(gpu, &want.weights, &weights), MOEBIT_OK);
    moebit_moe_args got = want.moe;
    got.weights = weights;
    moebit_tensor *const tensors[] = {&got.x, &got.topk_ids, &got.topk_weights, &got.gemm1, &got.y};
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = uploaded(gpu, *tensors[i]);
    assert_int_equal(moebit_moe(gpu, &got), MOEBIT_OK);
    for (int i = 0; i < COUNT(tensors); i++)
        *tensors[i] = taken_back(gpu, *tensors[i]);
    moebit_weights_destroy(gpu, weights);
    run_in_place(&want);
    assert_same("gemm1", got.gemm1, want.moe.gemm1);
    assert_same("y", got.y, want.moe.y);
}

static layer new_tuned_layer(format_pair pair, const char *preset, int64_t tokens)
{
    describe("%s, %s, %d tokens", moebit_choice_name("format", (int)pair.weights), preset,
             (int)tokens);
    layer made = with_tokens(new_sized_layer(pair, MOEBIT_ACTIVATION_SILU, 512, 256), tokens);
    made.moe.numerics = numerics_of(preset);
    made.moe.y = new_like(made.moe.x);
    return made;
}

/* A lone token has a tiling of its own, and an expert with thousands of routes has several bands.
 */
TEST(layers_of_one_token_and_of_many)
{
    const format_pair pairs[] = {{MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, false},
                                 {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_BF16, false},
                                 {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, false},
                                 {MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, false}};
    for (int i = 0; i < COUNT(pairs); i++) {
        assert_as_on_cpu(new_tuned_layer(pairs[i], "hopper", 1));
        assert_as_on_cpu(new_tuned_layer(pairs[i], "hopper",
                                         11)); /* that tiling still, with two tiles an expert */
        assert_as_on_cpu(new_tuned_layer(pairs[i], "hopper", 8000));
    }
}

/* Random weights that overflow do so with both signs, which hides that one alone gives NaN here. */
TEST(split_sum_with_one_infinite_weight)
{
    const format_pair pair = {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16, false};
    const int64_t counts[] = {5, 30, 100};
    for (int i = 0; i < COUNT(counts); i++) {
        layer want = new_tuned_layer(pair, "marlin", counts[i]);
        uint8_t *codes = want.weights.w13.data, *scales = want.weights.w13_scale.data;
        for (int k = 0; k < 16; k++)
            codes[k] = k == 0 ? 0x07 : 0; /* 6, then zeros */
        scales[0] = 0xFE;
        set(want.moe.topk_ids, 0, 0, 0);
        want.moe.gemm1 =
            new_matrix(MOEBIT_DTYPE_F32, counts[i] * LAYER_TOP_K, want.weights.w13.shape[1]);
        assert_as_on_cpu(want);
        assert_true(isnan(get(want.moe.gemm1, 0, 0)));
    }
}

int main(void)
{
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0)
        return status_without_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(norm_and_quantize_of_wide_rows),
        cmocka_unit_test(layers_of_one_token_and_of_many),
        cmocka_unit_test(split_sum_with_one_infinite_weight),
    };
    gpu = new_context(MOEBIT_BACKEND_CUDA, MOEBIT_ISA_AUTO, 0);
    const int failures = RUN_ON_CPU(tests);
    moebit_context_destroy(gpu);
    return failures != 0;
}
