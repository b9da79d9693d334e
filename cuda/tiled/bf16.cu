#include "cuda/tiled/portable.cuh"

template void moebit::run_portable<moebit::decoding::bf16>(moebit_context *, const experts_job &,
                                                           experts_launch);
