#include "cuda/sm90/split.cuh"

template void moebit::sm90::run_split<moebit::decoding::mxfp4>(moebit_context *,
                                                               const experts_job &, experts_launch);
