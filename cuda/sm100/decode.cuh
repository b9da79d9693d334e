/* What tcgen05 makes of descriptors and addresses, for the twin. */
#ifndef MOEBIT_CUDA_SM100_DECODE_CUH
#define MOEBIT_CUDA_SM100_DECODE_CUH

#include "cuda/sm100/descriptors.cuh"

namespace moebit::sm100
{

__host__ __device__ constexpr int field(uint64_t word, int first, int bits)
{
    return static_cast<int>(word >> first & ((1u << bits) - 1));
}

/* A shared-memory descriptor of an operand that runs along K. */
struct decoded_matrix {
    int start, leading, stride;
    int span; /* bytes of a row that lie together: 16 without a swizzle */
    bool valid;

    __host__ __device__ constexpr explicit decoded_matrix(uint64_t word)
        : start(16 * field(word, 0, 14)), leading(16 * field(word, 16, 14)),
          stride(16 * field(word, 32, 14)),
          span(field(word, 62, 2) == 0 ? 16 : 256 >> field(word, 62, 2)),
          /* Version 1, and no base offset, which a start inside the swizzle's period would need. */
          valid(field(word, 14, 2) == 0 && field(word, 30, 2) == 0 && field(word, 46, 16) == 1 &&
                start / 128 % (span / 16) == 0)
    {
    }

    __host__ __device__ constexpr int address(int row, int byte) const
    {
        const int linear =
            start + row / 8 * stride + row % 8 * span + byte / span * leading + byte % span;
        return linear ^ 16 * (linear / 128 % (span / 16));
    }
};

struct decoded_instruction {
    moebit_format a = MOEBIT_FORMAT_NONE, b = MOEBIT_FORMAT_NONE;
    int n = 0;
    int a_scale_byte = 0, b_scale_byte = 0;
    bool long_step = false;
    bool valid = false; /* and within what the twin does: M = 128, dense, along K, not negated */

    __host__ __device__ constexpr int row_bytes() const
    {
        return long_step ? MOEBIT_LONG_STEP / 2 : blackwell::instruction_bytes;
    }

    __host__ __device__ static constexpr moebit_format format(mma_kind kind, int code)
    {
        constexpr moebit_format none = MOEBIT_FORMAT_NONE;
        switch (kind) {
        case mma_kind::mxf4nvf4:
            return code == 1 ? MOEBIT_FORMAT_NVFP4 : none;
        case mma_kind::mxf4:
            return code == 1 ? MOEBIT_FORMAT_MXFP4 : none;
        case mma_kind::mxf8f6f4:
            return code == 0 ? MOEBIT_FORMAT_MXFP8 : code == 5 ? MOEBIT_FORMAT_MXFP4 : none;
        case mma_kind::f8f6f4:
            return code == 0 ? MOEBIT_FORMAT_E4M3 : code == 1 ? MOEBIT_FORMAT_E5M2 : none;
        case mma_kind::f16:
            return code == 0 ? MOEBIT_FORMAT_FP16 : code == 1 ? MOEBIT_FORMAT_BF16 : none;
        }
        return none;
    }

    __host__ __device__ constexpr decoded_instruction(mma_kind kind, uint32_t word)
        : a(format(kind, field(word, 7, 3))), b(format(kind, field(word, 10, 3))),
          n(8 * field(word, 17, 6)), long_step(field(word, 31, 1) == 1)
    {
        const int scales = blackwell::scale_count(kind);
        valid = a != MOEBIT_FORMAT_NONE && b != MOEBIT_FORMAT_NONE && n >= 8 && n <= 256 &&
                16 * field(word, 24, 5) == mma_rows && field(word, 0, 4) == 0 &&
                field(word, 6, 1) == 0 && field(word, 13, 4) == 0 &&
                (!long_step || (kind == mma_kind::mxf4nvf4 && n % 16 == 0 && n <= 128));
        if (scales == 0) {
            valid &= field(word, 4, 2) == 1 && field(word, 23, 1) == 0 && field(word, 29, 2) == 0;
            return;
        }
        a_scale_byte = field(word, 29, 2);
        b_scale_byte = field(word, 4, 2);
        valid &= a_scale_byte % scales == 0 && b_scale_byte % scales == 0 &&
                 field(word, 23, 1) == (kind != mma_kind::mxf4nvf4);
    }
};

struct cell {
    int lane, column;
};

__host__ __device__ constexpr cell cell_at(uint32_t address)
{
    return {field(address, 16, 16), field(address, 0, 16)};
}

/* Each quarter of the lanes has its own copy of every row's scales. */
__host__ __device__ constexpr cell scale_cell(uint32_t base, int quarter, int row)
{
    return {32 * quarter + row % 32, cell_at(base).column + row / 32};
}

/* Register i of a thread, in the shape 16x256b. */
__host__ __device__ constexpr cell fragment_cell(uint32_t address, int thread, int i)
{
    return {cell_at(address).lane + thread / 4 + 8 * (i / 2),
            cell_at(address).column + 2 * (thread % 4) + i % 2};
}

} // namespace moebit::sm100

#endif
