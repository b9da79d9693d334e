/* What the Blackwell instructions and their software twins are given, and how they report. */
#ifndef MOEBIT_CUDA_BLACKWELL_SETUP_CUH
#define MOEBIT_CUDA_BLACKWELL_SETUP_CUH

#include "common/options/mma_models.h"
#include "cuda/cuda.cuh"

namespace moebit::blackwell
{

/* An instruction reads this much of each row of its operands. */
constexpr int instruction_bytes = 32;

/* As PTX names them. The last two have no scales. */
enum class mma_kind {
    mxf4nvf4,
    mxf4,
    mxf8f6f4,
    f8f6f4,
    f16
};

__host__ __device__ constexpr bool is_four_bit(mma_kind kind)
{
    return kind == mma_kind::mxf4nvf4 || kind == mma_kind::mxf4;
}

/* Of one row in one instruction. */
__host__ __device__ constexpr int scale_count(mma_kind kind)
{
    return kind == mma_kind::mxf4nvf4 ? 4 : kind == mma_kind::mxf4 ? 2 : kind == mma_kind::mxf8f6f4;
}

/* Hardware reports only the first. */
enum class fault {
    none,
    timed_out,
    bad_allocation,
    not_allocated,
    not_deallocated,
    not_written,
    not_committed,
    scales_in_use,
    wrong_lanes,
    missing_fence,
    bad_instruction_descriptor,
    bad_matrix_descriptor,
    bad_tensor_map,
    bad_operand,
    too_many_in_flight,
};

inline const char *describe(fault kind)
{
    switch (kind) {
    case fault::none:
        return "no fault";
    case fault::timed_out:
        return "a tcgen05.commit did not arrive within its time limit";
    case fault::bad_allocation:
        return "tensor memory was allocated or freed against the rules";
    case fault::not_allocated:
        return "tensor memory was used outside its allocation";
    case fault::not_deallocated:
        return "a block ended without freeing its tensor memory";
    case fault::not_written:
        return "tensor memory was read before anything was written to it";
    case fault::not_committed:
        return "tensor memory was touched before the commit of an instruction that uses it";
    case fault::scales_in_use:
        return "scales were overwritten while a multiplication still needed them";
    case fault::wrong_lanes:
        return "a warp addressed lanes of tensor memory that it cannot reach";
    case fault::missing_fence:
        return "a tcgen05 instruction came without the fences that it needs";
    case fault::bad_instruction_descriptor:
        return "an instruction descriptor is invalid";
    case fault::bad_matrix_descriptor:
        return "a shared-memory descriptor is invalid";
    case fault::bad_tensor_map:
        return "a tensor map is invalid, or its box was copied from or to a wrong place";
    case fault::bad_operand:
        return "an mma.sync has stray bits in its E2M1 bytes, or an invalid scale selector";
    case fault::too_many_in_flight:
        return "more instructions were in flight than the twin can hold";
    }
    return "an unknown fault";
}

/* Ways to make the twins unlike the kernels' idea of the hardware, to test the first-use check. */
enum class planted_fault {
    none,
    reversed_scales,
    coarse_sums,
    lost_commit,
    other_ex2,
    signed_scales,
    negated_sums
};

struct instruction_setup {
    volatile fault *report; /* device memory or pinned host memory; the first fault stays */

    /* The rest is for the twins. */
    void *memory; /* twin::bytes for each block of the grid */
    moebit_mma_model four_bit, eight_bit, sixteen_bit;
    planted_fault planted;

    __device__ void fail(fault kind) const
    {
        if (*report == fault::none)
            *report = kind;
    }

    /* Returns `holds`. */
    __device__ bool require(bool holds, fault otherwise) const
    {
        if (!holds)
            fail(otherwise);
        return holds;
    }
};

inline instruction_setup make_setup(volatile fault *report, void *twin_memory)
{
    return {report,
            twin_memory,
            moebit_blackwell_4_bit,
            moebit_blackwell_8_bit,
            moebit_hopper_16_bit,
            planted_fault::none};
}

} // namespace moebit::blackwell

#endif
