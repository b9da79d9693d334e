/* Quantizers, across the backends and against the oracle. */
#include "fuzz/fuzz.h"

#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"

#include <math.h>

static bool is_finite(moebit_tensor tensor)
{
    for (int64_t i = 0; moebit_present(&tensor) && i < moebit_count_elements(&tensor); i++)
        if (!isfinite(moebit_element_value(&tensor, i)))
            return false;
    return true;
}

/* The quantizers that were written in Python are defined for finite input only. */
static bool oracle_covers(const moebit_quantize_args *args)
{
    moebit_recipe recipe = args->numerics->recipe;
    bool kernel = recipe == MOEBIT_RECIPE_VLLM || (!recipe && args->format != MOEBIT_FORMAT_MXFP4 &&
                                                   args->format != MOEBIT_FORMAT_MXFP8);
    kernel |= is_flashinfer_recipe(recipe) && args->format != MOEBIT_FORMAT_FP8_BLOCK;
    if (moebit_count_elements(&args->x) == 0) /* it then writes no scale */
        return false;
    if (args->per_token_base != 0 && recipe && !is_flashinfer_recipe(recipe))
        return false;
    return moebit_format_describe(args->format)->scale_dtype != MOEBIT_DTYPE_NONE &&
           args->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR && (kernel || is_finite(args->x));
}

static void ask_oracle(moebit_file *file, const moebit_file *unused)
{
    (void)unused;
    moebit_numerics *numerics = NULL;
    moebit_file *results = NULL;
    moebit_quantize_args *args = fuzz_oracle_arguments(file, &numerics, &results);
    if (!args)
        return;
    args->numerics = numerics;
    if (oracle_covers(args)) {
        *args = with_quantize_outputs(*args);
        oracle_quantize(args);
        fuzz_expect_same("token_scale", args->token_scale, fuzz_view(results, "out.token_scale"));
        fuzz_expect_same("x_scale", args->scale, fuzz_view(results, "out.x_scale"));
        fuzz_expect_same("x", args->data, fuzz_view(results, "out.x"));
    }
    moebit_file_close(results);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation("quantize", data, size, ask_oracle);
    return 0;
}
