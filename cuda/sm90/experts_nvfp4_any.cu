#include "cuda/sm90/experts.cuh"

void moebit::sm90::run_nvfp4_any(moebit_context *context, const experts_job &job, experts_launch size)
{
    run<decoding::nvfp4_any>(context, job, size);
}
