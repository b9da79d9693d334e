/* The scalar functions that the operations are built from, element by element. */
#ifndef MOEBIT_EVALUATE_H
#define MOEBIT_EVALUATE_H

#include "moebit/context.h"
#include "moebit/tensor.h"

typedef enum moebit_function {
    /* Models of the H100's instructions. On an sm_90 GPU the instruction itself runs. */
    MOEBIT_FUNCTION_RCP_APPROX,
    MOEBIT_FUNCTION_RSQRT_APPROX,
    MOEBIT_FUNCTION_EX2_APPROX,
    MOEBIT_FUNCTION_TANH_APPROX,
    /* Correctly rounded to fp32. */
    MOEBIT_FUNCTION_EXP,
    MOEBIT_FUNCTION_TANH,
    MOEBIT_FUNCTION_ERF,
    MOEBIT_FUNCTION_RSQRT,
    /* The nearest value of a narrow type, as the quantizers convert; E8M0 rounds |x| up. */
    MOEBIT_FUNCTION_ROUND_BF16,
    MOEBIT_FUNCTION_ROUND_F16,
    MOEBIT_FUNCTION_ROUND_E4M3,
    MOEBIT_FUNCTION_ROUND_E5M2,
    MOEBIT_FUNCTION_ROUND_E2M1,
    MOEBIT_FUNCTION_ROUND_E8M0,
} moebit_function;

typedef struct moebit_evaluate_args {
    size_t size;
    moebit_function function;
    moebit_tensor x; /* float [R, K] */
    moebit_tensor y; /* out: F32 [R, K] */
} moebit_evaluate_args;

MOEBIT_API void moebit_evaluate_defaults(moebit_evaluate_args *args, size_t size);
MOEBIT_API moebit_status moebit_evaluate(moebit_context *context, const moebit_evaluate_args *args);

#endif
