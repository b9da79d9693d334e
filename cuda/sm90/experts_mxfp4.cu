#include "cuda/sm90/experts.cuh"

void moebit::sm90::run_mxfp4(moebit_context *context, const experts_job &job, experts_launch size)
{
    run<decoding::mxfp4>(context, job, size);
}
