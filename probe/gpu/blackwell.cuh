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
    return data.dtype != MOEBIT_DTYPE_U8 || data.shape[1] >= blackwell::instruction_bytes;
}

__host__ __device__ inline mma_kind kind_of(const moebit_dot_args &args)
{
    if (args.a_scale.dtype == MOEBIT_DTYPE_NONE)
        return args.a.shape[1] == blackwell::instruction_bytes ? mma_kind::f8f6f4 : mma_kind::f16;
    if (args.a_format == MOEBIT_FORMAT_NVFP4)
        return mma_kind::mxf4nvf4;
    return args.a_scale.shape[1] == 2 ? mma_kind::mxf4 : mma_kind::mxf8f6f4;
}

/* Neither zero nor one, as an element or as a scale of any format. */
constexpr uint32_t filler = 0x76767676;

/* Of the instruction in one of four turns along K, as the layer selects it. */
__device__ inline int scale_byte_of(mma_kind kind, int turn)
{
    return turn * blackwell::scale_count(kind) % 4;
}

/* A word with the row's scale i in byte `first` + i, and `rest` in the other bytes. */
__device__ inline uint32_t load_scales(const moebit_tensor &scales, int row, int first,
                                       uint32_t rest)
{
    const uint8_t *own = static_cast<const uint8_t *>(scales.data) + row * scales.shape[1];
    uint32_t word = 0;
    for (int byte = 0; byte < 4; byte++)
        word |= (byte >= first && byte - first < scales.shape[1] ? own[byte - first] : rest & 0xFF)
                << 8 * byte;
    return word;
}

/* Runs a kernel to its end, and asks it for the fault that it may have reported. */
inline probe_launch run_reporting(void (*kernel)(moebit_dot_args, bool, instruction_setup),
                                  const moebit_dot_args *args, bool as_layer, unsigned blocks,
                                  unsigned threads, size_t twin_bytes)
{
    constexpr size_t report_bytes = 256; /* keeps what follows aligned */
    char *memory = nullptr;
    blackwell::fault fault = blackwell::fault::none;
    cudaError_t status = cudaMalloc(&memory, report_bytes + blocks * twin_bytes);
    if (status == cudaSuccess)
        status = cudaMemcpy(memory, &fault, sizeof fault, cudaMemcpyHostToDevice);
    if (status == cudaSuccess) {
        kernel<<<blocks, threads>>>(
            *args, as_layer,
            blackwell::make_setup(reinterpret_cast<blackwell::fault *>(memory),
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
