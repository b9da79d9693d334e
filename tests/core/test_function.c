/* The conversions and the correctly rounded functions against MPFR.
 *
 * With --exhaustive [FUNCTION] it checks all 2^32 inputs, which takes minutes, and lists those
 * whose results lie closest to a rounding boundary. */
#include "tests/oracle/oracle.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define RUN_BITS 16
#define RUN (1 << RUN_BITS)

/* Far more than the error of any libm's double functions. */
#define LIBM_MARGIN 0x1p-46
#define HARD_MARGIN 0x1p-49

static bool exhaustive;
static const char *only_function;
static float inputs[RUN], outputs[RUN];

static const char *name_of(moebit_function function)
{
    return moebit_choice_name("function", (int)function);
}

static void evaluate(moebit_function function, int count)
{
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = function;
    args.x = moebit_tensor_2d(inputs, MOEBIT_DTYPE_F32, 1, count);
    args.y = moebit_tensor_2d(outputs, MOEBIT_DTYPE_F32, 1, count);
    assert_ok(moebit_evaluate(context, &args));
}

/* NaN for a function that libm lacks. */
static double estimate(moebit_function function, double x)
{
    if (function == MOEBIT_FUNCTION_EXP)
        return exp(x);
    if (function == MOEBIT_FUNCTION_TANH)
        return tanh(x);
    if (function == MOEBIT_FUNCTION_ERF)
        return erf(x);
    return function == MOEBIT_FUNCTION_RSQRT ? 1 / sqrt(x) : NAN;
}

static bool is_settled(double y, double margin)
{
    return (float)(y * (1 - margin)) == (float)(y * (1 + margin));
}

/* libm decides where it is sure to be right, since MPFR would take days over all inputs. */
static uint32_t expected_bits(moebit_function function, float x)
{
    double y = estimate(function, x);
    if (is_settled(y, LIBM_MARGIN))
        return bits_of((float)y);
    if (exhaustive && !isnan(y) && !is_settled(y, HARD_MARGIN))
        printf("hard for %s: 0x%08x\n", name_of(function), bits_of(x));
    return encode(&F32, oracle_function(function, x));
}

static void check_output(moebit_function function, int i, uint32_t want)
{
    if (bits_of(outputs[i]) != want)
        fail_case("%s(%a = 0x%08x) is 0x%08x, not 0x%08x", name_of(function), inputs[i],
                  bits_of(inputs[i]), bits_of(outputs[i]), want);
}

/* Every function here is monotone within a run, so equal ends decide all that lies between. */
static void check_between(moebit_function function, int low, uint32_t low_bits, int high,
                          uint32_t high_bits)
{
    if (low_bits == high_bits || high - low == 1) {
        for (int i = low; i < high; i++)
            check_output(function, i, low_bits);
        check_output(function, high, high_bits);
        return;
    }
    int middle = (low + high) / 2;
    uint32_t middle_bits = expected_bits(function, inputs[middle]);
    check_between(function, low, low_bits, middle, middle_bits);
    check_between(function, middle, middle_bits, high, high_bits);
}

static void check_run(moebit_function function, int count)
{
    evaluate(function, count);
    check_between(function, 0, expected_bits(function, inputs[0]), count - 1,
                  expected_bits(function, inputs[count - 1]));
}

/* In each binade: every tie of every narrow type, its two neighbours, and a value in between. */
static void check_sample(moebit_function function)
{
    for (uint32_t binade = 0; binade < 512; binade++) {
        int count = 0;
        for (uint32_t high = binade << 23; high >> 23 == binade && count < 8192; high += 1 << 12) {
            const uint32_t low[] = {0, 1, (uint32_t)random_between(2, 0xffe), 0xfff};
            for (int i = 0; i < COUNT(low); i++)
                inputs[count++] = float_of(high | low[i]);
        }
        check_run(function, count);
    }
}

static void check_all_inputs(moebit_function function)
{
    for (uint32_t run = 0; run < 1u << (32 - RUN_BITS); run++) {
        for (uint32_t i = 0; i < RUN; i++)
            inputs[i] = float_of(run << RUN_BITS | i);
        check_run(function, RUN);
    }
    printf("%s: all 2^32 inputs are right\n", name_of(function));
    fflush(stdout);
}

TEST(conversions_and_functions_round_correctly)
{
    int checked = 0;
    EACH_CHOICE (function, f) {
        if (IS_ONE_OF(f, MOEBIT_FUNCTION_RCP_APPROX, MOEBIT_FUNCTION_RSQRT_APPROX,
                      MOEBIT_FUNCTION_EX2_APPROX,
                      MOEBIT_FUNCTION_TANH_APPROX)) /* see test_approx.c */
            continue;
        if (only_function && strcmp(only_function, name_of(f)) != 0)
            continue;
        (exhaustive ? check_all_inputs : check_sample)(f);
        checked++;
    }
    assert_int_not_equal(checked, 0);
}

