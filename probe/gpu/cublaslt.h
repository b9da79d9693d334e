/* cuBLASLt's scaled matmul. */
#ifndef MOEBIT_PROBE_GPU_CUBLASLT_H
#define MOEBIT_PROBE_GPU_CUBLASLT_H

#include "probe/device.h"

#define PROBE_WORKSPACE_BYTES (32 << 20)

/* Such as 130100; 0 if it does not load, or the build has no header for it. */
size_t probe_cublaslt_version(void);

/* All memory is the device's, and the scales are in cuBLASLt's order, with their linear shapes. */
moebit_status probe_cublaslt_matmul(const moebit_dot_args *args, void *workspace,
                                    moebit_error *error);

#endif
