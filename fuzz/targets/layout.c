/* Every kind of layout across the backends. Swizzled scales and arranged weights must come back. */
#include "fuzz/fuzz.h"

#include "io/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void set_number(moebit_file *file, const char *key, int64_t value)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    fuzz_require(moebit_file_set(file, key, text, &fuzz_error));
}

static void undo(moebit_file *file, const moebit_file *results)
{
    bool scales = strcmp(moebit_file_get(file, "kind"), "swizzle") == 0;
    if (!scales && strcmp(moebit_file_get(file, "kind"), "weights") != 0)
        return;
    moebit_file *inverse = NULL, *restored = NULL;
    fuzz_require(moebit_file_alias(file, &inverse, &fuzz_error));
    fuzz_require(
        moebit_file_set(inverse, "kind", scales ? "unswizzle" : "restore_weights", &fuzz_error));
    if (scales) {
        moebit_tensor linear = fuzz_view(file, "x_scale");
        set_number(inverse, "rows", linear.shape[linear.rank - 2]);
        set_number(inverse, "cols", linear.shape[linear.rank - 1]);
    }
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));) {
        moebit_entry input = *at;
        input.name = moebit_bare_name(at->name);
        fuzz_require(moebit_file_link(inverse, &input, &fuzz_error));
    }
    fuzz_require(
        moebit_case_run(fuzz_panel()->fast.context, inverse, NULL, &restored, &fuzz_error));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(results, at));)
        fuzz_expect_same(at->name, fuzz_view(file, moebit_bare_name(at->name)),
                         fuzz_view(restored, at->name));
    moebit_file_close(restored);
    moebit_file_close(inverse);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_operation("layout", data, size, undo);
    return 0;
}
