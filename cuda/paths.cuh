/* The GEMMs' fast paths and their ways back. Each notes that it ran, so that the selftest can show
 * that its cases reach them all. */
#ifndef MOEBIT_CUDA_PATHS_CUH
#define MOEBIT_CUDA_PATHS_CUH

#include <stdint.h>

/* X(value, name). These are in the portable kernels too. */
#define MOEBIT_PORTABLE_PATHS(X)                    \
    X(wide_nvfp4, "wide NVFP4 x NVFP4")             \
    X(wide_nvfp4_any, "wide NVFP4")                 \
    X(wide_mxfp4, "wide MXFP4")                     \
    X(wide_int4, "wide INT4")                       \
    X(wide_mxfp8, "wide MXFP8")                     \
    X(wide_bf16, "wide BF16")                       \
    X(row_scales, "row scales between the GEMMs")   \
    X(ungated, "an activation without a gate")      \
    X(lone_token, "a lone token's tiles")           \
    X(emulated_own, "the own chain in pieces")      \
    X(emulated_exact, "exact sums in an interval")  \
    X(emulated_undecided, "an interval's way back") \
    X(emulated_steps, "emulated steps")             \
    X(emulated_lowered, "emulated lowered steps")   \
    X(emulated_groups, "emulated FP4 steps")        \
    X(emulated_long, "emulated long steps")         \
    X(emulated_split, "emulated split sums")        \
    X(emulated_masked, "an emulated split sum's way back")

#define MOEBIT_SM90_PATHS(X)                               \
    X(fp8, "FP8")                                          \
    X(promoted_together, "promoted FP8")                   \
    X(promoted_input_first, "promoted FP8, input first")   \
    X(promoted_weight_first, "promoted FP8, weight first") \
    X(split_narrow, "split sums of few routes")            \
    X(split_sliced, "split sums in slices")                \
    X(split_wide, "split sums of many routes")             \
    X(split_infinite, "a split sum's way back")            \
    X(checked_narrow, "checked runs of few routes")        \
    X(checked_wide, "checked runs of many routes")         \
    X(checked_cleared, "a doubt that the sums clear")      \
    X(checked_groups, "the way back of an FP4 step")       \
    X(checked_long, "the way back of a long step")         \
    X(checked_steps, "the way back of an 8-bit step")      \
    X(checked_below, "an 8-bit step below its sum")        \
    X(checked_exact, "the way back of an exact run")       \
    X(checked_unsettled, "the way back of an exact sum")

namespace moebit
{

#define MOEBIT_PATH_VALUE(value, name) value,
enum class path {
    MOEBIT_PORTABLE_PATHS(MOEBIT_PATH_VALUE) MOEBIT_SM90_PATHS(MOEBIT_PATH_VALUE) count
};

/* The host has one, and the kernels another. */
struct taken_paths {
    bool flags[static_cast<int>(path::count)];

    __host__ __device__ bool &operator[](path which)
    {
        return flags[static_cast<int>(which)];
    }
};

} // namespace moebit

#endif
