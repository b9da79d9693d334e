#include "cpu/kernels/kernels.h"

#include "cpu/kernels/functions.h"
#include "cpu/kernels/views.h"
#include "ref/evaluate.h"

static vfloat function_of(moebit_function function, vfloat x)
{
    if (function == MOEBIT_FUNCTION_RCP_APPROX)
        return v_rcp_approx(x);
    if (function == MOEBIT_FUNCTION_EX2_APPROX)
        return v_ex2_approx(x);
    if (function == MOEBIT_FUNCTION_TANH_APPROX)
        return v_tanh_approx(x);
    if (function == MOEBIT_FUNCTION_EXP)
        return v_exp(x);
    if (function == MOEBIT_FUNCTION_TANH)
        return v_tanh_exact(x);
    if (function == MOEBIT_FUNCTION_ROUND_BF16)
        return v_round_to(MOEBIT_DTYPE_BF16, x);
    if (function == MOEBIT_FUNCTION_ROUND_F16)
        return v_round_to(MOEBIT_DTYPE_F16, x);
    if (function == MOEBIT_FUNCTION_ROUND_E4M3)
        return v_e4m3_decode(v_e4m3_encode(x));
    if (function == MOEBIT_FUNCTION_ROUND_E5M2)
        return v_e5m2_decode(v_e5m2_encode(x));
    if (function == MOEBIT_FUNCTION_ROUND_E2M1)
        return v_e2m1_decode(v_e2m1_encode(x));
    for (int i = 0; i < LANES; i++)
        x[i] = moebit_function_of(function, x[i]);
    return x;
}

void KERNEL(evaluate)(const void *any, int64_t row, int64_t first, int64_t end)
{
    const moebit_evaluate_job *job = any;
    for (int64_t col = first; col < end; col += LANES)
        v_store(job->y, row, col, end - col,
                function_of(job->function, v_load(job->x, row, col, end - col)));
}
