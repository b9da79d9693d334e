/* OpenBLAS, loaded at run time so that the command starts without it. */
#ifndef MOEBIT_BENCH_OPENBLAS_H
#define MOEBIT_BENCH_OPENBLAS_H

#include "bench/session.h"

typedef struct bench_openblas bench_openblas;

/* Sets session->openblas, which free() releases, or gives a notice. */
void bench_openblas_open(bench_session *session);

const char *bench_openblas_kernel(const bench_openblas *library);

/* For a batch of one. */
void bench_openblas_sgemm(const bench_openblas *library, const bench_gemm *gemm);
void bench_openblas_dgemm(const bench_openblas *library, const bench_gemm *gemm);

#endif
