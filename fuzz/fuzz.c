#include "fuzz/fuzz.h"

#include "tests/support/choices.h"
#include "validate/judge/compare.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SEED_BYTES 8
#define PATCH_HEAD 5
#define LONGEST_PATCH 16

moebit_error fuzz_error;

void fuzz_fail(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    abort();
}

void fuzz_require(moebit_status status)
{
    if (status != MOEBIT_OK)
        fuzz_fail("%s", fuzz_error.message);
}

static bool open_subject(moebit_backend backend, moebit_isa isa, moebit_subject *subject)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = backend;
    config.isa = isa;
    config.threads = 1;
    snprintf(subject->name, sizeof subject->name, "%s/%s",
             moebit_choice_name("backend", (int)backend), moebit_choice_name("isa", (int)isa));
    return moebit_context_create(&config, &subject->context, NULL) == MOEBIT_OK;
}

const moebit_panel *fuzz_panel(void)
{
    static moebit_panel panel;
    if (panel.count)
        return &panel;
    EACH_CHOICE (isa, isa)
        if (isa != MOEBIT_ISA_AUTO)
            panel.count += open_subject(MOEBIT_BACKEND_CPU, isa, &panel.subjects[panel.count]);
    if (!panel.count || !open_subject(MOEBIT_BACKEND_REF, MOEBIT_ISA_AUTO, &panel.reference))
        fuzz_fail("cannot open the backends");
    panel.fast = panel.subjects[panel.count - 1];
    return &panel;
}

moebit_tensor fuzz_view(const moebit_file *file, const char *name)
{
    moebit_tensor tensor;
    fuzz_require(moebit_file_view(file, name, &tensor, &fuzz_error));
    return tensor;
}

void fuzz_expect_same(const char *what, moebit_tensor expected, moebit_tensor got)
{
    if (!moebit_present(&expected))
        return;
    if (moebit_count_bytes(&expected) != moebit_count_bytes(&got))
        fuzz_fail("%s has another size", what);
    moebit_difference difference = moebit_compare(&expected, &got);
    if (difference.count == 0)
        return;
    char text[256];
    moebit_describe_difference(&expected, &got, &difference, text, sizeof text);
    fuzz_fail("%s: %s", what, text);
}

static void patch(const moebit_file *file, const uint8_t *data, size_t size)
{
    const moebit_entry *entries[MOEBIT_MAX_FIELDS];
    size_t count = 0;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));)
        if (at->bytes)
            entries[count++] = at;
    for (size_t next = 0; count && next + PATCH_HEAD < size;) {
        const uint8_t *head = data + next;
        const moebit_entry *entry = entries[head[0] % count];
        size_t offset = (size_t)(head[1] | head[2] << 8 | head[3] << 16);
        next += PATCH_HEAD;
        for (size_t i = 0; i <= head[4] % LONGEST_PATCH && next < size; i++)
            ((uint8_t *)entry->data)[(offset + i) % entry->bytes] = data[next++];
    }
}

static moebit_selftest_group choose_suite(const char *name, uint64_t seed)
{
    moebit_selftest_group suite, kinds[16];
    uint64_t count = 0;
    for (int i = 0; moebit_selftest_group_at(i, &suite); i++)
        if (!suite.tuned && strcmp(suite.operation->name, name) == 0)
            kinds[count++] = suite;
    if (count == 0)
        fuzz_fail("there is no operation %s", name);
    return kinds[seed % count];
}

void fuzz_operation(const char *name, const uint8_t *data, size_t size, fuzz_check *check)
{
    uint64_t seed = 0;
    for (size_t i = 0; i < SEED_BYTES && i < size; i++)
        seed |= (uint64_t)data[i] << 8 * i;
    moebit_selftest_group suite = choose_suite(name, seed);
    moebit_round round;
    fuzz_require(moebit_draw_round(&suite, seed, 0, &round, &fuzz_error));
    if (size > SEED_BYTES)
        patch(round.generator.file, data + SEED_BYTES, size - SEED_BYTES);
    const char *copy = getenv("MOEBIT_FUZZ_SAVE");
    if (copy)
        fuzz_require(moebit_file_save(round.generator.file, copy, &fuzz_error));

    moebit_round_result finding;
    fuzz_require(moebit_cross_check(fuzz_panel(), &round, &finding, &fuzz_error));
    if (finding.outcome > MOEBIT_REFUSED)
        fuzz_fail("%s on %s: %s", suite.name, finding.subject->name, finding.cause.message);
    if (finding.outcome == MOEBIT_AGREED && check)
        check(round.generator.file, finding.expected);
    moebit_file_close(finding.expected);
    moebit_file_close(round.generator.file);
}

moebit_file *fuzz_open(const uint8_t *data, size_t size)
{
    int descriptor = memfd_create("input", MFD_CLOEXEC);
    if (descriptor < 0 || write(descriptor, data, size) != (ssize_t)size)
        fuzz_fail("cannot make a file in memory");
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    moebit_file *file = NULL;
    *fuzz_error.message = '\0';
    moebit_status status = moebit_file_open(path, &file, &fuzz_error);
    if (status != MOEBIT_OK && (file || !*fuzz_error.message))
        fuzz_fail("a refusal left a file, or no message");
    close(descriptor);
    return file;
}
