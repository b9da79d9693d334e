/* cuBLASLt is loaded at run time, so that the command starts without it. It is column-major, so the
 * product is asked for as d^T = b a^T. */
#include "probe/gpu/cublaslt.h"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif

#define LEAST_VERSION 120900 /* the first with all the modes of scaling */

#if defined(CUBLAS_VERSION) && CUBLAS_VERSION >= LEAST_VERSION

#include "common/runtime/dynlib.h"

#define FUNCTIONS(X)                         \
    X(cublasLtGetVersion)                    \
    X(cublasLtGetStatusName)                 \
    X(cublasLtCreate)                        \
    X(cublasLtDestroy)                       \
    X(cublasLtMatmulDescInit_internal)       \
    X(cublasLtMatmulDescSetAttribute)        \
    X(cublasLtMatrixLayoutInit_internal)     \
    X(cublasLtMatmulPreferenceInit_internal) \
    X(cublasLtMatmulPreferenceSetAttribute)  \
    X(cublasLtMatmulAlgoGetHeuristic)        \
    X(cublasLtMatmul)

typedef struct library {
#define DECLARE(name) __typeof__(name) *(name);
    FUNCTIONS(DECLARE)
    cublasLtHandle_t handle;
    cublasStatus_t status; /* of the first call that failed */
    const char *last_call;
} library;

/* Makes the call unless one has failed already. */
#define CALL(lt, function, ...)                     \
    (void)((lt)->status == CUBLAS_STATUS_SUCCESS && \
           ((lt)->last_call = #function, (lt)->status = (lt)->function(__VA_ARGS__)))

#define DESCRIBE(lt, product, attribute, value)                                                   \
    CALL(lt, cublasLtMatmulDescSetAttribute, product, CUBLASLT_MATMUL_DESC_##attribute, &(value), \
         sizeof(value))

static bool load(library *lt)
{
    static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so",
                                        "/usr/local/cuda/lib64/libcublasLt.so", NULL};
    void *loaded = moebit_load_library(names);
    bool found = true;
#define FIND(name) found = found && moebit_find_function(loaded, #name, &lt->name);
    FUNCTIONS(FIND)
    return found;
}

size_t probe_cublaslt_version(void)
{
    library lt;
    return load(&lt) ? lt.cublasLtGetVersion() : 0;
}

static int32_t scale_mode(moebit_format format, const moebit_tensor *data,
                          const moebit_tensor *scales)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    if (format == MOEBIT_FORMAT_MXFP8)
        return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    if (format != MOEBIT_FORMAT_FP8_BLOCK)
        return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    return moebit_tensor_rows(scales) == moebit_tensor_rows(data)
               ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
               : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

static void describe_product(library *lt, const moebit_dot_args *args, cublasLtMatmulDesc_t product)
{
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const int32_t a_mode = scale_mode(args->a_format, &args->a, &args->a_scale);
    const int32_t b_mode = scale_mode(args->b_format, &args->b, &args->b_scale);
    CALL(lt, cublasLtMatmulDescInit_internal, product, sizeof *product, CUBLAS_COMPUTE_32F,
         CUDA_R_32F);
    DESCRIBE(lt, product, TRANSA, transposed);
    DESCRIBE(lt, product, A_SCALE_MODE, b_mode);
    DESCRIBE(lt, product, A_SCALE_POINTER, args->b_scale.data);
    DESCRIBE(lt, product, B_SCALE_MODE, a_mode);
    DESCRIBE(lt, product, B_SCALE_POINTER, args->a_scale.data);
}

static void describe_matrix(library *lt, const moebit_tensor *tensor, cublasLtMatrixLayout_t layout)
{
    const bool packed = tensor->dtype == MOEBIT_DTYPE_U8;
    const int64_t cols = moebit_tensor_cols(tensor) * (packed ? 2 : 1);
    const cudaDataType narrow = packed ? CUDA_R_4F_E2M1 : CUDA_R_8F_E4M3;
    CALL(lt, cublasLtMatrixLayoutInit_internal, layout, sizeof *layout,
         tensor->dtype == MOEBIT_DTYPE_F32 ? CUDA_R_32F : narrow, (uint64_t)cols,
         (uint64_t)moebit_tensor_rows(tensor), cols);
}

static moebit_status multiply(library *lt, const moebit_dot_args *args, void *workspace,
                              moebit_error *error)
{
    const uint64_t workspace_bytes = PROBE_WORKSPACE_BYTES;
    const float one = 1, zero = 0;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t a, b, d;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t choice;
    int choices = 0;
    describe_product(lt, args, &product);
    describe_matrix(lt, &args->a, &a);
    describe_matrix(lt, &args->b, &b);
    describe_matrix(lt, &args->d, &d);
    CALL(lt, cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
    CALL(lt, cublasLtMatmulPreferenceSetAttribute, &preference,
         CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, sizeof workspace_bytes);
    CALL(lt, cublasLtMatmulAlgoGetHeuristic, lt->handle, &product, &b, &a, &d, &d, &preference, 1,
         &choice, &choices);
    if (lt->status == CUBLAS_STATUS_NOT_SUPPORTED ||
        (lt->status == CUBLAS_STATUS_SUCCESS && choices == 0))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "cuBLASLt has no kernel for this GPU");
    CALL(lt, cublasLtMatmul, lt->handle, &product, &one, args->b.data, &b, args->a.data, &a, &zero,
         args->d.data, &d, args->d.data, &d, &choice.algo, workspace, workspace_bytes, NULL);
    if (lt->status != CUBLAS_STATUS_SUCCESS)
        return moebit_error_set(error, MOEBIT_DEVICE_ERROR, "%s gave %s", lt->last_call,
                                lt->cublasLtGetStatusName(lt->status));
    return MOEBIT_OK;
}

moebit_status probe_cublaslt_matmul(const moebit_dot_args *args, void *workspace,
                                    moebit_error *error)
{
    library lt = {0};
    if (!load(&lt) || lt.cublasLtGetVersion() < LEAST_VERSION)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "no cuBLASLt of version 12.9 or later is on the library path");
    CALL(&lt, cublasLtCreate, &lt.handle);
    moebit_status status = multiply(&lt, args, workspace, error);
    if (lt.handle)
        (void)lt.cublasLtDestroy(lt.handle);
    return status;
}

#else

size_t probe_cublaslt_version(void)
{
    return 0;
}

moebit_status probe_cublaslt_matmul(const moebit_dot_args *args, void *workspace,
                                    moebit_error *error)
{
    (void)args, (void)workspace;
    return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                            "this build had no header of cuBLASLt 12.9 or later");
}

#endif
