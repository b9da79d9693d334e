/* The kernels of one instruction set; cpu/cpu.h says what each does. */
#ifndef MOEBIT_CPU_KERNELS_H
#define MOEBIT_CPU_KERNELS_H

#include "cpu/cpu.h"
#include "cpu/kernels/simd.h"

moebit_cpu_span KERNEL(evaluate), KERNEL(amax), KERNEL(quantize), KERNEL(dequantize),
    KERNEL(gate_up), KERNEL(activate), KERNEL(down), KERNEL(add_part), KERNEL(finalize),
    KERNEL(norm);

moebit_cpu_init KERNEL(init);

extern const moebit_cpu_gemm KERNEL(gemm_nvfp4), KERNEL(gemm_packed), KERNEL(gemm_general);

void KERNEL(measure_strip)(const moebit_matrices *matrices, uint8_t *strip);

/* Has the general GEMM compute the listed routes of a tile. `scratch` is its own. */
static inline void run_general(const moebit_cpu_tile *tile, const int32_t *routes, int32_t count,
                               int64_t first_col, int64_t end_col, void *scratch)
{
    moebit_cpu_tile part;
    part.job = tile->job;
    part.expert = tile->expert;
    part.count = count;
    part.scratch = scratch;
    for (int32_t i = 0; i < count; i++) {
        part.routes[i] = tile->routes[routes[i]];
        part.sums[i] = tile->sums[routes[i]];
    }
    KERNEL(gemm_general).run(&part, first_col, end_col);
}

#endif
