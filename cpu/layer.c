/* The layer in two passes: GEMM1 with the activation and requantization, then GEMM2 with its
 * rounding. The fp32 sums never leave a thread's cache. */
#include "cpu/cpu.h"

#include "common/layer/routing.h"
#include "common/ops/quantize.h"

#define WIDEST_VECTOR 16

typedef struct fusion {
    const moebit_cpu_kernels *kernels;
    moebit_layer layer;
    float *block_amax; /* for fp8_block */
} fusion;

/* The stages index rows by route, so a row in scratch is a view without a stride. */
static moebit_view row_view(float *sums)
{
    return (moebit_view){sums, 0, MOEBIT_DTYPE_F32};
}

static void finish_gemm1(const void *work, const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    const fusion *fused = work;
    const moebit_cpu_kernels *kernels = fused->kernels;
    moebit_gate_up_job gate_up = fused->layer.gate_up;
    moebit_activate_job activate = fused->layer.activate;
    moebit_quantize_job requantize = fused->layer.requantize;
    const int unit = moebit_quantize_unit(requantize.out.format);
    for (int32_t i = 0; i < tile->count; i++) {
        const int64_t route = tile->routes[i];
        gate_up.values = activate.gate_up = activate.h = requantize.source.x =
            row_view(tile->sums[i]);
        for (int64_t half = 0; half < gate_up.cols; half += activate.cols)
            kernels->gate_up(&gate_up, route, half + first, half + end);
        kernels->activate(&activate, route, first, end);
        if (fused->block_amax) {
            const moebit_amax_job amax = {requantize.rows,
                                          moebit_ceil_div(activate.cols, MOEBIT_FP8_BLOCK),
                                          MOEBIT_FP8_BLOCK, requantize.source, fused->block_amax};
            kernels->amax(&amax, route, first / MOEBIT_FP8_BLOCK,
                          moebit_ceil_div(end, MOEBIT_FP8_BLOCK));
        }
        kernels->quantize(&requantize, route, first / unit, moebit_ceil_div(end, unit));
    }
}

static void finish_gemm2(const void *work, const moebit_cpu_tile *tile, int64_t first, int64_t end)
{
    const fusion *fused = work;
    moebit_down_job down = fused->layer.down;
    for (int32_t i = 0; i < tile->count; i++) {
        down.sums = row_view(tile->sums[i]);
        fused->kernels->down(&down, tile->routes[i], first, end);
    }
}

static moebit_operand take_operand(moebit_context *context, const moebit_quantize_job *job)
{
    moebit_quantized matrix = {job->out.format, .block_rows = 1, .rows = job->rows,
                               .cols = job->width};
    moebit_complete_quantized(context, &matrix);
    return moebit_operand_of(&matrix);
}

static void clear_other_routes(const fusion *fused)
{
    const moebit_down_job *down = &fused->layer.down;
    for (int64_t route = 0; route < down->rows; route++)
        if (down->routes.experts[route] < 0)
            fused->kernels->down(down, route, 0, down->cols);
}

bool moebit_cpu_fused_layer(moebit_context *context, const moebit_layer *given)
{
    /* A scale for a whole row of the intermediate has to wait for all its columns. */
    if (moebit_scales_whole_rows(&given->requantize))
        return false;
    /* The GEMMs start at whole vectors of columns, and the up half is run from its first column. */
    if (given->gate_up.cols > given->activate.cols && given->activate.cols % WIDEST_VECTOR != 0)
        return false;
    if (!moebit_cpu_splits(context, &given->gemm1) || !moebit_cpu_splits(context, &given->gemm2))
        return false;
    fusion fused = {moebit_cpu_kernels_of(context), *given, NULL};
    moebit_layer *layer = &fused.layer;
    moebit_run_routing(context, layer);
    moebit_sort_routes(context, layer);
    if (!layer->quantized) {
        layer->gemm1.a = layer->quantize.out = take_operand(context, &layer->quantize);
        moebit_quantize_compose(context, layer->quantize);
    }
    layer->gemm2.a = layer->requantize.out = take_operand(context, &layer->requantize);
    if (layer->gemm2.a.format == MOEBIT_FORMAT_FP8_BLOCK)
        layer->requantize.amax = fused.block_amax = moebit_take(
            context, layer->requantize.rows * layer->gemm2.a.scale_stride, sizeof(float));

    const bool gated = layer->gate_up.cols > layer->activate.cols;
    moebit_cpu_multiply(context, &layer->gemm1,
                        &(moebit_cpu_epilogue){finish_gemm1, &fused, gated});
    moebit_cpu_multiply(context, &layer->gemm2,
                        &(moebit_cpu_epilogue){finish_gemm2, &fused, false});
    if (layer->down.clears && moebit_running(context))
        clear_other_routes(&fused);
    return true;
}
