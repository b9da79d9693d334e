/* What the probes of both Blackwell families share. Each is a template over the library's wrappers
 * of the instructions or their twins. */
#ifndef MOEBIT_PROBE_GPU_BLACKWELL_CUH
#define MOEBIT_PROBE_GPU_BLACKWELL_CUH

#include "cuda/blackwell/setup.cuh"
#include "probe/gpu/fragments.cuh"

namespace moebit::probe
{

using blackwell::instruction_setup;
using blackwell::mma_kind;

__host__ __device__ inline bool fills_instruction(const moebit_tensor &data)
{
    return data.dtype != MOEBIT_DTYPE_U8 || data.shape[1] == blackwell::instruction_bytes;
}

__host__ __device__ inline mma_kind kind_of(const moebit_dot_args &args)
{
    if (args.a_scale.dtype == MOEBIT_DTYPE_NONE)
        return args.a.shape[1] == blackwell::instruction_bytes ? mma_kind::f8f6f4 : mma_kind::f16;
    if (args.a_format == MOEBIT_FORMAT_NVFP4)
        return mma_kind::mxf4nvf4;
    return args.a_scale.shape[1] == 2 ? mma_kind::mxf4 : mma_kind::mxf8f6f4;
}

/* A row's scales, from the lowest byte on. */
__device__ inline uint32_t load_scales(const moebit_tensor &scales, int row)
{
    uint32_t word = 0;
    for (int i = 0; i < scales.shape[1]; i++)
        word |= uint32_t{static_cast<const uint8_t *>(scales.data)[row * scales.shape[1] + i]}
                << 8 * i;
    return word;
}

/* Runs a kernel to its end, and asks it for the fault that it may have reported. */
inline probe_launch run_reporting(void (*kernel)(moebit_dot_args, instruction_setup),
                                  const moebit_dot_args *args, unsigned blocks, unsigned threads,
                                  size_t twin_bytes)
{
    constexpr size_t report_bytes = 256; /* keeps what follows aligned */
    char *memory = nullptr;
    blackwell::fault fault = blackwell::fault::none;
    cudaError_t status = cudaMalloc(&memory, report_bytes + blocks * twin_bytes);
    if (status == cudaSuccess)
        status = cudaMemcpy(memory, &fault, sizeof fault, cudaMemcpyHostToDevice);
    if (status == cudaSuccess) {
        kernel<<<blocks, threads>>>(
            *args, blackwell::make_setup(reinterpret_cast<blackwell::fault *>(memory),
                                         memory + report_bytes));
        status = cudaGetLastError();
    }
    if (status == cudaSuccess)
        status = cudaMemcpy(&fault, memory, sizeof fault, cudaMemcpyDeviceToHost);
    (void)cudaFree(memory);
    return {status, fault == blackwell::fault::none ? nullptr : describe(fault)};
}

} // namespace moebit::probe

#endif
