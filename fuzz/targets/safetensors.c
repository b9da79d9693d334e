/* The file reader, on any bytes. What it accepts must lie within the file and survive a save. */
#include "fuzz/fuzz.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void expect_within(const moebit_file *file, const moebit_file *other)
{
    for (const char *key = NULL; (key = moebit_file_next_key(file, key));) {
        const char *value = moebit_file_get(other, key);
        if (!value || strcmp(value, moebit_file_get(file, key)) != 0)
            fuzz_fail("the key %s changed", key);
    }
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        const moebit_entry *twin = moebit_file_find(other, at->name);
        if (!twin || strcmp(twin->type, at->type) != 0 || twin->rank != at->rank ||
            memcmp(twin->shape, at->shape, (size_t)at->rank * sizeof *at->shape) != 0 ||
            twin->bytes != at->bytes || (at->bytes && memcmp(twin->data, at->data, at->bytes) != 0))
            fuzz_fail("the tensor %s changed", at->name);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    moebit_file *file = fuzz_open(data, size), *copy = NULL;
    if (!file)
        return 0;
    /* A sanitizer does not see a read past the end of a mapped file. */
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        moebit_tensor view;
        if (at->bytes && !memmem(data, size, at->data, at->bytes))
            fuzz_fail("the tensor %s lies outside the file", at->name);
        if (moebit_file_view(file, at->name, &view, NULL) == MOEBIT_OK &&
            moebit_count_bytes(&view) != at->bytes)
            fuzz_fail("the view of %s has another size", at->name);
    }
    char path[48];
    snprintf(path, sizeof path, "copy-%ld.safetensors", (long)getpid());
    fuzz_require(moebit_file_save(file, path, &fuzz_error));
    moebit_status status = moebit_file_open(path, &copy, &fuzz_error);
    unlink(path);
    fuzz_require(status);
    expect_within(file, copy);
    expect_within(copy, file);
    moebit_file_close(copy);
    moebit_file_close(file);
    return 0;
}
