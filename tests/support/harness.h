/* cmocka, a context for each host backend, and memory that lasts as long as a group of tests. */
#ifndef TESTS_SUPPORT_HARNESS_H
#define TESTS_SUPPORT_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "moebit/moebit.h"
#include "tests/support/choices.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* A test that takes no state. */
#define TEST(name)                 \
    static void name##_body(void); \
    static void name(void **state) \
    {                              \
        (void)state;               \
        begin_test();              \
        name##_body();             \
    }                              \
    static void name##_body(void)

#define RUN_ON_REF(tests) cmocka_run_group_tests_name("ref", tests, open_ref, close_backend)
#define RUN_ON_CPU(tests) cmocka_run_group_tests_name("cpu", tests, open_cpu, close_backend)
#define RUN_ON_HOST_BACKENDS(tests) (RUN_ON_REF(tests) + RUN_ON_CPU(tests) != 0)

/* The context under test. */
extern moebit_context *context;

int open_ref(void **state);
int open_cpu(void **state);
int close_backend(void **state);
moebit_context *new_context(moebit_backend backend, moebit_isa isa, int threads);

/* Frees the last test's scratch memory and restarts the random numbers, so tests stand alone. */
void begin_test(void);

/* Zeroed. */
void *scratch(size_t bytes);

/* Names the case at hand, for the message of a failure. */
void describe(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail_case(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define assert_ok(call) expect_status(call, MOEBIT_OK, "", __FILE__, __LINE__)
#define assert_invalid(call, words) expect_status(call, MOEBIT_INVALID, words, __FILE__, __LINE__)
void expect_status(moebit_status got, moebit_status want, const char *words, const char *file,
                   int line);

/* The preset with no override. */
moebit_numerics *new_numerics(moebit_preset preset);

/* A preset's name and overrides, as in "hopper split_k=2 rsqrt=exact". Without a name, exact. */
moebit_numerics *overrides_of(const char *text);

/* The same as a whole preset, so that a sweep may have overrides that a call does not read. */
moebit_numerics *numerics_of(const char *text);

/* Flush-to-zero and denormals-are-zero for this thread, as torch.set_flush_denormal sets them. */
void set_flushing(bool on);

uint32_t random_bits(void);
int random_between(int least, int most);
float random_normal(void);

#endif
