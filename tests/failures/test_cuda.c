/* A CUDA error at each call of the runtime. With the argument "real", the GPU's memory is used up
 * and a kernel is given a bad address instead, which wants the GPU to itself. */
#include "tests/failures/command.h"
#include "tests/support/allocations.h"
#include "tests/support/calls.h"
#include "tests/support/samples.h"
#include "tests/support/skip.h"

#include <cuda_runtime_api.h>
#include <string.h>

#define ON_GPU " --backend cuda "
#define BAD_INPUT 2
#define GPU_FAILED 3
#define MAX_BALLAST 256

static int countdown = -1;
static bool stays_broken, reached;
static cudaError_t injected;
static int device_blocks;

static bool breaks(void)
{
    if (countdown < 0 || (reached && !stays_broken) || (countdown > 0 && countdown--))
        return false;
    return reached = true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
#define MAY_FAIL(name, arguments, ...)                        \
    WRAP(cudaError_t, name, __VA_ARGS__)                      \
    {                                                         \
        return breaks() ? injected : __real_##name arguments; \
    }
MAY_FAIL(cudaGetDevice, (device), int *device)
MAY_FAIL(cudaStreamSynchronize, (stream), cudaStream_t stream)
MAY_FAIL(cudaLaunchKernelExC, (config, kernel, arguments), const cudaLaunchConfig_t *config,
         const void *kernel, void **arguments)
MAY_FAIL(cudaFuncSetAttribute, (kernel, which, value), const void *kernel,
         enum cudaFuncAttribute which, int value)
MAY_FAIL(cudaMemcpyAsync, (to, from, bytes, kind, stream), void *to, const void *from, size_t bytes,
         enum cudaMemcpyKind kind, cudaStream_t stream)
MAY_FAIL(cudaMemsetAsync, (to, byte, bytes, stream), void *to, int byte, size_t bytes,
         cudaStream_t stream)

WRAP(cudaError_t, cudaMalloc, void **memory, size_t bytes)
{
    cudaError_t status = breaks() ? injected : __real_cudaMalloc(memory, bytes);
    device_blocks += status == cudaSuccess;
    return status;
}

WRAP(cudaError_t, cudaFree, void *memory)
{
    device_blocks -= memory != NULL;
    return __real_cudaFree(memory);
}
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

static const use uses[] = {
    {.line = "run layer --numerics hopper --results-only -o out/file" ON_GPU},
    {.line = "run layer --stages -o out/file" ON_GPU},
    {.line = "check cases/codes.safetensors" ON_GPU},
    {.line = "run layer --ranks 2 --parallel ep -o out/file" ON_GPU},
};

/* Memory runs out once, or the GPU fails for good. */
TEST(an_error_at_any_call_gives_a_status_and_leaks_nothing)
{
    for (int i = 0; i < 2 * COUNT(uses); i++) {
        begin_use(uses[i / 2]);
        stays_broken = i % 2;
        injected = stays_broken ? cudaErrorLaunchFailure : cudaErrorMemoryAllocation;
        int call = 0;
        for (reached = true; reached; call++) {
            describe("%s at call %d", cudaGetErrorName(injected), call);
            countdown = call;
            reached = false;
            expect_no_leak(run_use);
            countdown = -1;
            if (device_blocks != 0)
                fail_case("%s: %d blocks of the GPU leak", uses[i / 2].line, device_blocks);
            expect_usual_or_refused(stays_broken ? GPU_FAILED : BAD_INPUT,
                                    reached ? cudaGetErrorString(injected) : NULL);
        }
        print_message("%d calls: %s\n", call - 1, uses[i / 2].line);
        assert_true(call > 10);
    }
}

TEST(a_full_gpu_gives_a_status_and_recovers)
{
    void *ballast[MAX_BALLAST];
    int count = 0;
    begin_use(uses[0]);
    for (size_t bytes = (size_t)1 << 40; bytes >= 256; bytes /= 2)
        while (count < MAX_BALLAST && cudaMalloc(&ballast[count], bytes) == cudaSuccess)
            count++;
    (void)cudaGetLastError();
    run_use();
    const int status = last_exit_status();
    while (count > 0)
        cudaFree(ballast[--count]);
    assert_int_equal(status, BAD_INPUT);
    expect_usual_or_refused(BAD_INPUT, "out of memory");
    assert_int_equal(device_blocks, 0);
    run_use();
    expect_usual_or_refused(0, NULL);
}

/* It spoils the process's use of the GPU, so it comes last. */
TEST(a_kernel_that_faults_gives_a_status)
{
    begin_use(uses[0]);
    moebit_context *gpu = new_context(MOEBIT_BACKEND_CUDA, MOEBIT_ISA_AUTO, 1);
    moebit_quantize_args args =
        quantize_args_for(MOEBIT_FORMAT_MXFP8, normal(new_matrix(MOEBIT_DTYPE_BF16, 1, 32), 1), "");
    args.x.data = args.data.data = args.scale.data = (void *)4096;
    moebit_status status = moebit_quantize(gpu, &args);
    assert_int_equal(status == MOEBIT_OK ? moebit_synchronize(gpu) : status, MOEBIT_DEVICE_ERROR);
    assert_non_null(strstr(moebit_last_error(gpu), cudaGetErrorString(cudaErrorIllegalAddress)));
    moebit_context_destroy(gpu);
    run_use();
    assert_int_equal(last_exit_status(), GPU_FAILED);
    expect_usual_or_refused(GPU_FAILED, "");
    assert_int_equal(device_blocks, 0);
}

int __wrap_main(int count, char **words) /* NOLINT(bugprone-reserved-identifier) */
{
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0)
        return status_without_gpu();
    const struct CMUnitTest injected_tests[] = {
        cmocka_unit_test(an_error_at_any_call_gives_a_status_and_leaks_nothing),
    };
    const struct CMUnitTest real_tests[] = {
        cmocka_unit_test(a_full_gpu_gives_a_status_and_recovers),
        cmocka_unit_test(a_kernel_that_faults_gives_a_status),
    };
    return count > 1 && strcmp(words[1], "real") == 0
               ? cmocka_run_group_tests(real_tests, make_inputs, leave_directory)
               : cmocka_run_group_tests(injected_tests, make_inputs, leave_directory);
}
