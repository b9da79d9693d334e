/* The GPU half of the benchmark. In a build without CUDA, no_gpu.c stands in. */
#ifndef MOEBIT_BENCH_GPU_H
#define MOEBIT_BENCH_GPU_H

#include "bench/session.h"

/* Gives the timed context a stream of its own and measures the read bandwidth. With `blas`, sets
 * session->cublas or gives a notice. */
void bench_gpu_open(bench_session *session, bool blas);
void bench_gpu_close(bench_session *session);

/* The median time of the task as a graph, with the L2 cache flushed before each replay. */
void bench_gpu_time(bench_session *session, bench_task *task);

bool bench_gpu_has_fp8(const bench_session *session);

/* These only enqueue work. The products are in BF16, or in E4M3 with a BF16 result. */
void bench_gpu_copy(bench_session *session, void *to, const void *from, size_t bytes);
void bench_cublas_gemm(bench_session *session, const bench_gemm *gemm);
void bench_cublas_gemm_fp8(bench_session *session, const bench_gemm *gemm);

/* For gpu.c; `stream` is a cudaStream_t. */
void bench_cublas_open(bench_session *session, void *stream);
void bench_cublas_close(bench_session *session);

#endif
