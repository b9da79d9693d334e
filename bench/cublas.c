/* cuBLAS, loaded at run time so that the command starts without it. It is column-major, so each
 * product is asked for as d^T = b a^T. */
#include "bench/gpu.h"

#include "common/runtime/dynlib.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <stdlib.h>

#define WORKSPACE_BYTES ((size_t)32 << 20)

#define FUNCTIONS(X)                     \
    X(cublasCreate_v2)                   \
    X(cublasDestroy_v2)                  \
    X(cublasSetStream_v2)                \
    X(cublasSetWorkspace_v2)             \
    X(cublasGemmStridedBatchedEx)        \
    X(cublasLtMatmulDescInit_internal)   \
    X(cublasLtMatmulDescSetAttribute)    \
    X(cublasLtMatrixLayoutInit_internal) \
    X(cublasLtMatmul)

typedef struct bench_cublas {
#define DECLARE(name) __typeof__(name) *(name);
    FUNCTIONS(DECLARE)
    cublasHandle_t handle;
    cudaStream_t stream;
    void *workspace;
} bench_cublas;

static bool succeeds(bench_session *session, cublasStatus_t status, const char *call)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        bench_fail(session, MOEBIT_DEVICE_ERROR, "%s failed with status %d; try --no-baselines",
                   call, (int)status);
    return bench_ok(session);
}

/* Makes the call unless something has failed already. */
#define CUBLAS(session, function, ...) \
    (void)(bench_ok(session) &&        \
           succeeds(session, (session)->cublas->function(__VA_ARGS__), #function))

static bool load(bench_cublas *cublas)
{
    static const char *const blas_names[] = {"libcublas.so.13", "libcublas.so.12", "libcublas.so",
                                             "/usr/local/cuda/lib64/libcublas.so", NULL};
    /* cuBLAS depends on its own version of cuBLASLt, whose functions a look-up finds too. */
    void *blas = moebit_load_library(blas_names);
    bool found = true;
#define FIND(name) found = found && moebit_find_function(blas, #name, &cublas->name);
    FUNCTIONS(FIND)
    return found;
}

void bench_cublas_open(bench_session *session, void *stream)
{
    bench_cublas *cublas = calloc(1, sizeof *cublas);
    if (!cublas) {
        bench_fail(session, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    if (!load(cublas) || cublas->cublasCreate_v2(&cublas->handle) != CUBLAS_STATUS_SUCCESS) {
        free(cublas);
        session->options->notice("cuBLAS did not load: no baseline, and the floor is memory only");
        return;
    }
    session->cublas = cublas;
    cublas->stream = stream;
    /* Without a workspace of ours, cuBLAS would put allocations into the graph. */
    cublas->workspace = bench_alloc(session, session->timed.context, (int64_t)WORKSPACE_BYTES);
    CUBLAS(session, cublasSetStream_v2, cublas->handle, cublas->stream);
    CUBLAS(session, cublasSetWorkspace_v2, cublas->handle, cublas->workspace, WORKSPACE_BYTES);
}

void bench_cublas_close(bench_session *session)
{
    if (session->cublas)
        (void)session->cublas->cublasDestroy_v2(session->cublas->handle);
    free(session->cublas);
}

static const float one = 1, zero = 0;

void bench_cublas_gemm(bench_session *session, const bench_gemm *gemm)
{
    const int m = (int)gemm->m, n = (int)gemm->n, k = (int)gemm->k;
    CUBLAS(session, cublasGemmStridedBatchedEx, session->cublas->handle, CUBLAS_OP_T, CUBLAS_OP_N,
           n, m, k, &one, gemm->b, CUDA_R_16BF, k, gemm->b_stride, gemm->a, CUDA_R_16BF,
           (int)gemm->a_stride, gemm->m * gemm->a_stride, &zero, gemm->d, CUDA_R_16BF, n,
           gemm->m * gemm->n, (int)gemm->batch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

void bench_cublas_gemm_fp8(bench_session *session, const bench_gemm *gemm)
{
    const bench_cublas *cublas = session->cublas;
    const uint64_t m = (uint64_t)gemm->m, n = (uint64_t)gemm->n, k = (uint64_t)gemm->k;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t a, b, d;
    CUBLAS(session, cublasLtMatmulDescInit_internal, &product, sizeof product, CUBLAS_COMPUTE_32F,
           CUDA_R_32F);
    CUBLAS(session, cublasLtMatmulDescSetAttribute, &product, CUBLASLT_MATMUL_DESC_TRANSA,
           &transposed, sizeof transposed);
    CUBLAS(session, cublasLtMatrixLayoutInit_internal, &b, sizeof b, CUDA_R_8F_E4M3, k, n, gemm->k);
    CUBLAS(session, cublasLtMatrixLayoutInit_internal, &a, sizeof a, CUDA_R_8F_E4M3, k, m,
           gemm->a_stride);
    CUBLAS(session, cublasLtMatrixLayoutInit_internal, &d, sizeof d, CUDA_R_16BF, n, m, gemm->n);
    CUBLAS(session, cublasLtMatmul, (cublasLtHandle_t)cublas->handle, &product, &one, gemm->b, &b,
           gemm->a, &a, &zero, gemm->d, &d, gemm->d, &d, NULL, cublas->workspace, WORKSPACE_BYTES,
           cublas->stream);
}
