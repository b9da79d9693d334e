#include "tests/cuda/twins.h"

#include "cuda/blackwell/blackwell.cuh"

#include <algorithm>
#include <utility>

void plant_in_twins(moebit_context *twins, twin_fault fault)
{
    using planted = moebit::blackwell::planted_fault;
    const planted faults[] = {
        planted::none,      planted::reversed_scales, planted::coarse_sums, planted::lost_commit,
        planted::other_ex2, planted::signed_scales,   planted::negated_sums};
    moebit::state_of(twins)->native->planted = faults[fault];
}

const char *compare_approximations(moebit_context *twins)
{
    return moebit::blackwell::check_approximations(twins)
               ? moebit::state_of(twins)->native->kernels.name
               : nullptr;
}

bool took_exact_emulation(moebit_context *twins)
{
    return std::exchange(moebit::state_of(twins)->taken[moebit::path::emulated_exact], false);
}

void shrink_gpu(moebit_context *twins, int multiprocessors, int shared_bytes)
{
    moebit::cuda_state &state = *moebit::state_of(twins);
    state.multiprocessors = multiprocessors;
    state.most_block_bytes = std::min(state.most_block_bytes, shared_bytes);
}
