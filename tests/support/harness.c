#include "tests/support/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

moebit_context *context;

static void **blocks;
static size_t block_count, block_capacity;
static char description[512];
static uint64_t random_state;

moebit_context *new_context(moebit_backend backend, moebit_isa isa, int threads)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = backend;
    config.isa = isa;
    config.threads = threads;
    moebit_context *created = NULL;
    moebit_error error;
    if (moebit_context_create(&config, &created, &error) != MOEBIT_OK)
        fail_case("%s", error.message);
    return created;
}

int open_ref(void **state)
{
    (void)state;
    context = new_context(MOEBIT_BACKEND_REF, MOEBIT_ISA_AUTO, 0);
    return 0;
}

int open_cpu(void **state)
{
    (void)state;
    context = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1);
    return 0;
}

int close_backend(void **state)
{
    (void)state;
    begin_test();
    moebit_context_destroy(context);
    context = NULL;
    return 0;
}

void begin_test(void)
{
    while (block_count > 0)
        free(blocks[--block_count]);
    description[0] = '\0';
    random_state = 1;
}

void *scratch(size_t bytes)
{
    if (block_count == block_capacity) {
        block_capacity = 2 * block_capacity + 64;
        void **grown = realloc(blocks, block_capacity * sizeof *blocks);
        if (!grown)
            fail_case("out of memory");
        blocks = grown;
    }
    void *block = calloc(bytes ? bytes : 1, 1);
    if (!block)
        fail_case("out of memory");
    blocks[block_count++] = block;
    return block;
}

void describe(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

void fail_case(const char *format, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fail_msg("[%s] %s", description, message);
    abort();
}

void expect_status(moebit_status got, moebit_status want, const char *words, const char *file,
                   int line)
{
    const char *message = moebit_last_error(context);
    if (got != want || !strstr(message, words))
        fail_case("%s:%d: got %s \"%s\", not %s \"%s\"", file, line,
                  moebit_choice_name("status", (int)got), message,
                  moebit_choice_name("status", (int)want), words);
}

moebit_numerics *new_numerics(moebit_preset preset)
{
    moebit_numerics *numerics = scratch(sizeof *numerics);
    moebit_numerics_defaults(numerics, sizeof *numerics);
    numerics->preset = preset;
    return numerics;
}

moebit_numerics *overrides_of(const char *text)
{
    moebit_numerics *numerics = new_numerics(MOEBIT_PRESET_EXACT);
    char *copy = scratch(strlen(text) + 1);
    memcpy(copy, text, strlen(text) + 1);
    for (char *key = strtok(copy, " "); key; key = strtok(NULL, " ")) {
        char *name = strchr(key, '=');
        if (!name) {
            numerics->preset = (moebit_preset)moebit_choice_value("preset", key);
            continue;
        }
        *name++ = '\0';
        int value =
            moebit_choices(key) ? moebit_choice_value(key, name) : (int)strtol(name, NULL, 10);
        if (moebit_numerics_set(numerics, key, value) != MOEBIT_OK)
            fail_case("%s=%s is no option", key, name);
    }
    return numerics;
}

moebit_numerics *numerics_of(const char *text)
{
    moebit_numerics *numerics = overrides_of(text);
    const char *key = NULL;
    for (int i = 0; strchr(text, '=') && (key = moebit_numerics_key(i)); i++)
        moebit_numerics_set(numerics, key, moebit_numerics_in_force(numerics, key));
    return numerics;
}

void set_flushing(bool on)
{
#if defined(__x86_64__)
    _mm_setcsr(on ? _mm_getcsr() | 0x8040 : _mm_getcsr() & ~0x8040u);
#elif defined(__aarch64__)
    const uint64_t flush = 1 << 24;
    uint64_t control = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(on ? control | flush : control & ~flush));
#else
    (void)on;
#endif
}

/* The high half of Knuth's 64-bit linear congruential generator. */
uint32_t random_bits(void)
{
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(random_state >> 32);
}

int random_between(int least, int most)
{
    return least + (int)(((uint64_t)random_bits() * (uint64_t)(most - least + 1)) >> 32);
}

/* A sum of uniform values, so that the data does not depend on a libm. */
float random_normal(void)
{
    double sum = -6;
    for (int i = 0; i < 12; i++)
        sum += random_bits() * 0x1p-32;
    return (float)sum;
}
