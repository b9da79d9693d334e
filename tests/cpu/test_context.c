/* The choice of instruction set, and the backend's threads among the caller's. */
#include "tests/cpu/dots.h"

#include "tests/support/samples.h"

#include <fenv.h>

#define CALLERS 4

TEST(an_instruction_set_is_used_or_refused)
{
    const moebit_isa best = moebit_context_settings(variants[variant_count - 1])->isa;
#ifdef __x86_64__
    assert_int_equal(IS_ONE_OF(best, MOEBIT_ISA_AVX2, MOEBIT_ISA_AVX512),
                     __builtin_cpu_supports("avx2") != 0);
    assert_int_equal(best == MOEBIT_ISA_AVX512, __builtin_cpu_supports("avx512vnni") != 0);
#endif
    EACH_CHOICE (isa, isa) {
        if (isa == MOEBIT_ISA_AUTO)
            continue;
        const bool present = isa == MOEBIT_ISA_C || isa == best ||
                             (isa == MOEBIT_ISA_AVX2 && best == MOEBIT_ISA_AVX512);
        moebit_context_config config;
        moebit_context_defaults(&config, sizeof config);
        config.isa = isa;
        moebit_context *made = NULL;
        assert_int_equal(moebit_context_create(&config, &made, NULL),
                         present ? MOEBIT_OK : MOEBIT_UNSUPPORTED);
        if (made)
            assert_int_equal(moebit_context_settings(made)->isa, isa);
        moebit_context_destroy(made);
    }
}

/* Its sums round, and the tuned kernel changes the rounding mode for them. */
static moebit_dot_args rounding_dot(const char *numerics)
{
    const matrix a = {MOEBIT_FORMAT_NVFP4, random_codes(new_matrix(MOEBIT_DTYPE_U8, 200, 64)),
                      uniform(new_matrix(MOEBIT_DTYPE_U8, 200, 8), 1, 0x7E)};
    return dot_of(a, a, numerics);
}

TEST(calls_from_the_threads_of_a_parallel_region)
{
    const moebit_dot_args args = rounding_dot("hopper");
    assert_ok(moebit_dot(context, &args));
    moebit_context *own[CALLERS];
    moebit_dot_args calls[CALLERS];
    moebit_status statuses[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        own[i] = new_context(MOEBIT_BACKEND_CPU, MOEBIT_ISA_AUTO, 1 + i % 3);
        calls[i] = args;
        calls[i].d = new_like(args.d);
    }
#pragma omp parallel for num_threads(CALLERS)
    for (int i = 0; i < CALLERS; i++)
        statuses[i] = moebit_dot(own[i], &calls[i]);
    for (int i = 0; i < CALLERS; i++) {
        moebit_context_destroy(own[i]);
        assert_int_equal(statuses[i], MOEBIT_OK);
        assert_same("d", calls[i].d, args.d);
    }
}

static bool rounds_upward(void)
{
    static volatile const float one = 1, tiny = 0x1p-30f;
    const volatile float sum = one + tiny;
    return sum > 1;
}

/* Sets the mode of each thread that a variant will use, and counts those that had another. */
static int switch_rounding(int from, int to)
{
    int changed = 0;
#pragma omp parallel num_threads(3) reduction(+ : changed)
    {
        changed += rounds_upward() != (from == FE_UPWARD);
        fesetround(to);
    }
    fesetround(to); /* LLVM's OpenMP restores this thread's mode, and hands it to the workers */
    return changed;
}

TEST(workers_ignore_and_keep_their_rounding_mode)
{
    const moebit_dot_args exact = rounding_dot("exact"), hopper = rounding_dot("hopper");
    switch_rounding(FE_TONEAREST, FE_UPWARD);
    if (switch_rounding(FE_UPWARD, FE_UPWARD) != 0) { /* as under Valgrind */
        switch_rounding(FE_UPWARD, FE_TONEAREST);
        skip();
    }
    assert_dots_agree(exact);
    assert_dots_agree(hopper);
    assert_int_equal(switch_rounding(FE_UPWARD, FE_TONEAREST), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_instruction_set_is_used_or_refused),
        cmocka_unit_test(calls_from_the_threads_of_a_parallel_region),
        cmocka_unit_test(workers_ignore_and_keep_their_rounding_mode),
    };
    return RUN_AGAINST_REF(tests);
}
