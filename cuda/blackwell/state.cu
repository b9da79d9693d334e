/* Choosing the native kernels, checking them before first use, and hearing of their faults. */
#define MOEBIT_APPROX_AS_MODELS
#include "cuda/blackwell/approximations.cuh"
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/blackwell/first_use.h"

#include <stdio.h>
#include <stdlib.h>

namespace moebit::blackwell
{

constexpr int least_twin_capability = 90; /* they use its bulk copies */

/* So few that each block takes several tiles, and so reuses its stages and accumulators. */
constexpr int first_use_blocks = 2;

constexpr char remedy[] = "Select the portable kernels with isa c (--isa c), which give the same "
                          "bits, and report what `moebit probe` finds";

/* Without a name if there are none. */
static kernel_set choose_kernels([[maybe_unused]] moebit_isa isa, [[maybe_unused]] int capability)
{
#ifdef MOEBIT_HAVE_TWINS
    if (isa == MOEBIT_ISA_SM100_TWINS)
        return sm100_twin_kernels();
    if (isa == MOEBIT_ISA_SM120_TWINS)
        return sm120_twin_kernels();
#endif
#ifdef MOEBIT_HAVE_SM100
    if (isa == MOEBIT_ISA_AUTO && (capability == 100 || capability == 103))
        return sm100_kernels();
#endif
#ifdef MOEBIT_HAVE_SM120
    if (isa == MOEBIT_ISA_AUTO && (capability == 120 || capability == 121))
        return sm120_kernels();
#endif
    return {};
}

/* A call is in progress on the context, so the check runs on a second one. That shares the stream
 * and what the state points to, and has its own workspace and error. */
static bool passes(moebit_context *context, moebit_first_use_check *check, moebit_format format,
                   moebit_format tokens)
{
    moebit_context *subject = static_cast<moebit_context *>(calloc(1, sizeof *subject));
    if (!subject)
        return moebit_fail(context, MOEBIT_OUT_OF_MEMORY, "out of memory");
    subject->config = context->config;
    subject->backend = context->backend;
    subject->backend.close = nullptr;
    cuda_state state = *state_of(context);
    state.multiprocessors = first_use_blocks;
    subject->state = &state;
    char cause[MOEBIT_FIRST_USE_CAUSE_BYTES];
    const moebit_status status = check(subject, format, tokens, cause);
    moebit_context_destroy(subject);
    if (status == MOEBIT_OK)
        return true;
    if (status != MOEBIT_DEVICE_ERROR)
        return moebit_fail(context, status, "%s", cause);
    return moebit_fail(context, MOEBIT_DEVICE_ERROR, "the %s fail their first use for %s: %s. %s",
                       state.native->kernels.name, moebit_choice_name("format", format), cause,
                       remedy);
}

bool passes_first_use(moebit_context *context, const moebit_matrices &weights)
{
    const moebit_format format = kernel_format(weights.plain.format);
    unsigned &checked = state_of(context)->native->checked_formats[is_padded(weights)];
    const unsigned bit = 1u << format;
    if (checked & bit)
        return true;
    if (!expect_no_capture(context, "check a kernel for its first use"))
        return false;
    checked |= bit; /* since the check packs weights itself */
    if (!passes(context, moebit_check_experts, format,
                is_padded(weights) ? weights.partner : format))
        checked &= ~bit;
    return moebit_ok(context);
}

/* If they differ, the experts kernels only multiply, and the stages between run the models. */
bool check_approximations(moebit_context *context)
{
    native_state &native = *state_of(context)->native;
    launch(context, compare_approximations, cover(1 << compared_bits),
           &native.approximations_differ, native.planted == planted_fault::other_ex2);
    if (!moebit_ok(context) || !check(context, cudaStreamSynchronize(stream_of(context)),
                                      "compare the approximate instructions with their models"))
        return false;
    if (native.approximations_differ)
        context->backend.fused_layer = nullptr;
    if (native.approximations_differ && native.kernels.name) {
        (void)snprintf(native.name, sizeof native.name, "%s, with ex2 and rcp in software",
                       native.kernels.name);
        native.kernels.name = native.name;
    }
    return true;
}

/* Any choice of kernels needs those that are built as this file is. */
static bool can_load_kernels(moebit_context *context)
{
    cudaFuncAttributes attributes;
    const cudaError_t error = cudaFuncGetAttributes(&attributes, compare_approximations);
    state_of(context)->starts_early = error == cudaSuccess && attributes.ptxVersion >= 90;
    if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorUnsupportedPtxVersion &&
        error != cudaErrorJitCompilerNotFound && error != cudaErrorJitCompilationDisabled)
        return check(context, error, "load a kernel");
    (void)cudaGetLastError();
    return moebit_fail(
        context, MOEBIT_UNSUPPORTED,
        "this build has no machine code for sm_%d: %s. Build with MOEBIT_CUDA_ARCHS=all and a "
        "CUDA Toolkit that knows this GPU%s",
        state_of(context)->capability, cudaGetErrorString(error),
        error == cudaErrorUnsupportedPtxVersion ? ", or update the driver to this Toolkit's" : "");
}

void open(moebit_context *context)
{
    if (!can_load_kernels(context))
        return;
    cuda_state &state = *state_of(context);
    const moebit_isa isa = context->config.isa;
    const kernel_set kernels = choose_kernels(isa, state.capability);
    if (!kernels.name && (isa == MOEBIT_ISA_SM100_TWINS || isa == MOEBIT_ISA_SM120_TWINS)) {
        moebit_fail(context, MOEBIT_UNSUPPORTED,
                    "this build has no twins; add them to MOEBIT_CUDA_ARCHS");
        return;
    }
    if (!kernels.name && (state.uses_sm90 || !state.starts_early))
        return; /* the models are sm_90's own, and code for older GPUs runs them */
    if (kernels.name && state.capability < least_twin_capability) {
        moebit_fail(context, MOEBIT_UNSUPPORTED,
                    "the %s need sm_%d or later, and this GPU is sm_%d", kernels.name,
                    least_twin_capability, state.capability);
        return;
    }
    void *pinned = nullptr;
    if (!check(context, cudaMallocHost(&pinned, sizeof(native_state)), "allocate pinned memory"))
        return;
    state.native = static_cast<native_state *>(pinned);
    *state.native = {kernels, fault::none, {}, planted_fault::none, false, {}};
    const bool compared = check_approximations(context);
    if (!kernels.name)
        close(context);
    else if (compared) /* quantizing needs no weights, and must not wait for the host later */
        passes(context, moebit_check_conversion, MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4);
}

void close(moebit_context *context)
{
    native_state *&native = state_of(context)->native;
    if (native && cudaFreeHost(native) != cudaSuccess)
        (void)cudaGetLastError();
    native = nullptr;
}

void report_fault(moebit_context *context)
{
    native_state *native = state_of(context)->native;
    const fault reported = native ? native->report : fault::none;
    if (reported == fault::none)
        return;
    native->report = fault::none;
    moebit_fail(context, MOEBIT_DEVICE_ERROR, "in a kernel, %s", describe(reported));
}

} // namespace moebit::blackwell
