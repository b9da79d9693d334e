#include "cuda/tiled/portable.cuh"

template void moebit::run_portable<moebit::decoding::nvfp4_any>(moebit_context *,
                                                                const experts_job &,
                                                                experts_launch);
