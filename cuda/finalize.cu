#include "cuda/elementwise.cuh"
#include "cuda/finalize.cuh"
#include "ref/finalize.h"

namespace moebit
{

constexpr int sum_threads = 128;

/* It may start while the experts kernel runs, which routing has finished before. With more
 * blocks to a multiprocessor, ptxas saves registers by waiting for each row in turn. */
static __global__ void __launch_bounds__(sum_threads, 8)
    sum_kernel(const __grid_constant__ moebit_finalize_job job, unsigned row_blocks)
{
    const int64_t token = blockIdx.x / row_blocks;
    const int index = static_cast<int>(blockIdx.x % row_blocks * sum_threads + threadIdx.x);
    const bool inside = index < job.cols / vector_size;
    const lane_slot own(job, token);
    wait_for_previous_kernel();
    const uint4 sum = sum_slots(job, own, index, inside);
    if (inside)
        *vector_at(job.y, token, index) = sum;
}

/* Lane k gets the slot that is added k-th. The shared slots stay behind the routed ones. */
static __device__ lane_slot in_order_of_arrival(const moebit_finalize_job &job, int64_t token,
                                                lane_slot own)
{
    const int lane = lane_index();
    const int64_t time = lane < job.slots ? moebit_arrival_time(&job, token, lane) : 0;
    const bool routed = lane < job.routed_slots;
    int turn = routed ? 0 : job.routed_slots;
    for (int slot = 0; slot < job.slots; slot++)
        turn += (__shfl_sync(all_lanes, time, slot) < time) & (routed == (slot < job.routed_slots));
    int source = lane;
    for (int slot = 0; slot < job.slots; slot++)
        source = __shfl_sync(all_lanes, turn, slot) == lane ? slot : source;
    own.row = __shfl_sync(all_lanes, own.row, source);
    own.weight = __shfl_sync(all_lanes, own.weight, source);
    return own;
}

/* Any sum of one rank. A `rounding` of NONE stands for any. */
template <moebit_finalize_variant variant, bool flush, bool rounds_products, moebit_dtype rounding>
static __global__ void __launch_bounds__(sum_threads, 6)
    any_sum_kernel(const __grid_constant__ moebit_finalize_job given, unsigned row_blocks)
{
    moebit_finalize_job job = given;
    job.variant = variant;
    job.flush = flush;
    job.rounds_products = rounds_products;
    job.rounding = rounding == MOEBIT_DTYPE_NONE ? job.rounding : rounding;
    const int64_t token = blockIdx.x / row_blocks;
    const int index = static_cast<int>(blockIdx.x % row_blocks * sum_threads + threadIdx.x);
    const bool inside = index < job.cols / vector_size;
    lane_slot own(job, token);
    if (job.sorted)
        own = in_order_of_arrival(job, token, own);
    const auto add_up = [&](bool unfused, bool reads, int first, int end) {
        moebit_finalize_job known = job;
        known.unfused = unfused;
        return add_slots(
            job, own, index, reads, first, end,
            [&](float sum, float value, float weight, bool live) {
                const float next = moebit_finalize_add(&known, sum, {true, value, weight}, 1, true);
                return live ? next : sum;
            });
    };
    rehearse_then_run([&](bool real) {
        vector sum = {}, shared = {};
#pragma unroll 1
        for (int routed = job.routed_slots == job.slots; routed < 2; routed++) {
            shared = sum;
            const int first = routed ? 0 : job.routed_slots,
                      end = routed ? job.routed_slots : job.slots;
            sum = job.unfused ? add_up(true, real && inside, first, end)
                              : add_up(false, real && inside, first, end);
        }
        const int first = inside ? index * vector_size : 0;
        if (job.routed_scale != 1 || job.routed_slots < job.slots || moebit_has(job.shared) ||
            job.rounding != job.y.dtype)
#pragma unroll
            for (int i = 0; i < vector_size; i++)
                sum.at[i] =
                    moebit_finalize_partial(&job, 0, token, first + i, sum.at[i], shared.at[i]);
        if (!real || !inside)
            return;
        if (job.y.dtype != MOEBIT_DTYPE_F32)
            *vector_at(job.y, token, index) =
                job.y.dtype == MOEBIT_DTYPE_BF16 ? pack_bf16(sum) : pack_f16(sum);
        else
#pragma unroll
            for (int i = 0; i < vector_size; i++)
                moebit_store(job.y, token, first + i, sum.at[i]);
    });
}

using summing = void (*)(moebit_finalize_job, unsigned);

/* Null if no kernel has the job's options. */
static summing choose_kernel(const moebit_finalize_job &job)
{
    constexpr moebit_finalize_variant ordered = MOEBIT_FINALIZE_TRTLLM,
                                      atomic = MOEBIT_FINALIZE_CUTEDSL_ATOMIC;
    constexpr moebit_dtype bf16 = MOEBIT_DTYPE_BF16, any = MOEBIT_DTYPE_NONE;
    if (sums_by_vectors(job))
        return sum_kernel;
    if (!reads_by_vectors(job) || !aligned(job.y.data, 2 * job.y.stride) || moebit_has(job.wide))
        return nullptr;
    if (job.variant == ordered && !job.rounds_products)
        return job.flush ? any_sum_kernel<ordered, true, false, any>
                         : any_sum_kernel<ordered, false, false, any>;
    if (job.flush || job.rounding != bf16)
        return nullptr;
    return job.variant == ordered  ? any_sum_kernel<ordered, false, true, bf16>
           : job.variant == atomic ? any_sum_kernel<atomic, false, false, bf16>
                                   : nullptr;
}

void finalize(moebit_context *context, const moebit_finalize_job *job)
{
    const int64_t row_blocks = moebit_ceil_div(job->cols, sum_threads * vector_size);
    const summing kernel = choose_kernel(*job);
    if (kernel && job->rows * row_blocks <= INT32_MAX)
        launch(context, kernel,
               {job->rows * row_blocks, sum_threads, 0, state_of(context)->after_experts}, *job,
               static_cast<unsigned>(row_blocks));
    else
        each_position<moebit_finalize_job, moebit_finalize_at>(context, job);
}

} // namespace moebit
