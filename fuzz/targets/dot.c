/* Dot products in every tensor-core model, across the backends and against the oracle. */
#include "fuzz/fuzz.h"

#include "tests/oracle/oracle.h"

#define ORACLE_PRODUCTS 8000 /* it is slow, and the largest cases add nothing */

static void ask_oracle(moebit_file *file, const moebit_file *first_results)
{
    moebit_tensor a = fuzz_view(file, "a"), d = fuzz_view(first_results, "out.d");
    if (moebit_count_elements(&d) * moebit_tensor_cols(&a) > ORACLE_PRODUCTS)
        return;
    moebit_numerics *numerics = NULL;
    moebit_file *results = NULL;
    moebit_dot_args *args = fuzz_oracle_arguments(file, &numerics, &results);
    if (!args)
        return;
    args->numerics = numerics;
    args->d = new_like(d);
    oracle_dot(args);
    fuzz_expect_same("d", args->d, fuzz_view(results, "out.d"));
    moebit_file_close(results);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation("dot", data, size, ask_oracle);
    return 0;
}
