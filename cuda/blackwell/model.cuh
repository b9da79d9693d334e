/* The arithmetic of both families' twins: one instruction is one step of the sm100 model. */
#ifndef MOEBIT_CUDA_BLACKWELL_MODEL_CUH
#define MOEBIT_CUDA_BLACKWELL_MODEL_CUH

#include "cuda/blackwell/setup.cuh"

namespace moebit::blackwell
{

/* What an instruction has read of one row, as a plain operand holds it. */
struct operand_row {
    moebit_format format;
    uint32_t words[MOEBIT_LONG_STEP / 8];
    uint64_t scales;
};

struct decoded_row {
    moebit_factor factors[MOEBIT_LONG_STEP];
};

class instruction_model
{
    moebit_mma_model model;
    moebit_reading reading;
    planted_fault planted;

  public:
    __device__ instruction_model(const instruction_setup &setup, mma_kind kind,
                                 bool long_step = false)
        : model(is_four_bit(kind)       ? setup.four_bit
                : kind == mma_kind::f16 ? setup.sixteen_bit
                                        : setup.eight_bit),
          reading(is_four_bit(kind) ? MOEBIT_READ_GROUPED : MOEBIT_READ_NATIVE),
          planted(setup.planted)
    {
        if (long_step)
            model.products = MOEBIT_LONG_STEP;
        if (planted == planted_fault::coarse_sums)
            model.result_bits--;
    }

    /* A row's scales start at `byte` of a register or of a cell of tensor memory. */
    __device__ uint32_t select_scales(uint32_t word, int byte) const
    {
        return (planted == planted_fault::reversed_scales ? __byte_perm(word, 0, 0x0123) : word) >>
               8 * byte;
    }

    /* Not inlined, like the next, or every kernel would take minutes to compile. */
    __device__ __noinline__ void decode(operand_row row, decoded_row &decoded) const
    {
        if (planted == planted_fault::signed_scales && row.format == MOEBIT_FORMAT_NVFP4 &&
            (row.scales & 0x80808080))
            row.scales = UINT64_MAX; /* NaN */
        const moebit_operand operand = {row.format, MOEBIT_SCALE_LAYOUT_LINEAR,
                                        1,          reinterpret_cast<uint8_t *>(row.words),
                                        0,          &row.scales,
                                        0};
#pragma unroll 1
        for (int k = 0; k < model.products; k++)
            decoded.factors[k] = moebit_operand_factor(&operand, reading, 0, k);
    }

    __device__ __noinline__ float step(const decoded_row &a, const decoded_row &b, float c) const
    {
        const float sum = moebit_mma_step(&model, a.factors, b.factors, model.products, c);
        return planted == planted_fault::negated_sums ? -sum : sum;
    }
};

} // namespace moebit::blackwell

#endif
