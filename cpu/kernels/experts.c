/* What follows each GEMM. Jobs are copied, so that a store does not make the compiler reload them.
 */
#include "cpu/kernels/kernels.h"

#include "cpu/kernels/activation.h"
#include "cpu/kernels/views.h"
#include "ref/experts.h"

static void clear(moebit_view view, int64_t row, int64_t first, int64_t end)
{
    const int64_t width = view.dtype == MOEBIT_DTYPE_F32 ? 4 : 2;
    memset((uint8_t *)view.data + (row * view.stride + first) * width, 0,
           (size_t)((end - first) * width));
}

INLINE vfloat load_bias(const float *bias, int64_t count, float divisor)
{
    const vfloat value = v_load_floats(bias, count);
    return divisor == 1 ? value : value / divisor;
}

INLINE vfloat within_bf16(bool saturates, vfloat x)
{
    return saturates ? v_max(v_all(-MOEBIT_BF16_MAX), v_min(v_all(MOEBIT_BF16_MAX), x)) : x;
}

INLINE vfloat scale_sum(moebit_sum_factors factors, vfloat sum, const float *channel_scale,
                        int64_t channel, int64_t count)
{
    sum = (sum * factors.first) * factors.second;
    return (channel_scale ? sum * v_load_floats(channel_scale + channel, count) : sum) *
           factors.last;
}

static void scale_sums(const moebit_gate_up_job *shared, int64_t route, moebit_sum_scales scales,
                       int64_t first, int64_t end)
{
    const moebit_gate_up_job job = *shared;
    const moebit_sum_factors factors = moebit_gate_up_factors(shared, route, scales);
    const int64_t channels = job.routes.experts[route] * job.cols;
    for (int64_t col = first; col < end; col += LANES) {
        vfloat value = scale_sum(factors, v_load(job.values, route, col, end - col),
                                 job.channel_scale, channels + col, end - col);
        if (job.rounds_before_bias)
            value = v_round_bf16(value);
        if (job.bias)
            value += load_bias(job.bias + channels + col, end - col, scales.bias_divisor);
        v_store(job.values, route, col, end - col,
                job.bf16 ? v_round_bf16(within_bf16(job.saturates, value)) : value);
    }
}

void KERNEL(gate_up)(const void *any, int64_t route, int64_t first, int64_t end)
{
    const moebit_gate_up_job *job = any;
    const int32_t expert = job->routes.experts[route];
    if (expert < 0) {
        clear(job->values, route, first, end);
        return;
    }
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    scale_sums(job, route, scales->gate, first, moebit_least(end, job->gate_cols));
    scale_sums(job, route, scales->up, moebit_most(first, job->gate_cols), end);
}

NOT_INLINED void activate_one_by_one(const moebit_activate_job *job, int64_t route, int64_t first,
                                     int64_t end)
{
    for (int64_t col = first; col < end; col++)
        moebit_activate_at(job, route, col);
}

void KERNEL(activate)(const void *any, int64_t route, int64_t first, int64_t end)
{
    const moebit_activate_job job = *(const moebit_activate_job *)any;
    const int32_t expert = job.routes.experts[route];
    if (expert < 0) {
        clear(job.h, route, first, end);
        return;
    }
    if (!v_can_activate(&job.rule)) {
        activate_one_by_one(any, route, first, end);
        return;
    }
    const moebit_activation_constants constants = job.routes.scales[expert].activation;
    const int64_t up = moebit_is_gated(job.rule.kind) ? job.cols : 0;
    for (int64_t col = first; col < end; col += LANES) {
        vfloat h = v_activate(&job.rule, &constants, v_load(job.gate_up, route, col, end - col),
                              v_load(job.gate_up, route, up + col, end - col));
        if (job.weighted)
            h *= job.routes.weights[route];
        v_store(job.h, route, col, end - col,
                job.bf16 ? v_round_bf16(within_bf16(job.saturates, h)) : h);
    }
}

void KERNEL(down)(const void *any, int64_t route, int64_t first, int64_t end)
{
    const moebit_down_job job = *(const moebit_down_job *)any;
    const int32_t expert = job.routes.experts[route];
    if (expert < 0) {
        if (job.clears)
            clear(job.out, route, first, end);
        return;
    }
    const moebit_down_factors factors = moebit_down_factors_of(any, route, expert);
    const float bias_divisor = job.routes.scales[expert].down.bias_divisor;
    const int64_t row = job.out_rows ? job.out_rows[route] : route, channels = expert * job.cols;
    for (int64_t col = first; col < end; col += LANES) {
        vfloat value = scale_sum(factors.sum, v_load(job.sums, route, col, end - col),
                                 job.channel_scale, channels + col, end - col);
        if (job.rounds_before_bias)
            value = v_round_bf16(value);
        if (job.bias)
            value +=
                factors.bias_weight * load_bias(job.bias + channels + col, end - col, bias_divisor);
        value *= factors.scale;
        value = (factors.rounds ? v_round_bf16(value) : value) * factors.weight;
        v_store(job.out, row, col, end - col, within_bf16(job.saturates, value));
    }
}

INLINE void add_columns(moebit_add_part_job job, int64_t route, float scale, int64_t first,
                        int64_t end)
{
    for (int64_t col = first; col < end; col += LANES) {
        vfloat sum = v_load(job.part, route, col, end - col);
        if (job.bf16)
            sum = v_round_bf16(sum * scale);
        if (!job.starts)
            sum += v_load(job.total, route, col, end - col);
        v_store(job.total, route, col, end - col, job.bf16 ? v_round_bf16(sum) : sum);
    }
}

void KERNEL(add_part)(const void *any, int64_t route, int64_t first, int64_t end)
{
    const moebit_add_part_job *job = any;
    const int32_t expert = job->routes.experts[route];
    if (expert < 0)
        return;
    const moebit_expert_scales *scales = &job->routes.scales[expert];
    add_columns(*job, route, scales->gate.scale, first, moebit_least(end, job->gate_cols));
    add_columns(*job, route, job->gate_cols == 0 ? scales->down.scale : scales->up.scale,
                moebit_most(first, job->gate_cols), end);
}
