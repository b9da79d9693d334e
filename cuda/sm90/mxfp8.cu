#include "cuda/sm90/tilings.cuh"

template void moebit::sm90::run<moebit::decoding::mxfp8>(moebit_context *, const experts_job &,
                                                         experts_launch);
