#include "tests/support/allocations.h"

#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MAX_BLOCKS = 1 << 16,
    MAX_SITES = 1 << 16,
    MAX_FRAMES = 64,
    OWN_FRAMES = 2,
    DESCRIPTORS = 64,
};

static long count;
static long failing = -1;
static bool stays_short, refused;

static bool watching;
static void *blocks[MAX_BLOCKS];
static int block_count;

static int surveyed_callers = -1;
static uint64_t known_stacks[2 * MAX_SITES];
static int known_count;
static long sites[MAX_SITES];
static int site_count;

long allocation_count(void)
{
    return count;
}

static bool is_new_stack(void *const *frames, int depth)
{
    uint64_t hash = 1;
    for (int i = 0; i < depth; i++)
        hash = (hash ^ (uintptr_t)frames[i]) * 0x9e3779b97f4a7c15u + (hash >> 32);
    size_t slot = hash % COUNT(known_stacks);
    while (known_stacks[slot] && known_stacks[slot] != hash)
        slot = (slot + 1) % COUNT(known_stacks);
    if (known_stacks[slot])
        return false;
    assert_true(known_count++ < MAX_SITES);
    known_stacks[slot] = hash;
    return true;
}

__attribute__((noinline)) static bool refuses(void)
{
    void *frames[MAX_FRAMES];
    long nth = count++;
    bool is_new = surveyed_callers == 0;
    if (surveyed_callers > 0) {
        is_new = is_new_stack(frames, backtrace(frames, OWN_FRAMES + surveyed_callers));
        is_new_stack(frames, OWN_FRAMES + 1); /* for a later trial that looks no further */
    }
    if (is_new) {
        assert_true(site_count < MAX_SITES);
        sites[site_count++] = nth;
    }
    if (nth != failing && !(refused && stays_short))
        return false;
    errno = ENOMEM;
    return refused = true;
}

static void *held(void *block)
{
    if (watching && block) {
        assert_true(block_count < MAX_BLOCKS);
        blocks[block_count++] = block;
    }
    return block;
}

static void released(const void *block)
{
    for (int i = block_count - 1; i >= 0; i--) {
        if (blocks[i] == block) {
            blocks[i] = blocks[--block_count];
            return;
        }
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
WRAP(void *, malloc, size_t bytes)
{
    return refuses() ? NULL : held(__real_malloc(bytes));
}

WRAP(void *, calloc, size_t items, size_t bytes)
{
    return refuses() ? NULL : held(__real_calloc(items, bytes));
}

WRAP(void *, aligned_alloc, size_t step, size_t bytes)
{
    return refuses() ? NULL : held(__real_aligned_alloc(step, bytes));
}

WRAP(void *, realloc, void *old, size_t bytes)
{
    if (refuses())
        return NULL;
    released(old);
    return held(__real_realloc(old, bytes));
}

WRAP(void, free, void *block)
{
    released(block);
    __real_free(block);
}

WRAP(char *, strdup, const char *text)
{
    return refuses() ? NULL : held(__real_strdup(text));
}

WRAP(int, asprintf, char **text, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    int length = refuses() ? -1 : vasprintf(text, format, values);
    va_end(values);
    held(length < 0 ? NULL : *text);
    return length;
}

WRAP(void *, mmap64, void *at, size_t bytes, int access, int flags, int descriptor, off64_t offset)
{
    void *mapping =
        refuses() ? MAP_FAILED : __real_mmap64(at, bytes, access, flags, descriptor, offset);
    return mapping == MAP_FAILED ? mapping : held(mapping);
}

WRAP(int, munmap, void *mapping, size_t bytes)
{
    released(mapping);
    return __real_munmap(mapping, bytes);
}

WRAP(FILE *, fopen64, const char *path, const char *mode)
{
    return refuses() ? NULL : __real_fopen64(path, mode);
}

WRAP(FILE *, open_memstream, char **text, size_t *bytes)
{
    return refuses() ? NULL : __real_open_memstream(text, bytes);
}

WRAP(DIR *, opendir, const char *path)
{
    return refuses() ? NULL : __real_opendir(path);
}

WRAP(int, scandir64, const char *path, struct dirent64 ***entries,
     int (*wanted)(const struct dirent64 *),
     int (*order)(const struct dirent64 **, const struct dirent64 **))
{
    return refuses() ? -1 : __real_scandir64(path, entries, wanted, order);
}
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

static int open_descriptors(void)
{
    int open = 0;
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        open += fcntl(descriptor, F_GETFD) >= 0;
    return open;
}

/* Gives the number of the work's first allocation. */
static long run_watched(void (*work)(void), long failing_site, int callers)
{
    const int descriptors = open_descriptors();
    const long first = count;
    failing = failing_site < 0 ? -1 : first + failing_site;
    surveyed_callers = callers;
    block_count = 0;
    refused = false;
    watching = true;
    work();
    watching = stays_short = false;
    failing = surveyed_callers = -1;
    if (block_count > 0 || open_descriptors() != descriptors)
        fail_case("%d blocks and %d descriptors leak", block_count,
                  open_descriptors() - descriptors);
    return first;
}

void expect_no_leak(void (*work)(void))
{
    run_watched(work, -1, -1);
}

int fail_at_every_site(shortage trial)
{
    assert_true(trial.callers <= MAX_FRAMES - OWN_FRAMES);
    site_count = 0;
    const long first = run_watched(trial.work, -1, trial.callers);
    trial.check(false);
    for (int i = 0; i < 2 * site_count; i++) {
        describe("allocation %ld%s", sites[i / 2] - first, i % 2 ? " and the rest" : "");
        stays_short = i % 2;
        run_watched(trial.work, sites[i / 2] - first, -1);
        trial.check(refused);
    }
    return site_count;
}
