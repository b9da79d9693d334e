/* The real GPU: carries a probe's tensors there, launches its kernel and fetches the results. */
#include "probe/gpu/cublaslt.h"
#include "probe/gpu/launch.h"

#include "common/jobs/operand.h"
#include "validate/case/elements.h"
#include "validate/case/staging.h"

#include <stdio.h>
#include <stdlib.h>

/* A result that a kernel leaves unwritten is then a NaN that no model gives. */
#define POISON 0xff

#ifdef MOEBIT_HAVE_BLACKWELL
#define NATIVE(launcher) launcher
#else
#define NATIVE(launcher) NULL
#endif

static moebit_staging start(const probe_device *device)
{
    return (moebit_staging){.context = device->state,
                            .buffer_checks = {.guarded = true, .poison = POISON}};
}

static moebit_status cuda_status(cudaError_t status, moebit_error *error)
{
    if (status == cudaSuccess)
        return MOEBIT_OK;
    if (status == PROBE_NOT_BUILT)
        return moebit_error_set(error, MOEBIT_UNSUPPORTED, "this build has no kernel for this GPU");
    return moebit_error_set(error, MOEBIT_DEVICE_ERROR, "%s", cudaGetErrorString(status));
}

static moebit_status launch_status(probe_launch launch, moebit_error *error)
{
    return launch.fault ? moebit_error_set(error, MOEBIT_DEVICE_ERROR, "%s", launch.fault)
                        : cuda_status(launch.status, error);
}

static moebit_status finish(moebit_staging *staging, moebit_status status, moebit_error *error)
{
    if (status == MOEBIT_OK)
        status = moebit_staging_fetch(staging, error);
    if (status == MOEBIT_OK && staging->damaged)
        status = moebit_error_set(error, MOEBIT_DEVICE_ERROR, "the kernel wrote in or around %s",
                                  staging->damaged);
    moebit_staging_release(staging);
    return status;
}

static moebit_status stage_dot(moebit_staging *staging, moebit_dot_args *args, moebit_error *error)
{
    const struct {
        const char *name;
        moebit_tensor *tensor;
    } inputs[] = {{"a", &args->a},
                  {"a_scale", &args->a_scale},
                  {"b", &args->b},
                  {"b_scale", &args->b_scale},
                  {"c", &args->c}};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        MOEBIT_PROPAGATE(
            moebit_staging_add(staging, inputs[i].name, inputs[i].tensor, false, 0, error));
    return moebit_staging_add(staging, "d", &args->d, true, 0, error);
}

static moebit_status multiply(const probe_device *device, const probe_instruction *instruction,
                              bool twin, const moebit_dot_args *on_host, moebit_error *error)
{
    static probe_multiplier *const launchers[][2] = {
        [PROBE_MMA] = {probe_launch_mma},
        [PROBE_WGMMA] = {probe_launch_wgmma},
        [PROBE_SCALED_MMA] = {NATIVE(probe_launch_scaled_mma), probe_launch_scaled_mma_twin},
        [PROBE_TCGEN05] = {NATIVE(probe_launch_tcgen05), probe_launch_tcgen05_twin},
        [PROBE_TCGEN05_K96] = {NATIVE(probe_launch_tcgen05), probe_launch_tcgen05_twin},
    };
    probe_multiplier *launch = launchers[instruction->family][twin];
    if (!launch)
        return cuda_status(PROBE_NOT_BUILT, error);
    moebit_staging staging = start(device);
    moebit_dot_args args = *on_host;
    moebit_status status = stage_dot(&staging, &args, error);
    if (status == MOEBIT_OK)
        status = launch_status(launch(&args, instruction->as_layer), error);
    return finish(&staging, status, error);
}

static moebit_status evaluate(const probe_device *device, bool twin,
                              const moebit_evaluate_args *on_host, moebit_error *error)
{
    probe_evaluator *launch = probe_launch_function;
    if (on_host->function == MOEBIT_FUNCTION_ROUND_E2M1 ||
        on_host->function == MOEBIT_FUNCTION_ROUND_E8M0)
        launch = twin ? probe_launch_narrow_twin : NATIVE(probe_launch_narrow);
    if (!launch)
        return cuda_status(PROBE_NOT_BUILT, error);
    moebit_staging staging = start(device);
    moebit_evaluate_args args = *on_host;
    moebit_status status = moebit_staging_add(&staging, "x", &args.x, false, 0, error);
    if (status == MOEBIT_OK)
        status = moebit_staging_add(&staging, "y", &args.y, true, 0, error);
    if (status == MOEBIT_OK)
        status = launch_status(launch(&args), error);
    return finish(&staging, status, error);
}

