#ifndef MOEBIT_BENCH_GPU_READ_H
#define MOEBIT_BENCH_GPU_READ_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BENCH_READ_MULTIPLE 16384

/* Enqueues a read of `bytes`, a multiple of BENCH_READ_MULTIPLE, which must all be zero. */
cudaError_t bench_gpu_read(void *zeros, size_t bytes, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
