#include "tests/oracle/oracle.h"

#include <math.h>
#include <mpfr.h>

typedef int (*mpfr_operation)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t);

/* One rounding to the type's precision, with its subnormals and no upper limit. */
static double rounded(const element_type *type, mpfr_operation operation, float x)
{
    MPFR_DECL_INIT(input, 24);
    mpfr_t result;
    mpfr_init2(result, type->fraction_bits + 1);
    mpfr_set_flt(input, x, MPFR_RNDN);
    int direction = operation(result, input, MPFR_RNDN);

    mpfr_exp_t usual_least = mpfr_get_emin();
    mpfr_set_emin(least_exponent(type) - type->fraction_bits + 1);
    direction = mpfr_check_range(result, direction, MPFR_RNDN);
    mpfr_subnormalize(result, direction, MPFR_RNDN);
    mpfr_set_emin(usual_least);

    double value = mpfr_get_d(result, MPFR_RNDN);
    mpfr_clear(result);
    return value;
}

static float result_in(const element_type *type, mpfr_operation operation, float x)
{
    double value = rounded(type, operation, x);
    if (isnan(value))
        return decode(type, type->nan);
    if (fabs(value) > decode(type, type->largest))
        return (float)copysign(decode(type, type->overflow), value);
    return (float)value;
}

static float power_of_two_above(float x)
{
    if (isnan(x))
        return NAN;
    MPFR_DECL_INIT(power, 1);
    mpfr_set_flt(power, fabsf(x), MPFR_RNDU);
    return (float)fmin(fmax(mpfr_get_d(power, MPFR_RNDN), 0x1p-127), 0x1p127);
}

static float instruction(moebit_function function, float x)
{
    float y = 0;
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = function;
    args.x = moebit_tensor_2d(&x, MOEBIT_DTYPE_F32, 1, 1);
    args.y = moebit_tensor_2d(&y, MOEBIT_DTYPE_F32, 1, 1);
    assert_ok(moebit_evaluate(context, &args));
    return y;
}

float oracle_function(moebit_function function, float x)
{
    switch (function) {
    case MOEBIT_FUNCTION_EXP:
        return result_in(&F32, mpfr_exp, x);
    case MOEBIT_FUNCTION_TANH:
        return result_in(&F32, mpfr_tanh, x);
    case MOEBIT_FUNCTION_ERF:
        return result_in(&F32, mpfr_erf, x);
    case MOEBIT_FUNCTION_RSQRT: /* IEEE 754 has rSqrt(-0) = -Inf, where MPFR has +Inf */
        return x == 0 ? 1 / x : result_in(&F32, mpfr_rec_sqrt, x);
    case MOEBIT_FUNCTION_ROUND_BF16:
        return result_in(&BF16, mpfr_set, x);
    case MOEBIT_FUNCTION_ROUND_F16:
        return result_in(&F16, mpfr_set, x);
    case MOEBIT_FUNCTION_ROUND_E4M3:
        return result_in(&E4M3, mpfr_set, x);
    case MOEBIT_FUNCTION_ROUND_E5M2:
        return result_in(&E5M2, mpfr_set, x);
    case MOEBIT_FUNCTION_ROUND_E2M1:
        return result_in(&E2M1, mpfr_set, x);
    case MOEBIT_FUNCTION_ROUND_E8M0:
        return power_of_two_above(x);
    case MOEBIT_FUNCTION_RCP_APPROX:
    case MOEBIT_FUNCTION_RSQRT_APPROX:
    case MOEBIT_FUNCTION_EX2_APPROX:
    case MOEBIT_FUNCTION_TANH_APPROX:
        return instruction(function, x);
    }
    oracle_unknown("function", (int)function);
}

float rcp_approx(float x)
{
    return instruction(MOEBIT_FUNCTION_RCP_APPROX, x);
}

float exp_approx(float x)
{
    return instruction(MOEBIT_FUNCTION_EX2_APPROX, x * float_of(0x3fb8aa3b));
}

float butterfly(float lanes[32], bool rising)
{
    for (int round = 0; round < 5; round++) {
        int offset = rising ? 1 << round : 16 >> round;
        for (int i = 0; i < 32; i++)
            if (i < (i ^ offset))
                lanes[i] = lanes[i ^ offset] = lanes[i] + lanes[i ^ offset];
    }
    return lanes[0];
}
