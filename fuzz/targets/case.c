/* The case reader, on any bytes. A case is refused with a message, or `cpu` and `ref` agree. */
#include "fuzz/fuzz.h"

#include <stdlib.h>

/* A few bytes can ask for gigabytes of results, which is valid and teaches nothing. */
#define LARGEST_SIZE 2048

static bool is_modest(const moebit_file *file)
{
    static const char *const sizes[] = {"rows", "cols", "alignment", "tile_tokens_dim",
                                        "num_experts"};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        const char *text = moebit_file_get(file, sizes[i]);
        if (text && strtoll(text, NULL, 10) > LARGEST_SIZE)
            return false;
    }
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        for (int axis = 0; at->bytes == 0 && axis < at->rank; axis++)
            if (at->shape[axis] > LARGEST_SIZE)
                return false;
    return true;
}

static void try_case(const moebit_file *file)
{
    const moebit_panel *panel = fuzz_panel();
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));)
        moebit_case_misspelling(file, key);
    moebit_report report = {.size = sizeof report};
    moebit_case_check(panel->fast.context, file, &report, NULL);

    moebit_run_options options = {.size = sizeof options, .stages = true};
    moebit_file *results = NULL;
    *fuzz_error.message = '\0';
    if (moebit_case_run(panel->fast.context, file, &options, &results, &fuzz_error) != MOEBIT_OK) {
        if (results || !*fuzz_error.message)
            fuzz_fail("a refusal left results, or no message");
        return;
    }
    fuzz_require(moebit_case_check(panel->reference.context, results, &report, &fuzz_error));
    if (report.verdict != MOEBIT_VERDICT_IDENTICAL)
        fuzz_fail("ref and cpu differ: %s", report.detail);
    moebit_file_close(results);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    moebit_file *file = fuzz_open(data, size);
    if (file && is_modest(file))
        try_case(file);
    moebit_file_close(file);
    return 0;
}
