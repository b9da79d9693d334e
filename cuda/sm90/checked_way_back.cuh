/* What checked.cuh does about one route whose bounds prove too little. The whole warp calls these,
 * and a lane has one row. They are calls, to keep their registers and addresses out of its loop. */
#ifndef MOEBIT_CUDA_SM90_CHECKED_WAY_BACK_CUH
#define MOEBIT_CUDA_SM90_CHECKED_WAY_BACK_CUH

#include "cuda/exact.cuh"
#include "cuda/pieces.cuh"
#include "cuda/run_bounds.cuh"
#include "cuda/step_grid.cuh"
#include "cuda/tiled/job.cuh"

#include <type_traits>

namespace moebit::sm90
{

/* Marks an exact sum that no double holds. It stays beyond any real one until the tile's end. */
constexpr double unsettled = 0x1p600, beyond_any_sum = 0x1p500;

template <typename Sum> constexpr bool is_exact = std::is_same_v<Sum, double>;

/* Of some products, for one route and a unit's rows. */
struct product_bounds {
    float reach, lowest;
    bool runs_are_exact;

    __device__ product_bounds(run_bounds a, run_bounds b)
        : reach(a.norm * b.norm), lowest(a.lowest * b.lowest),
          runs_are_exact(a.width * b.width < 0x1p24f)
    {
    }

    /* For one run across both. */
    __device__ void join(const product_bounds &other)
    {
        reach = __fadd_ru(reach, other.reach);
        lowest = fminf(lowest, other.lowest);
        runs_are_exact = reach < lowest * 0x1p24f;
    }
};

/* Sums are at most `reach`, and multiples of `lowest`. */
struct sum_bounds {
    float reach = 0, lowest = moebit_inf();

    sum_bounds() = default;

    /* Nothing finite changes one that is not, so it needs no bounds. */
    __device__ explicit sum_bounds(double sum)
    {
        if (sum == 0 || !(fabs(sum) < beyond_any_sum))
            return;
        const uint64_t bits = moebit_double_bits(fabs(sum));
        reach = __double2float_ru(fabs(sum));
        lowest = __double2float_rz(bits << 12 == 0 ? fabs(sum)
                                                   : fabs(sum) - moebit_double(bits & (bits - 1)));
    }

    __device__ explicit sum_bounds(float sum)
    {
        if (isfinite(sum))
            reach = fabsf(sum), lowest = lowest_bit(sum);
    }

    /* Whether adding the products loses no bit, if those up to `range` apart are kept. A model cuts
     * its sums to fewer bits than that, so only a larger product can push theirs out. */
    template <bool exact> __device__ bool add(const product_bounds &products, float range)
    {
        reach = __fadd_ru(reach, products.reach);
        lowest = fminf(lowest, products.lowest);
        return products.runs_are_exact && reach < products.lowest * range &&
               (exact ? reach : products.reach) < lowest * range;
    }

