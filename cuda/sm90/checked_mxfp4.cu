#include "cuda/sm90/checked.cuh"

template void moebit::sm90::run_checked<moebit::decoding::mxfp4, 64>(moebit_context *,
                                                                     const experts_job &,
                                                                     experts_launch);
