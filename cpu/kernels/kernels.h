/* The kernels of one instruction set; cpu/cpu.h says what each does. */
#ifndef MOEBIT_CPU_KERNELS_H
#define MOEBIT_CPU_KERNELS_H

#include "cpu/cpu.h"
#include "cpu/kernels/simd.h"

moebit_cpu_span KERNEL(evaluate), KERNEL(amax), KERNEL(quantize), KERNEL(gate_up), KERNEL(activate),
    KERNEL(down), KERNEL(finalize), KERNEL(norm);

moebit_cpu_init KERNEL(init);

extern const moebit_cpu_gemm KERNEL(gemm_nvfp4), KERNEL(gemm_general);

#endif
