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

static void scale_sums(const moebit_gate_up_job *shared, int64_t route, moebit_sum_scales scales,
                       int64_t first, int64_t end)
{
    const moebit_gate_up_job job = *shared;
    const float scale = moebit_gate_up_scale(shared, route, scales.scale);
    const int64_t channels = job.routes.experts[route] * job.cols;
    for (int64_t col = first; col < end; col += LANES) {
        vfloat value = v_load(job.values, route, col, end - col) * scale;
        if (job.channel_scale)
            value *= v_load_floats(job.channel_scale + channels + col, end - col);
        if (job.bias)
            value += load_bias(job.bias + channels + col, end - col, scales.bias_divisor);
        v_store(job.values, route, col, end - col, job.bf16 ? v_round_bf16(value) : value);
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
        v_store(job.h, route, col, end - col, job.bf16 ? v_round_bf16(h) : h);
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
    const moebit_expert_scales scales = job.routes.scales[expert];
    const float weight = job.weighted ? job.routes.weights[route] : 1.0f;
    const float scale =
        scales.down.scale * (job.token_scale ? weight * job.token_scale[route] : weight);
    const float bias_weight = moebit_down_bias_weight(any, route);
    const int64_t row = job.out_rows ? job.out_rows[route] : route;
    for (int64_t col = first; col < end; col += LANES) {
        vfloat value = v_load(job.sums, route, col, end - col) * scale;
        if (job.channel_scale)
            value *= v_load_floats(job.channel_scale + expert * job.cols + col, end - col);
        if (job.bias)
            value += bias_weight * load_bias(job.bias + expert * job.cols + col, end - col,
                                             scales.down.bias_divisor);
        v_store(job.out, row, col, end - col, value * scales.down_scale);
    }
}
