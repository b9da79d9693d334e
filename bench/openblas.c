#include "bench/openblas.h"

#include "common/runtime/dynlib.h"

#include <stdlib.h>

enum {
    ROW_MAJOR = 101,
    AS_IT_IS = 111,
    TRANSPOSED = 112
};

struct bench_openblas {
    void (*sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                  float, float *, int);
    void (*dgemm)(int, int, int, int, int, int, double, const double *, int, const double *, int,
                  double, double *, int);
    void (*set_threads)(int);
    const char *(*kernel)(void);
};

/* OpenBLAS picks a kernel by the processor's model, and a poor one if the model is new to it. */
static const char *best_kernel(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl"))
        return "SkylakeX";
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return "Haswell";
#endif
    return NULL;
}

/* OpenBLAS reads these as it is loaded. */
static bool set_environment(const bench_options *options)
{
    const char *kernel = options->blas_kernel ? options->blas_kernel : best_kernel();
    /* Its idle threads spin for 2^22 cycles instead of 2^26, and so not into the next timing. */
    return setenv("OPENBLAS_THREAD_TIMEOUT", "22", 1) == 0 &&
           (kernel ? setenv("OPENBLAS_CORETYPE", kernel, 1) : unsetenv("OPENBLAS_CORETYPE")) == 0;
}

void bench_openblas_open(bench_session *session)
{
    static const char *const names[] = {"libopenblas.so.0", "libopenblas.so", "libopenblas.dylib",
                                        NULL};
    bench_openblas *blas = malloc(sizeof *blas);
    if (!blas || !set_environment(session->options)) {
        free(blas);
        bench_fail(session, MOEBIT_OUT_OF_MEMORY, "out of memory");
        return;
    }
    void *library = moebit_load_library(names);
    if (!moebit_find_function(library, "cblas_sgemm", &blas->sgemm) ||
        !moebit_find_function(library, "cblas_dgemm", &blas->dgemm) ||
        !moebit_find_function(library, "openblas_set_num_threads", &blas->set_threads) ||
        !moebit_find_function(library, "openblas_get_corename", &blas->kernel)) {
        free(blas);
        session->options->notice("OpenBLAS was not found, so there is no baseline");
        return;
    }
    blas->set_threads(moebit_context_settings(session->timed.context)->threads);
    session->openblas = blas;
}

const char *bench_openblas_kernel(const bench_openblas *library)
{
    return library->kernel();
}

void bench_openblas_sgemm(const bench_openblas *library, const bench_gemm *gemm)
{
    library->sgemm(ROW_MAJOR, AS_IT_IS, TRANSPOSED, (int)gemm->m, (int)gemm->n, (int)gemm->k, 1,
                   gemm->a, (int)gemm->a_stride, gemm->b, (int)gemm->k, 0, gemm->d, (int)gemm->n);
}

void bench_openblas_dgemm(const bench_openblas *library, const bench_gemm *gemm)
{
    library->dgemm(ROW_MAJOR, AS_IT_IS, TRANSPOSED, (int)gemm->m, (int)gemm->n, (int)gemm->k, 1,
                   gemm->a, (int)gemm->a_stride, gemm->b, (int)gemm->k, 0, gemm->d, (int)gemm->n);
}
