#include "cuda/sm90/tilings.cuh"

template void moebit::sm90::run<moebit::decoding::nvfp4>(moebit_context *, const experts_job &,
                                                         experts_launch);
