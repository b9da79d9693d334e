/* The scalar functions, applied to a matrix. */
#ifndef MOEBIT_REF_EVALUATE_H
#define MOEBIT_REF_EVALUATE_H

#include "common/jobs/evaluate.h"
#include "common/numerics/approx.h"
#include "common/numerics/elementary.h"

MOEBIT_INLINE float moebit_function_of(moebit_function function, float x)
{
    switch (function) {
    case MOEBIT_FUNCTION_RCP_APPROX:
        return moebit_rcp_approx(x);
    case MOEBIT_FUNCTION_RSQRT_APPROX:
        return moebit_rsqrt_approx(x);
    case MOEBIT_FUNCTION_EX2_APPROX:
        return moebit_ex2_approx(x);
    case MOEBIT_FUNCTION_TANH_APPROX:
        return moebit_tanh_approx(x);
    case MOEBIT_FUNCTION_EXP:
        return moebit_exp(x);
    case MOEBIT_FUNCTION_TANH:
        return moebit_tanh_exact(x);
    case MOEBIT_FUNCTION_ERF:
        return moebit_erf(x);
    case MOEBIT_FUNCTION_RSQRT:
        return moebit_rsqrt(x);
    case MOEBIT_FUNCTION_ROUND_BF16:
        return moebit_round_to(MOEBIT_DTYPE_BF16, x);
    case MOEBIT_FUNCTION_ROUND_F16:
        return moebit_round_to(MOEBIT_DTYPE_F16, x);
    case MOEBIT_FUNCTION_ROUND_E4M3:
        return moebit_e4m3_decode(moebit_e4m3_encode(x));
    case MOEBIT_FUNCTION_ROUND_E5M2:
        return moebit_e5m2_decode(moebit_e5m2_encode(x));
    case MOEBIT_FUNCTION_ROUND_E2M1:
        return moebit_e2m1_decode(moebit_e2m1_encode(x));
    case MOEBIT_FUNCTION_ROUND_E8M0:
        return moebit_e8m0_decode(moebit_e8m0_encode_up(x));
    }
    return NAN;
}

MOEBIT_INLINE void moebit_evaluate_at(const moebit_evaluate_job *job, int64_t row, int64_t col)
{
    moebit_store(job->y, row, col,
                 moebit_function_of(job->function, moebit_load(job->x, row, col)));
}

#endif
