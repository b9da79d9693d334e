/* These programs take the backend as their first argument. */
#ifndef TESTS_LIMITS_BACKEND_H
#define TESTS_LIMITS_BACKEND_H

#include "tests/support/harness.h"

#define SKIPPED 77

/* Sets `context`. False if this machine lacks the backend. */
static inline bool open_named_backend(const char *name)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = (moebit_backend)moebit_choice_value("backend", name);
    moebit_status status = moebit_context_create(&config, &context, NULL);
    assert_true(status == MOEBIT_OK || status == MOEBIT_UNSUPPORTED);
    return status == MOEBIT_OK;
}

#endif
