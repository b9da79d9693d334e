#include "cuda/sm90/checked.cuh"

template void moebit::sm90::run_checked<moebit::decoding::nvfp4, 96>(moebit_context *,
                                                                     const experts_job &,
                                                                     experts_launch);
