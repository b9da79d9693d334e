/* For a build without cuBLAS's headers. session->cublas stays NULL, so no product is asked for. */
#include "bench/gpu.h"

void bench_cublas_open(bench_session *session, void *stream)
{
    (void)stream;
    session->options->notice("this build has no cuBLAS: no baseline, and the floor is memory only");
}

void bench_cublas_close(bench_session *session)
{
    (void)session;
}

void bench_cublas_gemm(bench_session *session, const bench_gemm *gemm)
{
    (void)session, (void)gemm;
}

void bench_cublas_gemm_fp8(bench_session *session, const bench_gemm *gemm)
{
    (void)session, (void)gemm;
}
