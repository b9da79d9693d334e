#include "cpu/kernels/kernels.h"

#include "cpu/kernels/strip.h"

void KERNEL(init)(moebit_cpu_kernels *kernels)
{
    kernels->evaluate = KERNEL(evaluate);
    kernels->amax = KERNEL(amax);
    kernels->quantize = KERNEL(quantize);
    kernels->dequantize = KERNEL(dequantize);
    kernels->gate_up = KERNEL(gate_up);
    kernels->activate = KERNEL(activate);
    kernels->down = KERNEL(down);
    kernels->add_part = KERNEL(add_part);
    kernels->finalize = KERNEL(finalize);
    kernels->norm = KERNEL(norm);
    /* The parent's GEMMs go, as they read strips of another height. */
    kernels->strip_rows = STRIP_ROWS;
    kernels->measure_strip = KERNEL(measure_strip);
    kernels->gemm_count = 0;
    kernels->gemms[kernels->gemm_count++] = &KERNEL(gemm_general);
    kernels->gemms[kernels->gemm_count++] = &KERNEL(gemm_packed);
    kernels->gemms[kernels->gemm_count++] = &KERNEL(gemm_nvfp4);
}
