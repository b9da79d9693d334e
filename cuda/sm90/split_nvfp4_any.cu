#include "cuda/sm90/split.cuh"

template void moebit::sm90::run_split<moebit::decoding::nvfp4_any>(moebit_context *,
                                                                   const experts_job &,
                                                                   experts_launch);
