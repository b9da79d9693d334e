/* Values of the public enumerations, without a meaning in their order. `name` is an enumeration's
 * type without its prefix, so a loop or a draw takes in a new value by itself. */
#ifndef TESTS_SUPPORT_CHOICES_H
#define TESTS_SUPPORT_CHOICES_H

#include "moebit/moebit.h"

static inline int choice_count(const char *key)
{
    const char *const *names = moebit_choices(key);
    int count = 1; /* no enumeration is empty */
    while (names[count])
        count++;
    return count;
}

#define EACH_CHOICE(name, value) \
    for (moebit_##name value = 0; moebit_choices(#name)[value]; (value)++)
#define NTH_CHOICE(name, n) ((moebit_##name)((int)(n) % choice_count(#name)))
#define RANDOM_CHOICE(name) ((moebit_##name)random_between(0, choice_count(#name) - 1))

static inline bool is_among(int value, const int *values, int count)
{
    for (int i = 0; i < count; i++)
        if (values[i] == value)
            return true;
    return false;
}

/* The same for values that are written out. Both NTH_ forms wrap around. */
#define LISTED(...) ((const int[]){__VA_ARGS__})
#define LISTED_COUNT(...) ((int)(sizeof LISTED(__VA_ARGS__) / sizeof(int)))
#define IS_ONE_OF(value, ...) is_among((int)(value), LISTED(__VA_ARGS__), LISTED_COUNT(__VA_ARGS__))
#define NTH_OF(n, ...) (LISTED(__VA_ARGS__)[(n) % LISTED_COUNT(__VA_ARGS__)])
#define RANDOM_OF(...) (LISTED(__VA_ARGS__)[random_between(0, LISTED_COUNT(__VA_ARGS__) - 1)])

/* The tests' own groups of values: the library's tables of traits are under test. */
#define MICROSCALED_FORMATS MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8
#define SCALED_FORMATS \
    MICROSCALED_FORMATS, MOEBIT_FORMAT_FP8_TENSOR, MOEBIT_FORMAT_FP8_TOKEN, MOEBIT_FORMAT_FP8_BLOCK

static inline bool is_flashinfer_recipe(moebit_recipe recipe)
{
    return IS_ONE_OF(recipe, MOEBIT_RECIPE_FLASHINFER, MOEBIT_RECIPE_FLASHINFER_IEEE,
                     MOEBIT_RECIPE_FLASHINFER_4OVER6, MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6);
}

static inline bool finalizes_alone(moebit_finalize_variant variant)
{
    return IS_ONE_OF(variant, MOEBIT_FINALIZE_TRTLLM, MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE,
                     MOEBIT_FINALIZE_CUTEDSL_ATOMIC);
}

static inline bool finalizes_over_ranks(moebit_finalize_variant variant)
{
    return IS_ONE_OF(variant, MOEBIT_FINALIZE_TRTLLM_ALLREDUCE, MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE,
                     MOEBIT_FINALIZE_EXPERT_NORM);
}

#endif
