/* The mma.sync instructions in software: each gathers the rows from the warp's fragments. */
#ifndef MOEBIT_CUDA_SM120_TWIN_CUH
#define MOEBIT_CUDA_SM120_TWIN_CUH

#include "cuda/blackwell/model.cuh"
#include "cuda/sm120/instructions.cuh"

namespace moebit::sm120
{

struct holder {
    int lane, index; /* of its register */
};

/* Who has each word of a row's 32 bytes, each row's scales, and each result. */
__host__ __device__ constexpr holder a_holder(int row, int word)
{
    return {4 * (row % 8) + word % 4, row / 8 + 2 * (word / 4)};
}

__host__ __device__ constexpr holder b_holder(int row, int word)
{
    return {4 * row + word % 4, word / 4};
}

__host__ __device__ constexpr int a_scale_lane(int row)
{
    return 4 * (row % 8) + row / 8;
}

__host__ __device__ constexpr int b_scale_lane(int row)
{
    return 4 * row;
}

__host__ __device__ constexpr int result_row(holder at)
{
    return at.lane / 4 + 8 * (at.index / 2);
}

__host__ __device__ constexpr int result_column(holder at)
{
    return 2 * (at.lane % 4) + at.index % 2;
}

class twin : public blackwell::twin_conversion
{
    using fault = blackwell::fault;
    using operand_row = blackwell::operand_row;

    const instruction_setup &setup;

    template <int count>
    static __device__ uint32_t fetch(const uint32_t (&registers)[count], holder from)
    {
        uint32_t word = 0;
        for (int i = 0; i < count; i++) {
            const uint32_t theirs = __shfl_sync(all_lanes, registers[i], from.lane);
            word = i == from.index ? theirs : word;
        }
        return word;
    }

    /* From a byte for each E2M1 code to a nibble. */
    __device__ operand_row packed(mma_kind kind, const operand_row &row) const
    {
        if (kind != mma_kind::mxf8f6f4 || row.format != MOEBIT_FORMAT_MXFP4)
            return row;
        operand_row nibbles = {row.format, {}, row.scales};
#pragma unroll 1
        for (int k = 0; k < blackwell::instruction_bytes; k++) {
            const uint32_t byte = row.words[k / 4] >> 8 * (k % 4) & 0xFF;
            setup.require((byte & 0xC3) == 0, fault::bad_operand);
            nibbles.words[k / 8] |= (byte >> 2 & 0xF) << 4 * (k % 8);
        }
        return nibbles;
    }

    __device__ __noinline__ float4 compute(mma_kind kind, moebit_format a_format,
                                           moebit_format b_format, float4 c, mma_operands in) const
    {
        const blackwell::instruction_model model(setup, kind);
        setup.require(in.scale_byte < 4 &&
                          in.scale_byte % max(blackwell::scale_count(kind), 1) == 0,
                      fault::bad_operand);
        blackwell::decoded_row a_rows[2], b_rows[2];
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            const int m = result_row({lane_index(), 2 * i}), n = result_column({lane_index(), i});
            operand_row a = {a_format, {}, __shfl_sync(all_lanes, in.a_scales, a_scale_lane(m))};
            operand_row b = {b_format, {}, __shfl_sync(all_lanes, in.b_scales, b_scale_lane(n))};
            a.scales = model.select_scales(a.scales, in.scale_byte);
            b.scales = model.select_scales(b.scales, in.scale_byte);
            for (int word = 0; word < blackwell::instruction_bytes / 4; word++) {
                a.words[word] = fetch(in.a, a_holder(m, word));
                b.words[word] = fetch(in.b, b_holder(n, word));
            }
            model.decode(packed(kind, a), a_rows[i]);
            model.decode(packed(kind, b), b_rows[i]);
        }
        return {model.step(a_rows[0], b_rows[0], c.x), model.step(a_rows[0], b_rows[1], c.y),
                model.step(a_rows[1], b_rows[0], c.z), model.step(a_rows[1], b_rows[1], c.w)};
    }

  public:
    static constexpr size_t bytes = 0;

    __device__ explicit twin(const instruction_setup &given) : setup(given) {}

    template <mma_kind kind, moebit_format a, moebit_format b>
    __device__ __forceinline__ void mma(float *d, const mma_operands &in) const
    {
        const float4 sums = compute(kind, a, b, {d[0], d[1], d[2], d[3]}, in);
        d[0] = sums.x;
        d[1] = sums.y;
        d[2] = sums.z;
        d[3] = sums.w;
    }
};

} // namespace moebit::sm120

#endif
