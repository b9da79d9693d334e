#include "cuda/sm90/split.cuh"

template void moebit::sm90::run_split<moebit::decoding::int4>(moebit_context *, const experts_job &,
                                                              experts_launch);
