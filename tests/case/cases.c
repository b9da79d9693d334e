#include "tests/case/cases.h"

#include "validate/case/elements.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_FILES 4096
#define MAX_TEXT (1 << 18)

moebit_error error;

static moebit_file *files[MAX_FILES];
static int file_count;
static char directory[] = "scratch-XXXXXX";

void expect_error(moebit_status got, moebit_status want, const char *words, const char *file,
                  int line)
{
    if (got != want || (got != MOEBIT_OK && !strstr(error.message, words)))
        fail_case("%s:%d: status %d (%s), not %d (%s)", file, line, got, got ? error.message : "",
                  want, words);
}

int enter_directory(void **state)
{
    return !mkdtemp(directory) || chdir(directory) != 0 ? -1 : open_ref(state);
}

int enter_on_cpu(void **state)
{
    int failed = enter_directory(state);
    moebit_context_destroy(context);
    context = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1);
    return failed;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    return remove(path);
}

int leave_directory(void **state)
{
    while (file_count > 0)
        moebit_file_close(files[--file_count]);
    close_backend(state);
    return chdir("..") != 0 ? -1 : nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

moebit_file *kept(moebit_file *file)
{
    assert_true(file_count < MAX_FILES);
    return files[file_count++] = file;
}

moebit_file *opened(const char *path)
{
    moebit_file *file = NULL;
    assert_done(moebit_file_open(path, &file, &error));
    return kept(file);
}

const char *vector_path(const char *name)
{
    size_t size = sizeof MOEBIT_TEST_DIR + strlen(name) + 32;
    char *path = scratch(size);
    snprintf(path, size, "%s/vectors/%s.safetensors", MOEBIT_TEST_DIR, name);
    return path;
}

moebit_file *vector(const char *name)
{
    return opened(vector_path(name));
}

moebit_file *with_keys(moebit_file *file, const char *keys)
{
    char key[64];
    char value[64];
    for (int length = 0; sscanf(keys, " %63[^=]=%63s%n", key, value, &length) == 2; keys += length)
        assert_done(moebit_case_set(file, key, value, &error));
    assert_string_equal(keys, "");
    return file;
}

moebit_file *generated(const char *op, const char *keys, const char *shape, int64_t tokens)
{
    moebit_file *file = NULL;
    assert_done(moebit_case_create(op, NULL, &file, &error));
    moebit_generate_options options;
    moebit_generate_defaults(&options, sizeof options);
    options.shape = shape;
    options.tokens = tokens;
    options.data = MOEBIT_DATA_GAUSSIAN;
    assert_done(moebit_case_generate(with_keys(kept(file), keys), &options, &error));
    return file;
}

moebit_file *results_of(const moebit_file *file, bool stages, bool results_only)
{
    moebit_run_options options;
    moebit_run_defaults(&options, sizeof options);
    options.stages = stages;
    options.results_only = results_only;
    moebit_file *result = NULL;
    assert_done(moebit_case_run(context, file, &options, &result, &error));
    return kept(result);
}

moebit_report report_on(const moebit_file *file)
{
    moebit_report report = {.size = sizeof report};
    assert_done(moebit_case_check(context, file, &report, &error));
    return report;
}

moebit_tensor view_of(const moebit_file *file, const char *name)
{
    moebit_tensor tensor;
    assert_done(moebit_file_view(file, name, &tensor, &error));
    if (!moebit_present(&tensor))
        fail_case("there is no tensor %s", name);
    return tensor;
}

void copy_tensor(moebit_file *to, const char *name, moebit_tensor tensor)
{
    size_t bytes = moebit_count_bytes(&tensor);
    const void *copy = memcpy(scratch(bytes), tensor.data, bytes);
    assert_done(moebit_file_add(to, name, &tensor, &error));
    memcpy(tensor.data, copy, bytes);
}

moebit_tensor editable(moebit_file *file, const char *name)
{
    copy_tensor(file, name, view_of(file, name));
    return view_of(file, name);
}

bool same_bytes(moebit_tensor a, moebit_tensor b)
{
    return moebit_count_bytes(&a) == moebit_count_bytes(&b) &&
           memcmp(a.data, b.data, moebit_count_bytes(&a)) == 0;
}

void write_bytes(const char *path, const void *bytes, size_t size)
{
    unlink(path); /* an earlier file of this name may still be mapped */
    FILE *stream = fopen(path, "wb");
    if (!stream || fwrite(bytes, 1, size, stream) != size || fclose(stream) != 0)
        fail_case("cannot write %s", path);
}

const char *read_text(const char *path)
{
    char *text = scratch(MAX_TEXT);
    FILE *stream = fopen(path, "rb");
    if (!stream)
        fail_case("cannot read %s", path);
    text[fread(text, 1, MAX_TEXT - 1, stream)] = '\0';
    fclose(stream);
    return text;
}

const char *write_raw(const char *header, size_t data_bytes)
{
    size_t length = strlen(header);
    uint8_t *bytes = scratch(8 + length + data_bytes);
    for (size_t i = 0; i < 8 + length + data_bytes; i++) {
        if (i < 8)
            bytes[i] = (uint8_t)((uint64_t)length >> (8 * i));
        else
            bytes[i] = i < 8 + length ? (uint8_t)header[i - 8] : (uint8_t)(i - 8 - length);
    }
    write_bytes("raw.safetensors", bytes, 8 + length + data_bytes);
    return "raw.safetensors";
}
