/* The probes' kernels. Each runs on the null stream, with tensors in device memory. */
#ifndef MOEBIT_PROBE_GPU_LAUNCH_H
#define MOEBIT_PROBE_GPU_LAUNCH_H

#include "moebit/dot.h"
#include "moebit/evaluate.h"

#include <cuda_runtime_api.h>

/* The status too if the Toolkit was too old for an instruction. */
#define PROBE_NOT_BUILT cudaErrorNoKernelImageForDevice

typedef struct probe_launch {
    cudaError_t status;
    const char *fault; /* what the kernel itself reported, or NULL */
} probe_launch;

typedef probe_launch probe_multiplier(const moebit_dot_args *args, bool as_layer);
typedef probe_launch probe_evaluator(const moebit_evaluate_args *args);

MOEBIT_LINKAGE probe_multiplier probe_launch_mma;
MOEBIT_LINKAGE probe_multiplier probe_launch_wgmma;
MOEBIT_LINKAGE probe_multiplier probe_launch_scaled_mma_twin;
MOEBIT_LINKAGE probe_multiplier probe_launch_tcgen05_twin;
MOEBIT_LINKAGE probe_evaluator probe_launch_function;
MOEBIT_LINKAGE probe_evaluator probe_launch_narrow_twin;

/* Only with MOEBIT_HAVE_BLACKWELL. */
MOEBIT_LINKAGE probe_multiplier probe_launch_scaled_mma;
MOEBIT_LINKAGE probe_multiplier probe_launch_tcgen05;
MOEBIT_LINKAGE probe_evaluator probe_launch_narrow;

#endif
