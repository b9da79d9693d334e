/* The mma.sync instructions of sm_120a and sm_121a. twin.cuh has the same in software. */
#ifndef MOEBIT_CUDA_SM120_INSTRUCTIONS_CUH
#define MOEBIT_CUDA_SM120_INSTRUCTIONS_CUH

#include "cuda/blackwell/convert.cuh"
#include "cuda/blackwell/setup.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit::sm120
{

using blackwell::instruction_setup;
using blackwell::mma_kind;

/* Four packed E2M1 codes as mxf8f6f4 reads them, each in bits 5:2 of a byte. */
__host__ __device__ constexpr uint32_t spread_e2m1(uint32_t codes)
{
    const uint32_t pairs = (codes | codes << 8) & 0x00FF00FFu;
    return (pairs << 2 | pairs << 6) & 0x3C3C3C3Cu;
}

/* A lane's share of 16 rows of A and 8 of B, with g = lane / 4 and t = lane % 4. */
struct mma_operands {
    uint32_t a[4];       /* bytes 4t.. of rows g and g + 8, then bytes 16 + 4t.. of the same */
    uint32_t b[2];       /* bytes 4t.. and 16 + 4t.. of row g */
    uint32_t a_scales;   /* of row g + 8 (lane % 2) */
    uint32_t b_scales;   /* of row g */
    uint16_t scale_byte; /* the first that is used, in both words */
};

#define MOEBIT_BLOCK_SCALED(shape, name, scales, types)                                  \
    asm volatile("mma.sync.aligned." shape ".row.col.kind::" name                        \
                 ".block_scale.scale_vec::" scales ".f32." types                         \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "     \
                 "%10, {%12, 0}, %11, {%12, 0};"                                         \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                        \
                 : "r"(in.a[0]), "r"(in.a[1]), "r"(in.a[2]), "r"(in.a[3]), "r"(in.b[0]), \
                   "r"(in.b[1]), "r"(in.a_scales), "r"(in.b_scales), "h"(in.scale_byte))

struct hardware : blackwell::hardware_conversion {
    static constexpr size_t bytes = 0;

    __device__ explicit hardware(const instruction_setup &) {}

    /* d += a b^T, by the whole warp. d[i] is row g + 8 (i / 2) and column 2t + i % 2. */
    template <mma_kind kind, moebit_format a, moebit_format b>
    __device__ __forceinline__ void mma(float *d, const mma_operands &in) const
    {
        static_assert(kind != mma_kind::f8f6f4);
        if constexpr (kind == mma_kind::f16)
            moebit::mma<a == MOEBIT_FORMAT_FP16>(d, {{in.a[0], in.a[1], in.a[2], in.a[3]}}, in.b);
        else if constexpr (kind == mma_kind::mxf4nvf4)
            MOEBIT_BLOCK_SCALED("m16n8k64", "mxf4nvf4", "4X", "e2m1.e2m1.f32.ue4m3");
        else if constexpr (kind == mma_kind::mxf4)
            MOEBIT_BLOCK_SCALED("m16n8k64", "mxf4", "2X", "e2m1.e2m1.f32.ue8m0");
        else if constexpr (a == MOEBIT_FORMAT_MXFP8 && b == MOEBIT_FORMAT_MXFP8)
            MOEBIT_BLOCK_SCALED("m16n8k32", "mxf8f6f4", "1X", "e4m3.e4m3.f32.ue8m0");
        else if constexpr (a == MOEBIT_FORMAT_MXFP8)
            MOEBIT_BLOCK_SCALED("m16n8k32", "mxf8f6f4", "1X", "e4m3.e2m1.f32.ue8m0");
        else if constexpr (b == MOEBIT_FORMAT_MXFP8)
            MOEBIT_BLOCK_SCALED("m16n8k32", "mxf8f6f4", "1X", "e2m1.e4m3.f32.ue8m0");
        else
            MOEBIT_BLOCK_SCALED("m16n8k32", "mxf8f6f4", "1X", "e2m1.e2m1.f32.ue8m0");
    }
};

#undef MOEBIT_BLOCK_SCALED

} // namespace moebit::sm120

#endif