static void check_with_mpfr(moebit_function function, float x)
{
    inputs[0] = x;
    evaluate(function, 1);
    check_output(function, 0, encode(&F32, oracle_function(function, x)));
}

/* From the exhaustive run. */
TEST(hardest_inputs_round_correctly)
{
    static const struct {
        moebit_function function;
        uint32_t bits[10];
    } hardest[] = {
        {MOEBIT_FUNCTION_EXP,
         {0x33800000, 0x36fdffc1, 0x377eff81, 0x383a3ef1, 0x38e69cc1, 0x39c6be5b, 0x39e5bb1d,
          0x3d1a274e, 0x3fe67199, 0x4001b249}},
        {MOEBIT_FUNCTION_EXP,
         {0x40315b33, 0x41cbf87b, 0x4288942b, 0xb3000000, 0xbae0e25c, 0xbbb70ee8, 0xbbf0edf1,
          0xbc2a461a, 0xc13d6631, 0xc16912cd}},
        {MOEBIT_FUNCTION_TANH, {0x3ac37de2, 0x3eee0566, 0x40acb4d0}},
        {MOEBIT_FUNCTION_ERF,
         {0x00aa320c, 0x32aa320c, 0x3425c046, 0x358e9d2d, 0x36aea466, 0x3940ead6, 0x39c0057d,
          0x3b25a39d, 0x407ad445}},
        {MOEBIT_FUNCTION_RSQRT, {0x013a18e3, 0x3f3a18e3, 0x7f3a18e3}},
    };
    for (int f = 0; f < COUNT(hardest); f++) {
        for (int i = 0; i < COUNT(hardest[f].bits) && hardest[f].bits[i]; i++) {
            check_with_mpfr(hardest[f].function, float_of(hardest[f].bits[i]));
            check_with_mpfr(hardest[f].function, -float_of(hardest[f].bits[i]));
        }
    }
}

/* Most arguments of a real layer are here, and no libm takes part. */
TEST(ordinary_inputs_agree_with_mpfr_alone)
{
    EACH_CHOICE (function, f)
        for (int i = 0; i < 10000 && !isnan(estimate(f, 1)); i++)
            check_with_mpfr(f, ldexpf(random_normal(), random_between(-6, 6)));
}

TEST(every_16_bit_input_is_widened_exactly)
{
    const moebit_dtype dtypes[] = {MOEBIT_DTYPE_BF16, MOEBIT_DTYPE_F16};
    for (int d = 0; d < COUNT(dtypes); d++) {
        moebit_evaluate_args args;
        moebit_evaluate_defaults(&args, sizeof args);
        args.function = d ? MOEBIT_FUNCTION_ROUND_F16 : MOEBIT_FUNCTION_ROUND_BF16;
        args.x = new_matrix(dtypes[d], 1, 1 << 16);
        args.y = new_matrix(MOEBIT_DTYPE_F32, 1, 1 << 16);
        for (int code = 0; code < 1 << 16; code++)
            set_code(args.x, 0, code, (uint64_t)code);
        assert_ok(moebit_evaluate(context, &args));
        assert_same("y", args.y, converted(args.x, MOEBIT_DTYPE_F32));
    }
}

/* The other tests round with these, because MPFR is slower. */
TEST(the_test_encoders_agree_with_mpfr)
{
    const element_type *types[] = {&BF16, &F16, &E4M3, &E5M2, &E2M1};
    for (uint32_t high = 0; high < 1 << 17; high++) {
        float x = float_of((high << 15) + (uint32_t)random_between(-1, 1) * (high % 3 == 0));
        for (int t = 0; t < COUNT(types); t++)
            assert_bits(
                round_to(types[t], x),
                oracle_function(NTH_OF(t, MOEBIT_FUNCTION_ROUND_BF16, MOEBIT_FUNCTION_ROUND_F16,
                                       MOEBIT_FUNCTION_ROUND_E4M3, MOEBIT_FUNCTION_ROUND_E5M2,
                                       MOEBIT_FUNCTION_ROUND_E2M1),
                                x));
        assert_bits(decode_e8m0(encode_e8m0_up(fabsf(x))),
                    oracle_function(MOEBIT_FUNCTION_ROUND_E8M0, x));
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest sweep[] = {cmocka_unit_test(conversions_and_functions_round_correctly)};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(conversions_and_functions_round_correctly),
        cmocka_unit_test(hardest_inputs_round_correctly),
        cmocka_unit_test(ordinary_inputs_agree_with_mpfr_alone),
        cmocka_unit_test(every_16_bit_input_is_widened_exactly),
        cmocka_unit_test(the_test_encoders_agree_with_mpfr),
    };
    exhaustive = argc > 1 && strcmp(argv[1], "--exhaustive") == 0;
    only_function = exhaustive ? argv[2] : NULL;
    return exhaustive ? RUN_ON_REF(sweep) : RUN_ON_HOST_BACKENDS(tests);
}
