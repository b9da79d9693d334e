/* How kernels tell tcgen05 what to multiply. decode.cuh is the twin's own reading of the same. */
#ifndef MOEBIT_CUDA_SM100_DESCRIPTORS_CUH
#define MOEBIT_CUDA_SM100_DESCRIPTORS_CUH

#include "cuda/blackwell/setup.cuh"

namespace moebit::sm100
{

using blackwell::instruction_setup;
using blackwell::mma_kind;

constexpr int mma_rows = 128; /* M, and the lanes of tensor memory */
constexpr int tensor_memory_columns = 512;
constexpr int scale_tile_columns = 4;

__host__ __device__ constexpr uint32_t tensor_address(uint32_t base, int lane, int column)
{
    return base + (lane << 16) + column;
}

__host__ __device__ constexpr uint64_t matrix_descriptor(uint32_t address, uint32_t leading_bytes,
                                                         uint32_t eight_rows_bytes, uint64_t layout)
{
    constexpr uint64_t version = 1;
    return (address & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16 |
           uint64_t{eight_rows_bytes >> 4} << 32 | version << 46 | layout << 61;
}

/* Each row's first 16 bytes, one row after another; the next 16 lie `piece_stride` further on. */
__host__ __device__ constexpr uint64_t plain_descriptor(uint32_t address, uint32_t piece_stride)
{
    return matrix_descriptor(address, piece_stride, 8 * 16, 0);
}

/* Rows of 128 bytes from a multiple of 1024, their 16-byte pieces swizzled by row % 8. `address`
 * moves on by 32 for each instruction. */
__host__ __device__ constexpr uint64_t swizzled_descriptor(uint32_t address)
{
    return matrix_descriptor(address, 16, 8 * 128, 2);
}

/* One tile of the 128x4 scale layout, which is 32 rows of a single piece. */
__host__ __device__ constexpr uint64_t scales_descriptor(uint32_t address)
{
    return plain_descriptor(address, 16);
}

__host__ __device__ constexpr uint32_t type_code(mma_kind kind, moebit_format format)
{
    if (blackwell::is_four_bit(kind) || format == MOEBIT_FORMAT_E5M2 ||
        format == MOEBIT_FORMAT_BF16)
        return 1;
    return format == MOEBIT_FORMAT_MXFP4 ? 5 : 0;
}

/* For 128 rows of A and n of B, both along K. Scales start at `scale_byte` of their cells. */
__host__ __device__ constexpr uint32_t instruction_descriptor(mma_kind kind, moebit_format a,
                                                              moebit_format b, uint32_t n,
                                                              uint32_t scale_byte = 0)
{
    const uint32_t shape =
        type_code(kind, a) << 7 | type_code(kind, b) << 10 | n / 8 << 17 | mma_rows / 16 << 24;
    if (blackwell::scale_count(kind) == 0)
        return shape | 1 << 4; /* fp32 sums */
    return shape | scale_byte << 4 | uint32_t{a != MOEBIT_FORMAT_NVFP4} << 23 | scale_byte << 29;
}

/* On sm_103 this makes K 96 for FP4. A row then has two more scales, in the next tile of them. */
constexpr uint32_t long_step_bit = 1u << 31;

struct mma_operands {
    uint32_t d; /* in tensor memory */
    uint64_t a, b;
    uint32_t instruction;
    uint32_t a_scales, b_scales; /* in tensor memory; for the kinds that have them */
    bool accumulates;
};

} // namespace moebit::sm100

#endif
