/* Failed allocations. Linking test_allocations sends a program's allocator calls here. */
#ifndef TESTS_SUPPORT_ALLOCATIONS_H
#define TESTS_SUPPORT_ALLOCATIONS_H

#include "tests/support/harness.h"

/* Begins the function that the linker option --wrap=NAME puts in the place of another. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define WRAP(type, name, ...)        \
    type __real_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__)

/* Since the program began. */
long allocation_count(void);

/* Runs `work`, and fails the test unless it gives back every block, mapping and descriptor. */
void expect_no_leak(void (*work)(void));

typedef struct shortage {
    void (*work)(void);          /* takes no scratch memory */
    void (*check)(bool refused); /* after each run */
    /* Allocations with this many callers in common are one site, and fail only at its first use in
     * the program. With 0, each allocation is a site. */
    int callers;
} shortage;

/* Runs the work with enough memory, then twice for each site: only that allocation fails, or all
 * later ones too. No run may leak. Gives the number of sites. */
int fail_at_every_site(shortage trial);

#endif
