/* The two quantizers with a scale for each row that the layer's kernels have in them. Each is made
 * from the row's amax, and the whole warp then calls `store` with neighbouring vectors. */
#ifndef MOEBIT_CUDA_ROW_SCALES_CUH
#define MOEBIT_CUDA_ROW_SCALES_CUH

#include "cuda/quantize.cuh"
#include "cuda/tiled/job.cuh"

namespace moebit
{

struct fp8_row {
    float scale, row_amax;

    __device__ __forceinline__ fp8_row(const moebit_quantize_job &job, float amax)
        : scale(moebit_fp8_token_scale(MOEBIT_RECIPE_VLLM, MOEBIT_DTYPE_F32, amax, job.amax_limit)),
          row_amax(amax)
    {
    }

    __device__ __forceinline__ void store(bool inside, uint8_t *row, int index,
                                          const vector &x) const
    {
        store_if(inside, reinterpret_cast<uint2 *>(row) + index,
                 divided_fp8_codes(x, scale, row_amax));
    }
};

/* To wide tokens. */
struct nvfp4_row {
    float scale, encode;

    __device__ __forceinline__ nvfp4_row(const moebit_quantize_job &job, float amax)
    {
        const moebit_global_scale global =
            moebit_nvfp4_token_scale(MOEBIT_RECIPE_FLASHINFER, amax, job.per_token_base);
        scale = moebit_canonical(global.decode);
        encode = global.encode;
    }

    __device__ __forceinline__ void store(bool inside, uint8_t *row, int index,
                                          const vector &x) const
    {
        const float amax = largest_of_lanes<MOEBIT_NVFP4_BLOCK / vector_size>(vector_amax(x));
        const uint4 wide = wide_vector<MOEBIT_FORMAT_NVFP4>(x, amax, encode, nvfp4_token_gain);
        if (inside)
            reinterpret_cast<uint4 *>(row)[index] = wide;
    }
};

} // namespace moebit

#endif
