/* What becomes of a tile's sums: the shared epilogue, but with h stored as codes and scales. */
#ifndef MOEBIT_CUDA_BLACKWELL_FINISH_CUH
#define MOEBIT_CUDA_BLACKWELL_FINISH_CUH

#include "cuda/blackwell/stages.cuh"
#include "cuda/tiled/epilogue.cuh"

namespace moebit::blackwell
{

using batch_sums = float[unit_strips][batch_routes / 2];

/* `codes(i)` is the lane's two elements of its route i. */
template <typename Pair, int count, typename Codes>
__device__ __forceinline__ void stage_codes(float *exchange, const batch<count> &h, Codes codes)
{
    finish_memory &memory = *reinterpret_cast<finish_memory *>(exchange);
    if (threadIdx.x < batch_routes)
        memory.rows[threadIdx.x] = h.lane_row;
    const int pair = h.unit % group_units * (strip_rows / 2) + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < count; i++)
        reinterpret_cast<Pair *>(memory.codes[8 * (i / 2) + 2 * (lane_index() % 4) + i % 2])[pair] =
            static_cast<Pair>(codes(i));
}

template <typename Conversion> struct native_requantizer {
    static constexpr bool takes_ungated = false;

    template <moebit_format format, int count>
    static __device__ __forceinline__ void store_blocks(const experts_job &job, float encode,
                                                        float *exchange, const batch<count> &h)
    {
        constexpr bool fp4 = moebit_is_fp4(format);
        constexpr int block_units = slab_shape(format).block / strip_rows;
        const gemm_phase &next = job.phases[1];
        const float amax = block_amax<block_units * strip_rows>(h, exchange);
        moebit_nvfp4_scale own;
        if constexpr (format == MOEBIT_FORMAT_NVFP4) {
            own = moebit_nvfp4_scale_flashinfer(amax, encode);
        } else {
            own.byte = moebit_mx_block_scale(MOEBIT_RECIPE_FLASHINFER, fp4, amax, true);
            own.factor = moebit_mx_factor(MOEBIT_RECIPE_FLASHINFER, own.byte);
        }
        const int own_row = h.row(lane_index() / 4);
        if (own_row >= 0 && h.unit % block_units == 0)
            reinterpret_cast<uint8_t *>(
                job.h_scales)[int64_t{own_row} * next.scale_stride + h.unit / block_units] =
                own.byte;
        stage_codes<std::conditional_t<fp4, uint8_t, uint16_t>>(exchange, h, [&](int i) {
            const float factor = __shfl_sync(all_lanes, own.factor, 4 * i + lane_index() % 4);
            const float even = h.at[0][0][i], odd = h.at[0][1][i];
            if constexpr (fp4)
                return Conversion::e2m1_pair(scale_element(even, factor),
                                             scale_element(odd, factor));
            else
                return mxfp8_codes(even, odd, factor);
        });
    }

    template <int count>
    static __device__ __forceinline__ void store(const experts_job &job, float encode,
                                                 float *exchange, const batch<count> &h)
    {
        if (job.act_format == MOEBIT_FORMAT_NVFP4)
            store_blocks<MOEBIT_FORMAT_NVFP4>(job, encode, exchange, h);
        else if (job.act_format == MOEBIT_FORMAT_MXFP4)
            store_blocks<MOEBIT_FORMAT_MXFP4>(job, encode, exchange, h);
        else if (job.act_format == MOEBIT_FORMAT_MXFP8)
            store_blocks<MOEBIT_FORMAT_MXFP8>(job, encode, exchange, h);
        else if (job.act_format == MOEBIT_FORMAT_FP8_TENSOR)
            stage_codes<uint16_t>(exchange, h, [&](int i) {
                return clamped_fp8_codes(h.at[0][0][i] * encode, h.at[0][1][i] * encode);
            });
        else if (job.act_format == MOEBIT_FORMAT_BF16) /* a unit fills a sector by itself */
            requantize<MOEBIT_FORMAT_BF16>(job, 1, exchange, h);
    }
};

/* Eight bytes for each thread, of what the warps have left in `memory`. Afterwards every warp's
 * part of the batch is stored, staged or not. */
__device__ __forceinline__ void store_staged_codes(const experts_job &job, int group,
                                                   finish_memory &memory)
{
    const gemm_phase &next = job.phases[1];
    const int pieces = unit_warps * strip_rows / (moebit_is_fp4(job.act_format) ? 16 : 8);
    const int route = threadIdx.x / 8, piece = threadIdx.x % 8, byte = 8 * (group * pieces + piece);
    static_assert(unit_threads == 8 * batch_routes);
    memory.meet(0);
    const int row = memory.rows[route];
    if (job.act_format != MOEBIT_FORMAT_BF16 && row >= 0 && piece < pieces &&
        byte < next.token_bytes)
        *reinterpret_cast<uint2 *>(static_cast<uint8_t *>(job.h) +
                                   int64_t{row} * next.token_stride + byte) =
            memory.codes[route][piece];
    memory.meet(1);
}

/* By the warps that have a unit each. `fetch` gives the sums of the routes from `first` on. */
template <typename Requantizer, typename Fetch>
__device__ __forceinline__ void finish_tile(const experts_job &job, const tile &work,
                                            finish_memory &memory, Fetch fetch)
{
    const bool makes_h =
        !std::is_void_v<Requantizer> && job.part == experts_part::both && work.phase == 0;
    const int unit = work.group * group_units + static_cast<int>(threadIdx.x) / MOEBIT_WARP;
#pragma unroll 1
    for (int first = 0; first < work.routes; first += batch_routes) {
        tile part = work;
        part.first += first;
        part.routes = min(work.routes - first, batch_routes);
        const unit_epilogue<Requantizer, batch_routes> epilogue(job, part, unit);
        batch_sums sums = {};
        fetch(first, sums);
        epilogue.finish(sums, memory.exchange);
        if (makes_h)
            store_staged_codes(job, work.group, memory);
    }
    if (makes_h && threadIdx.x == 0)
        increment_release(&job.first_phase_done[work.expert]);
}

/* The sums move down, since registers cannot be indexed at run time. */
template <typename Requantizer, int count>
__device__ __forceinline__ void finish_from_registers(const experts_job &job, const tile &work,
                                                      finish_memory &memory,
                                                      float (&sums)[unit_strips][count])
{
    finish_tile<Requantizer>(job, work, memory, [&](int, batch_sums &next) {
#pragma unroll
        for (int k = 0; k < unit_strips * count; k++) {
            const int strip = k % unit_strips, i = k / unit_strips;
            (i < batch_routes / 2 ? next[strip][i] : sums[strip][i - batch_routes / 2]) =
                sums[strip][i];
        }
    });
}

} // namespace moebit::blackwell

#endif
