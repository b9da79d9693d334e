/* These programs take the backend as their first argument. */
#ifndef TESTS_LIMITS_BACKEND_H
#define TESTS_LIMITS_BACKEND_H

#include "tests/support/harness.h"
#include "tests/support/skip.h"

/* Sets `context`. Otherwise the program ends, as skipped or failed. */
static inline void open_named_backend(const char *name)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = (moebit_backend)moebit_choice_value("backend", name);
    moebit_error error;
    if (moebit_context_create(&config, &context, &error) != MOEBIT_OK)
        exit(status_without_context(&error));
}

#endif
