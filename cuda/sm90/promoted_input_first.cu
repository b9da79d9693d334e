#include "cuda/sm90/promoted.cuh"

template void moebit::sm90::run_promoted<MOEBIT_SCALE_ORDER_INPUT_FIRST>(moebit_context *,
                                                                         const experts_job &,
                                                                         experts_launch);
