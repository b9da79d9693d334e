/* The exit status of a test that cannot run. Only the lack of a GPU or of CUDA excuses it, as in
 * skip.sh, and with MOEBIT_REQUIRE_GPU set nothing does. */
#ifndef TESTS_SUPPORT_SKIP_H
#define TESTS_SUPPORT_SKIP_H

#include "moebit/base.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SKIPPED 77

static inline int status_without_gpu(void)
{
    const char *required = getenv("MOEBIT_REQUIRE_GPU");
    if (!required || !*required)
        return SKIPPED;
    fputs("MOEBIT_REQUIRE_GPU is set, but there is no GPU that this test can use\n", stderr);
    return EXIT_FAILURE;
}

/* After moebit_context_create() has failed. */
static inline int status_without_context(const moebit_error *refusal)
{
    fprintf(stderr, "%s\n", refusal->message);
    const bool absent = strstr(refusal->message, "context: no CUDA device") ||
                        strstr(refusal->message, "context: this build has no cuda backend");
    return absent ? status_without_gpu() : EXIT_FAILURE;
}

#endif
