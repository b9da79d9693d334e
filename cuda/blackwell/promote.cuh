/* Promoted FP8 for either family. Its stages are those of MXFP8, with any fp32 scale in the place
 * of a row's four bytes. Each chunk is a chain from zero, which is added to the sums with its
 * scales.
 *
 * A block of h spans two tiles, so these kernels run one GEMM at a time. */
#ifndef MOEBIT_CUDA_BLACKWELL_PROMOTE_CUH
#define MOEBIT_CUDA_BLACKWELL_PROMOTE_CUH

#include "cuda/blackwell/finish.cuh"

namespace moebit::blackwell
{

using fp8_chunk = chunk_of<MOEBIT_FORMAT_E4M3>;

/* What a lane needs to promote its share of a chunk. */
class chunk_scales
{
    const uint8_t *of_tokens;
    const bool tokens_scaled;
    float of_weights[unit_strips][2];

    static __device__ float at(const uint8_t *tile, int row)
    {
        return *reinterpret_cast<const float *>(tile + scale_word_offset(row));
    }

  public:
    template <int routes>
    __device__ __forceinline__ chunk_scales(const native_job &job, const stage<routes> &in)
        : of_tokens(in.token_scales[0]),
          tokens_scaled(job.experts.phases[0].token_scales != nullptr)
    {
        constexpr slab_shape shape(fp8_chunk::weights);
        const int first = threadIdx.x / MOEBIT_WARP * unit_rows + lane_index() / 4;
#pragma unroll
        for (int k = 0; k < 2 * unit_strips; k++)
            of_weights[k / 2][k % 2] = job.weights == MOEBIT_FORMAT_FP8_BLOCK
                                           ? at(in.weights + shape.code_bytes(), first + 8 * k)
                                           : 1.0f;
    }

    /* `chains` are for the routes from 8 j on. */
    template <moebit_scale_order order, int count>
    __device__ __forceinline__ void promote(int j, const float (&chains)[unit_strips][4],
                                            float (&sums)[unit_strips][count]) const
    {
#pragma unroll
        for (int k = 0; k < 4 * unit_strips; k++) {
            const int strip = k / 4, i = k % 4;
            const float token =
                tokens_scaled ? at(of_tokens, 8 * j + 2 * (lane_index() % 4) + i % 2) : 1.0f;
            float &sum = sums[strip][4 * j + i];
            sum = moebit_promote(order, {token, of_weights[strip][i / 2]}, chains[strip][i], sum);
        }
    }
};

template <moebit_scale_order order>
using known_order = std::integral_constant<moebit_scale_order, order>;

/* Calls `work` with the order as a constant. */
template <typename Work>
__device__ __forceinline__ void with_scale_order(moebit_scale_order order, Work work)
{
    switch (order) {
    case MOEBIT_SCALE_ORDER_TOGETHER:
        return work(known_order<MOEBIT_SCALE_ORDER_TOGETHER>());
    case MOEBIT_SCALE_ORDER_INPUT_FIRST:
        return work(known_order<MOEBIT_SCALE_ORDER_INPUT_FIRST>());
    case MOEBIT_SCALE_ORDER_WEIGHT_FIRST:
        return work(known_order<MOEBIT_SCALE_ORDER_WEIGHT_FIRST>());
    }
}

} // namespace moebit::blackwell

#endif
