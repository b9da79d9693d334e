/* The judge, on drawn cases whose results are spoilt or thinned out. Whatever they hold, it must
 * give a verdict, and bits that the library made itself are never wrong. */
#include "fuzz/fuzz.h"

#include "io/safetensors.h"
#include "moebit/judge.h"
#include "validate/case/elements.h"
#include "validate/generate/random.h"
#include "validate/search/attempt.h"

#include <string.h>

#define MOST_BYTES 100000 /* a judgement takes hundreds of computations */

static moebit_random choices;

static moebit_verdict verdict_on(const moebit_file *file)
{
    moebit_judge_options options;
    moebit_judge_defaults(&options, sizeof options);
    options.exact = moebit_random_one_in(&choices, 8);
    moebit_judgement *judgement = NULL;
    fuzz_require(moebit_judge(fuzz_panel()->fast.context, file, &options, &judgement, &fuzz_error));
    moebit_verdict verdict = judgement->verdict;
    moebit_judgement_destroy(judgement);
    return verdict;
}

/* Flips one bit in a stretch of the elements. */
static void spoil(moebit_tensor tensor)
{
    int64_t count = moebit_count_elements(&tensor);
    int64_t bit =
        moebit_random_between(&choices, 0, 8 * (int64_t)moebit_dtype_size(tensor.dtype) - 1);
    int64_t first = moebit_random_between(&choices, 0, count - 1);
    int64_t last = moebit_random_between(&choices, first, count - 1);
    for (int64_t i = first; i <= last; i++)
        moebit_element_put(&tensor, i, moebit_element_bits(&tensor, i) ^ UINT64_C(1) << bit);
}

/* Gives a result another type, and perhaps fewer elements. The judge may refuse that. */
static void try_other_form(moebit_file *joined, const moebit_file *results)
{
    static const moebit_dtype types[] = {MOEBIT_DTYPE_F32, MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16,
                                         MOEBIT_DTYPE_U8,  MOEBIT_DTYPE_E4M3, MOEBIT_DTYPE_I32,
                                         MOEBIT_DTYPE_I64};
    const moebit_entry *chosen = NULL;
    int64_t seen = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));)
        if (moebit_random_one_in(&choices, ++seen))
            chosen = at;
    if (!chosen || chosen->bytes == 0)
        return;
    moebit_tensor old = fuzz_view(results, chosen->name), fresh = old;
    fresh.dtype = types[moebit_random_bits(&choices) % (sizeof types / sizeof *types)];
    if (moebit_random_one_in(&choices, 3))
        fresh =
            moebit_tensor_1d(NULL, fresh.dtype,
                             moebit_count_elements(&old) >> moebit_random_between(&choices, 0, 2));
    fuzz_require(moebit_file_add(joined, chosen->name, &fresh, &fuzz_error));
    for (int64_t i = 0; i < moebit_count_elements(&fresh); i++)
        moebit_element_put(&fresh, i, moebit_element_bits(&old, i));
    moebit_judgement *judgement = NULL;
    moebit_status status =
        moebit_judge(fuzz_panel()->fast.context, joined, NULL, &judgement, &fuzz_error);
    if (status != MOEBIT_INVALID)
        fuzz_require(status);
    moebit_judgement_destroy(judgement);
}

static void check(moebit_file *file, const moebit_file *expected)
{
    (void)expected;
    size_t bytes = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        bytes += at->bytes;
    if (bytes > MOST_BYTES)
        return;
    moebit_run_options options = {
        .size = sizeof options, .stages = moebit_random_one_in(&choices, 2), .results_only = true};
    moebit_file *results = NULL, *joined = NULL;
    if (moebit_case_run(fuzz_panel()->fast.context, file, &options, &results, &fuzz_error) !=
        MOEBIT_OK)
        return;
    fuzz_require(moebit_join_case(file, results, &joined, &fuzz_error));
    if (verdict_on(joined) != MOEBIT_VERDICT_IDENTICAL)
        fuzz_fail("the library's own results are not identical");
    fuzz_require(moebit_file_set(joined, "partial", "1", &fuzz_error));
    bool first = true;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));) {
        if (at->bytes == 0 || strstr(at->name, "permuted_idx"))
            continue;
        if (!first && moebit_random_one_in(&choices, 3))
            moebit_file_remove(joined, at->name);
        else if (moebit_random_one_in(&choices, 2))
            spoil(fuzz_view(results, at->name));
        first = false;
    }
    if (moebit_random_one_in(&choices, 4))
        try_other_form(joined, results);
    else
        verdict_on(joined);
    moebit_file_close(joined);
    moebit_file_close(results);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const operations[] = {"moe",      "moe",  "moe", "route",      "quantize",
                                             "finalize", "norm", "dot", "dequantize", "layout"};
    choices = (moebit_random){0};
    for (size_t i = 0; i < size; i++)
        choices = (moebit_random){moebit_random_bits(&choices) ^ data[i]};
    fuzz_operation(
        operations[moebit_random_bits(&choices) % (sizeof operations / sizeof *operations)], data,
        size, check);
    return 0;
}
