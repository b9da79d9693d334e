#include "cuda/sm90/promoted.cuh"

template void moebit::sm90::run_promoted<MOEBIT_SCALE_ORDER_TOGETHER>(moebit_context *,
                                                                      const experts_job &,
                                                                      experts_launch);