    __device__ void cover_warp()
    {
        reach = moebit_float(__reduce_max_sync(all_lanes, moebit_bits(reach)));
        lowest = moebit_float(__reduce_min_sync(all_lanes, moebit_bits(lowest)));
    }
};

/* Seen by route, a lane has the row of its line whose strip and half are lane % 4. */
__device__ __forceinline__ row_place own_place()
{
    return place_of(0, false, lane_index());
}

/* The products of a piece, without their block scales. Lane k has read the token's column k. */
template <packing layout> struct piece_products {
    row_piece weights;
    float token = 0, token_scale = 0;

    __device__ __forceinline__ piece_products(const moebit_gemm_job &gemm, const uint8_t *chunks,
                                              int64_t a_row, int first)
        : weights(layout,
                  chunks + int64_t{first / chunk_cols} * (group_units * unit_chunk_bytes(layout)),
                  own_place(), first % chunk_cols)
    {
        const int k = first + lane_index();
        moebit_operand tokens = gemm.a;
        tokens.scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
        const auto read = [&](moebit_format known) {
            tokens.format = known;
            token = moebit_operand_element(&tokens, a_row, k);
            token_scale = moebit_operand_block_scale(&tokens, a_row, k);
        };
        if (k >= gemm.plan.depth)
            return;
        if (layout == packing::nvfp4 || gemm.a.format == MOEBIT_FORMAT_NVFP4)
            read(MOEBIT_FORMAT_NVFP4);
        else if (gemm.a.format == MOEBIT_FORMAT_MXFP4)
            read(MOEBIT_FORMAT_MXFP4);
        else
            read(MOEBIT_FORMAT_MXFP8);
    }

    __device__ __forceinline__ float at(int k) const
    {
        return __shfl_sync(all_lanes, token, k) * weights.element(k);
    }

    __device__ __forceinline__ float token_scale_at(int k) const
    {
        return __shfl_sync(all_lanes, token_scale, k);
    }

    /* 16 products as a term. Those of two FP4 elements add up exactly in fp32. */
    template <typename Sum> __device__ __forceinline__ moebit_factor group(int index) const
    {
        Sum sum = 0;
        bool any = false;
#pragma unroll
        for (int k = index * MOEBIT_FP4_GROUP; k < (index + 1) * MOEBIT_FP4_GROUP; k++) {
            const float product = at(k);
            sum += product;
            any |= product != 0;
        }
        const auto factor = [](float scale) {
            return moebit_make_factor(format_of(layout), MOEBIT_READ_GROUPED, 1, scale);
        };
        const moebit_factor a = factor(token_scale_at(index * MOEBIT_FP4_GROUP)),
                            b = factor(weights.scales[index]);
        return {sum * (a.value * b.value),
                any && a.value != 0 ? a.exponent + b.exponent : zero_exponent};
    }

    /* A step of the 8-bit instruction, which is one block of each operand. */
    __device__ __forceinline__ float step(const moebit_gemm_job &gemm, float c) const
    {
        const moebit_mma_model &model = gemm.plan.model;
        const int own_exponent =
            token != 0
                ? moebit_make_factor(gemm.a.format, MOEBIT_READ_NATIVE, token, token_scale).exponent
                : zero_exponent;
        int top = 2 * zero_exponent;
#pragma unroll
        for (int k = 0; k < piece_cols; k++) {
            const float weight = weights.element(k);
            const int exponent =
                __shfl_sync(all_lanes, own_exponent, k) +
                moebit_align_exponent(weight, moebit_least_element_exponent(format_of(layout)));
            top = weight != 0 ? max(top, exponent) : top;
        }
        const moebit_factor scale =
            moebit_make_factor(format_of(layout), MOEBIT_READ_GROUPED, 1, weights.scales[0]);
        const step_grid grid(model, top + scale.exponent, c);
        const double unit = grid.rounder * 0x1p-52, scales = scale.value * token_scale_at(0);
        const double units_in_one =
            moebit_double((uint64_t{2 * 1023} << 52) - moebit_double_bits(unit));
        const float to_grid = static_cast<float>(fmin(scales * units_in_one, 0x1p60));
        int units[2] = {}; /* one would overflow */
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            units[k % 2] += __float2int_rz(at(k) * to_grid);
        const bool has_nan = __any_sync(all_lanes, isnan(token)) || isnan(scales);
        return cut_sum(model,
                       has_nan ? moebit_nan()
                               : (static_cast<double>(units[0]) + units[1]) * unit + grid.cut(c));
    }
};

/* One route's columns `first` to `end` of a tile, for the warp's unit. */
struct doubt {
    int expert, unit, route; /* the route as the layer numbers it */
    int first, end;
};

/* Adds the products to each row's sum as the plan says. */
template <typename Sum, packing layout, int run_length>
__device__ __noinline__ Sum recompute(const experts_job &job, doubt at, Sum c)
{
    const moebit_gemm_job &gemm = job.gemm;
    const uint8_t *chunks = job.phases[0].chunk_at(layout, at.expert, at.unit, 0);
    const int a_row = at.route / job.phases[0].routes_per_row;
    constexpr bool by_step = !is_exact<Sum> && run_length == piece_cols;
    job.counters->taken[is_exact<Sum>             ? path::checked_exact
                        : by_step                 ? path::checked_steps
                        : run_length > chunk_cols ? path::checked_long
                                                  : path::checked_groups] = true;
    moebit_factor terms[MOEBIT_LONG_STEP / MOEBIT_FP4_GROUP];
    int count = 0;
#pragma unroll 1
    for (int first = at.first; first < at.end; first += piece_cols) {
        const piece_products<layout> products(gemm, chunks, a_row, first);
        if constexpr (by_step) {
            c = products.step(gemm, c);
        } else {
            terms[count++] = products.template group<Sum>(0);
            terms[count++] = products.template group<Sum>(1);
        }
    }
    if constexpr (is_exact<Sum>) {
        interval sum = {c, c};
#pragma unroll 1
        while (count-- > 0)
            sum.add({terms[count].value, terms[count].value});
        return sum.lower < sum.upper ? unsettled : sum.upper + 0.0;
    } else {
        return by_step ? c : moebit_mma_step_of_groups(&gemm.plan.model, terms, count, c);
    }
}

struct attempt {
    float sum;
    bool holds;
};

/* A chunk's two steps of the 8-bit instruction, from shared memory. The products of one block span
 * fewer bits than a step keeps, so only c can push theirs out, and no exponent of theirs is needed.
 * This holds unless they are large enough to push out bits of c. */
static __device__ __noinline__ attempt add_below_sum(const uint8_t *chunk, const uint8_t *tokens,
                                                     int route, run_bounds token, float c)
{
    constexpr packing layout = packing::mxfp4;
    constexpr int grid_bits = 25;
    __builtin_assume(__isShared(chunk) && __isShared(tokens));
    bool holds = token.norm < token.lowest * 0x1p24f;
#pragma unroll 1
    for (int first = 0; first < chunk_cols; first += piece_cols) {
        const row_piece weights(layout, chunk, own_place(), first, true);
        const float scale = weights.scales[0];
        holds &= scale >= 0x1p-60f && 4 * token.norm * scale < lowest_bit(c) * 0x1p26f;
        const int own = moebit_align_exponent(scale, -126);
        const int finest = 1 - moebit_align_exponent(token.lowest, -126);
        const int shift = max(min(own + grid_bits - moebit_align_exponent(c, -126), finest), -126);
        const float to_grid = moebit_pow2(shift);
        int units = 0;
#pragma unroll
        for (int k = 0; k < piece_cols; k += vector_size) {
            const vector a = unpack_bf16(reinterpret_cast<const uint4 *>(
                tokens)[route * 8 + ((first + k) / vector_size ^ route % 8)]);
#pragma unroll
            for (int i = 0; i < vector_size; i++)
                units += __float2int_rz(a.at[i] * weights.element(k + i) * to_grid);
        }
        const double sum =
            fma(static_cast<double>(units), moebit_pow2_double(own - shift), double{c});
        holds &= fabs(sum) < 0x1p127;
        c = __double2float_rz(sum) + 0.0f;
    }
    return {c, holds};
}

/* The lowest bit that the scales of the lane's row allow in a chunk. */
template <packing layout> __device__ __noinline__ float own_lowest(const uint8_t *chunk)
{
    float lowest = moebit_inf();
#pragma unroll
    for (int k = 0; k < chunk_cols; k += chunk_cols / chunk_blocks(layout))
        lowest = fminf(lowest, lowest_bit(chunk_block_scale(layout, chunk, own_place(), k)));
    return lowest / 2;
}

} // namespace moebit::sm90

#endif
