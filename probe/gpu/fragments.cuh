/* Paired rows as the operands of one instruction. A block multiplies eight rows of b by the tile of
 * a that holds their partners, so every row and column of a tile is used by some pair. */
#ifndef MOEBIT_PROBE_GPU_FRAGMENTS_CUH
#define MOEBIT_PROBE_GPU_FRAGMENTS_CUH

#include "common/numerics/bits.h"
#include "probe/gpu/launch.h"

namespace moebit::probe
{

constexpr int block_pairs = 8;
constexpr int row_words = 8; /* every instruction reads 32 bytes of a row */

inline unsigned count_blocks(const moebit_dot_args *args, int pairs = block_pairs)
{
    return static_cast<unsigned>(moebit_tensor_rows(&args->a) / pairs);
}

__device__ inline uint32_t load_word(const moebit_tensor &tensor, int row, int word)
{
    return static_cast<const uint32_t *>(tensor.data)[row * row_words + word];
}

/* One lane's share of m16n8, in a block of one warp or of a warpgroup. */
struct lane_tile {
    int a_row; /* and the eighth after it */
    int b_row;
    int first_b_row;
    int quarter;
    float sums[4];

    __device__ explicit lane_tile(const moebit_dot_args &args)
    {
        const int tile_rows = blockDim.x / 2, group = threadIdx.x % MOEBIT_WARP / 4;
        quarter = threadIdx.x % 4;
        first_b_row = blockIdx.x * block_pairs;
        b_row = first_b_row + group;
        a_row = first_b_row / tile_rows * tile_rows + threadIdx.x / MOEBIT_WARP * 16 + group;
        for (int i = 0; i < 4; i++)
            sums[i] = is_pair(i) ? static_cast<const float *>(args.c.data)[row_of(i)] : 0.0f;
    }

    __device__ int row_of(int sum) const
    {
        return a_row + sum / 2 * 8;
    }

    __device__ bool is_pair(int sum) const
    {
        return row_of(sum) == first_b_row + 2 * quarter + sum % 2;
    }

    using loader = uint32_t(const moebit_tensor &, int row, int word);

    __device__ void load_a(uint32_t (&a)[4], const moebit_tensor &data,
                           loader load = load_word) const
    {
        for (int i = 0; i < 4; i++)
            a[i] = load(data, a_row + i % 2 * 8, quarter + i / 2 * 4);
    }

    __device__ void load_b(uint32_t (&b)[2], const moebit_tensor &data,
                           loader load = load_word) const
    {
        for (int i = 0; i < 2; i++)
            b[i] = load(data, b_row, quarter + i * 4);
    }

    __device__ void store(const moebit_dot_args &args) const
    {
        for (int i = 0; i < 4; i++)
            if (is_pair(i))
                static_cast<float *>(args.d.data)[row_of(i)] = sums[i];
    }
};

} // namespace moebit::probe

#endif
