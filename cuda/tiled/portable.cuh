/* The experts kernel for any GPU from sm_80 up, within the 99 KB of shared memory that all have. */
#ifndef MOEBIT_CUDA_TILED_PORTABLE_CUH
#define MOEBIT_CUDA_TILED_PORTABLE_CUH

#include "cuda/tiled/kernel.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit
{

struct warp_copier {
    static constexpr int arrivals = MOEBIT_WARP;

    static __device__ __forceinline__ void fence() {}
    static __device__ __forceinline__ void prefetch(const uint8_t *, int) {}

    /* Copies one whole piece; the whole warp calls this. */
    template <int bytes, int most>
    static __device__ __forceinline__ void copy(uint8_t *to, const uint8_t *from, int64_t, int, int,
                                                mbarrier &landed)
    {
        static_assert(most == 1);
#pragma unroll
        for (int first = 0; first < bytes; first += 16 * MOEBIT_WARP) {
            const int at = first + 16 * lane_index();
            if (at < bytes)
                copy_16_bytes(shared_address(to + at), from + at);
        }
        landed.arrive_after_copies();
    }
};

template <decoding kind>
void run_portable(moebit_context *context, const experts_job &job, experts_launch size)
{
    run_tiled<tiling<kind, mma_multiplier, warp_copier, 16, 64, 1, 80, 2>>(context, job,
                                                                           size.routes);
}

} // namespace moebit

#endif
