/* Routing, across the backends and, from logits, against the oracle. */
#include "fuzz/fuzz.h"

#include "tests/oracle/oracle.h"

#include <math.h>

/* Top-k orders NaNs by their payloads, which the oracle does not keep. */
static bool has_unlike_nans(moebit_tensor logits)
{
    uint64_t seen = 0, magnitude = UINT64_MAX >> (65 - 8 * moebit_dtype_size(logits.dtype));
    for (int64_t i = 0; i < moebit_count_elements(&logits); i++) {
        if (!isnan(moebit_element_value(&logits, i)))
            continue;
        uint64_t bits = moebit_element_bits(&logits, i) & magnitude;
        if (seen && seen != bits)
            return true;
        seen = bits;
    }
    return false;
}

static void ask_oracle(moebit_file *file, const moebit_file *first_results)
{
    if (!moebit_file_find(file, "logits") || has_unlike_nans(fuzz_view(file, "logits")))
        return;
    moebit_numerics *numerics = NULL;
    moebit_file *results = NULL;
    moebit_route_args *args = fuzz_oracle_arguments(file, &numerics, &results);
    if (!args)
        return;
    args->numerics = numerics;
    args->topk_ids = new_like(fuzz_view(first_results, "out.topk_ids"));
    args->topk_weights = new_like(fuzz_view(first_results, "out.topk_weights"));
    oracle_route(args);
    fuzz_expect_same("topk_ids", args->topk_ids, fuzz_view(results, "out.topk_ids"));
    fuzz_expect_same("topk_weights", args->topk_weights, fuzz_view(results, "out.topk_weights"));
    moebit_file_close(results);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation("route", data, size, ask_oracle);
    return 0;
}
