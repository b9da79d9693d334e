#include "cpu/kernels/kernels.h"

#include "cpu/kernels/strip.h"

const moebit_cpu_kernels KERNEL(kernels) = {
    .evaluate = KERNEL(evaluate),
    .amax = KERNEL(amax),
    .quantize = KERNEL(quantize),
    .gate_up = KERNEL(gate_up),
    .activate = KERNEL(activate),
    .down = KERNEL(down),
    .finalize = KERNEL(finalize),
    .norm = KERNEL(norm),
    .gemm_nvfp4 = &KERNEL(gemm_nvfp4),
    .gemm_general = &KERNEL(gemm_general),
    .strip_rows = STRIP_ROWS,
};