/* cuBLASLt reads scale bytes in the 128x4 layout, and fp32 scales of single rows transposed. The
 * probes' shapes need no padding. Points `scales` at `ordered`. */
static void order_scales(const moebit_tensor *data, moebit_tensor *scales, uint8_t *ordered)
{
    if (!moebit_present(scales) || moebit_tensor_rows(scales) != moebit_tensor_rows(data))
        return;
    const int64_t rows = moebit_tensor_rows(scales), cols = moebit_tensor_cols(scales);
    const moebit_tensor linear = *scales;
    scales->data = ordered;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < cols; col++)
            moebit_element_put(scales,
                               scales->dtype == MOEBIT_DTYPE_F32
                                   ? col * rows + row
                                   : moebit_scale_offset(MOEBIT_SCALE_LAYOUT_128X4, cols, row, col),
                               moebit_element_bits(&linear, row * cols + col));
}

static moebit_status matmul(const probe_device *device, const moebit_dot_args *on_host,
                            moebit_error *error)
{
    moebit_dot_args args = *on_host;
    const size_t a_bytes = moebit_count_bytes(&args.a_scale);
    uint8_t *ordered = malloc(a_bytes + moebit_count_bytes(&args.b_scale) + 1);
    if (!ordered)
        return moebit_error_memory(error);
    order_scales(&args.a, &args.a_scale, ordered);
    order_scales(&args.b, &args.b_scale, ordered + a_bytes);

    moebit_staging staging = start(device);
    void *workspace = NULL;
    moebit_status status = moebit_context_status(
        staging.context, moebit_alloc(staging.context, PROBE_WORKSPACE_BYTES, &workspace), error);
    if (status == MOEBIT_OK)
        status = stage_dot(&staging, &args, error);
    if (status == MOEBIT_OK)
        status = probe_cublaslt_matmul(&args, workspace, error);
    status = finish(&staging, status, error);
    moebit_free(staging.context, workspace);
    free(ordered);
    return status;
}

static moebit_status open_context(moebit_context **context, moebit_error *error)
{
    moebit_error refusal;
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = MOEBIT_BACKEND_CUDA;
    config.isa = MOEBIT_ISA_C; /* any other refuses a GPU that differs from the models */
    moebit_status status = moebit_context_create(&config, context, &refusal);
    return status == MOEBIT_OK
               ? status
               : moebit_error_set(error, status, "probe needs a GPU: %s", refusal.message);
}

moebit_status probe_open_gpu(probe_device *device, moebit_error *error)
{
    moebit_context *context = NULL;
    MOEBIT_PROPAGATE(open_context(&context, error));
    *device = (probe_device){
        .state = context, .multiply = multiply, .evaluate = evaluate, .matmul = matmul};

    struct cudaDeviceProp gpu;
    int driver = 0;
    MOEBIT_PROPAGATE(cuda_status(
        cudaGetDeviceProperties(&gpu, moebit_context_settings(context)->device), error));
    MOEBIT_PROPAGATE(cuda_status(cudaDriverGetVersion(&driver), error));
    device->capability = 10 * gpu.major + gpu.minor;
    char cublaslt[64] = "no cuBLASLt";
    const size_t version = probe_cublaslt_version();
    if (version)
        snprintf(cublaslt, sizeof cublaslt, "cuBLASLt %zu.%zu.%zu", version / 10000,
                 version / 100 % 100, version % 100);
    snprintf(device->description, sizeof device->description,
             "%.200s, sm_%d, driver for CUDA %d.%d, built with %d.%d, %s", gpu.name,
             device->capability, driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
             CUDART_VERSION % 1000 / 10, cublaslt);
    return MOEBIT_OK;
}

void probe_close_gpu(probe_device *device)
{
    moebit_context_destroy(device->state);
}
