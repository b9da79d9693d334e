/* What proves that a run of products is summed exactly in fp32.
 *
 * Every partial sum of a run is at most the product of the operands' norms, and a multiple of the
 * product of their lowest set bits. So it has 24 bits or fewer if the operands' widths, each a norm
 * over a lowest bit, multiply to less than 2^24. */
#ifndef MOEBIT_CUDA_RUN_BOUNDS_CUH
#define MOEBIT_CUDA_RUN_BOUNDS_CUH

#include "cuda/packed.cuh"
#include "cuda/vector.cuh"

namespace moebit
{

/* Eight elements of one block, and its scale. */
struct scaled_vector {
    vector elements;
    float scale;
};

__device__ inline scaled_vector load_scaled(const moebit_operand &operand, int64_t row,
                                            int64_t first)
{
    scaled_vector values;
    values.scale = moebit_operand_block_scale(&operand, row, first);
#pragma unroll
    for (int i = 0; i < vector_size; i++)
        values.elements.at[i] = moebit_operand_element(&operand, row, first + i);
    return values;
}

/* Calls act(operand). A switch for each element is slow, so the usual formats become constants. */
template <typename Act>
__device__ __forceinline__ void with_known_format(moebit_operand operand, Act act)
{
    const moebit_format format = operand.format;
    const auto as = [&](moebit_format known) {
        operand.format = known;
        operand.scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
        act(operand);
    };
    if (format == MOEBIT_FORMAT_NVFP4)
        as(MOEBIT_FORMAT_NVFP4);
    else if (format == MOEBIT_FORMAT_MXFP4)
        as(MOEBIT_FORMAT_MXFP4);
    else if (format == MOEBIT_FORMAT_MXFP8)
        as(MOEBIT_FORMAT_MXFP8);
    else if (format == MOEBIT_FORMAT_BF16)
        as(MOEBIT_FORMAT_BF16);
    else if (format == MOEBIT_FORMAT_FP8_BLOCK || format == MOEBIT_FORMAT_FP8_TENSOR ||
             format == MOEBIT_FORMAT_FP8_TOKEN)
        as(MOEBIT_FORMAT_E4M3);
    else
        act(operand);
}

/* The longest run that such tokens are checked in. */
__host__ __device__ constexpr int run_cols(moebit_format tokens)
{
    return moebit_is_fp4(tokens) ? chunk_cols : MOEBIT_MX_BLOCK;
}

/* Infinity for a zero. */
__device__ inline float lowest_bit(float x)
{
    const uint32_t bits = moebit_bits(fabsf(x));
    const float cleared = (bits & 0x7FFFFF) != 0 ? moebit_float(bits & (bits - 1)) : 0.0f;
    return bits == 0 ? moebit_inf() : fabsf(x) - cleared;
}

/* Of a chunk of one row, or the loosest of several. A word has the top 12 bits of the norm and of
 * the width, rounded up, and the exponent of the lowest bit. */
struct run_bounds {
    float norm;  /* also at least the power of two at which any element is aligned */
    float width; /* of the chunk's widest run */
    float lowest;

    static constexpr uint32_t of_zeros = 0xFF, of_anything = 0xFF0FF000u;

    __device__ explicit run_bounds(uint32_t word)
        : norm(moebit_float(word >> 1 & 0x7FF80000u)),
          width(moebit_float(word << 11 & 0x7FF80000u)),
          lowest(moebit_float(word << 23 & MOEBIT_INF_BITS))
    {
    }

    static __device__ uint32_t cover(uint32_t a, uint32_t b)
    {
        return max(a & 0xFFF00000u, b & 0xFFF00000u) | max(a & 0xFFF00u, b & 0xFFF00u) |
               min(a & 0xFFu, b & 0xFFu);
    }

    /* Of E2M1 or E4M3 elements. The whole warp calls this, eight lanes to a chunk. */
    static __device__ uint32_t of_chunk(moebit_format format, const scaled_vector &values, int run)
    {
        constexpr float rounder = 0x1p14f,
                        unit = 0x1p-9f; /* E4M3's least, and the rounder's last bit */
        float squares = 0;
        uint32_t bits = 0;
#pragma unroll
        for (const float element : values.elements.at) {
            squares = __fmaf_ru(element, element, squares);
            bits |= moebit_bits(fabsf(element) + rounder);
        }
        bits -= moebit_bits(rounder);
        const float scale = fabsf(values.scale);
        squares = __fmul_ru(__fmul_ru(squares, scale), scale);
        float lowest =
            bits == 0 ? moebit_inf() : static_cast<float>(bits & -bits) * unit * lowest_bit(scale);
        /* Subnormal elements and scales are aligned as the least normal ones are. */
        const float least_scale =
            moebit_pow2(moebit_least_scale_exponent(moebit_scales_type_of(format)));
        const float floor =
            moebit_pow2(moebit_least_element_exponent(format)) * fmaxf(values.scale, least_scale);
        if (squares > 0 && squares < floor * floor)
            squares = __fmul_ru(floor, floor);
        const auto merge = [&](int offset) {
            squares = __fadd_ru(squares, __shfl_xor_sync(all_lanes, squares, offset));
            lowest = fminf(lowest, __shfl_xor_sync(all_lanes, lowest, offset));
        };
        const auto root = [&] { return squares * __frsqrt_rn(fmaxf(squares, FLT_MIN)) * 1.0001f; };
        const auto width_so_far = [&] { return __fdividef(root(), fminf(lowest, 0x1p60f)); };
        merge(1);
        merge(2);
        float width = width_so_far();
        width = fmaxf(width, __shfl_xor_sync(all_lanes, width, 4));
        merge(4);
        width = run == chunk_cols ? width_so_far() : width;
        /* In this range BF16 holds every value, and no product or sum of a run leaves fp32's. */
        if (!(squares < 0x1p80f && lowest >= 0x1p-40f))
            return of_anything;
        const auto top_bits = [](float x) { return (moebit_bits(x) + 0x7FFFF) >> 19; };
        return top_bits(root()) << 20 | top_bits(width) << 8 | moebit_exponent_field(lowest);
    }
};

} // namespace moebit

#endif
