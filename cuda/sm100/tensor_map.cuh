/* The tensor from which TMA loads padded weights. mxf8f6f4 reads 16 codes from the first 8 of every
 * 16 bytes, and TMA leaves those gaps as it copies. It also swizzles rows of 128 bytes. */
#ifndef MOEBIT_CUDA_SM100_TENSOR_MAP_CUH
#define MOEBIT_CUDA_SM100_TENSOR_MAP_CUH

#include "cuda/blackwell/slabs.cuh"

#include <cudaTypedefs.h>

namespace moebit::sm100
{

/* The arguments of cuTensorMapEncodeTiled, for the type 16U4_ALIGN16B. Sizes count codes. */
struct code_tensor {
    static constexpr int rank = 3;

    uint8_t *first;
    uint64_t sizes[rank];
    uint64_t strides[rank - 1]; /* in bytes */
    uint32_t box[rank];

    /* What the driver's manual demands of that type. The twin copies boxes of one plane. */
    __host__ __device__ bool is_valid() const
    {
        bool valid = reinterpret_cast<uintptr_t>(first) % 32 == 0 && sizes[0] % 128 == 0 &&
                     box[0] == 128 && box[2] == 1;
        for (int i = 0; i < rank; i++)
            valid &= sizes[i] >= 1 && sizes[i] <= uint64_t{1} << 32 && box[i] >= 1 && box[i] <= 256;
        for (int i = 0; i < rank - 1; i++)
            valid &= strides[i] % 32 == 0 && strides[i] < uint64_t{1} << 40 &&
                     strides[i] >= (i == 0 ? sizes[0] / 2 : sizes[i] * strides[i - 1]);
        return valid;
    }
};

/* A box is the codes of one slab. */
inline code_tensor codes_of_slabs(const uint8_t *first, uint64_t slabs)
{
    constexpr blackwell::slab_shape shape(MOEBIT_FORMAT_MXFP4, true);
    static_assert(shape.pieces == 1);
    return {const_cast<uint8_t *>(first),
            {shape.cols(), group_rows, slabs},
            {shape.row_bytes(), shape.bytes()},
            {shape.cols(), group_rows, 1}};
}

/* Found by the runtime, so that programs still start without a driver. Null if it is missing. */
inline PFN_cuTensorMapEncodeTiled_v12000 tiled_encoder()
{
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault);
#else
    (void)cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

} // namespace moebit::sm100

#endif
