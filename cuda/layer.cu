/* The layer on the tensor cores. After the prologue, one kernel runs both GEMMs if it has the
 * activation and the quantizer between them. Otherwise each GEMM is a launch of that kernel, and
 * tokens.cu does the work between. */
#include "cuda/blackwell/blackwell.cuh"
#include "cuda/prologue.cuh"
#include "cuda/rules.cuh"
#include "cuda/tokens.cuh"

namespace moebit
{

constexpr int most_speculated_bytes = 8 << 20; /* what memory delivers while routing runs */

static bool has_fused_activation(const moebit_layer &layer)
{
    const moebit_gate_up_job &gate_up = layer.gate_up;
    return index_of(layer.activate.rule) < fused_rule_count &&
           !(gate_up.bias && layer.folded_raw) &&
           !(gate_up.saturates && (gate_up.bf16 || layer.activate.bf16)) &&
           !layer.activate.weighted;
}

static bool has_plain_activation(const moebit_layer &layer)
{
    const moebit_gate_up_job &gate_up = layer.gate_up;
    return index_of(layer.activate.rule) == plain_rule && !layer.folded_raw && !layer.clamps &&
           !gate_up.weighted && !gate_up.channel_scale && !gate_up.token_scale &&
           !moebit_scales_whole_rows(&layer.quantize) && !gate_up.bias && !gate_up.bf16 &&
           !gate_up.scaled && !layer.activate.bf16 &&
           gate_up.scale_order == MOEBIT_SCALE_ORDER_TOGETHER;
}

/* Beside those of the prologue, the epilogue has the recipes of fp8_block that clamp. Blocks that
 * span several warps' units need the layout of a gate. */
static bool has_fused_requantizer(const moebit_context *context, const moebit_layer &layer)
{
    const moebit_recipe recipe = layer.requantize.recipe;
    if (layer.gemm1.plan.promoted && blackwell::serves(context, layer.gemm1.b))
        return false;
    if (!layer.gemm1.b.gated && (blackwell::serves(context, layer.gemm1.b) ||
                                 moebit_format_block(layer.requantize.out.format) > strip_rows))
        return false;
    if (layer.requantize.out.format == MOEBIT_FORMAT_FP8_BLOCK)
        return recipe == MOEBIT_RECIPE_VLLM || recipe == MOEBIT_RECIPE_VLLM_FUSED ||
               recipe == MOEBIT_RECIPE_VLLM_TRITON;
    return has_fused_quantizer(context, layer.requantize, layer.gemm2);
}

static bool has_plain_rows(const moebit_layer &layer)
{
    const moebit_down_job &down = layer.down;
    return !layer.folded_raw && !down.weighted && !down.channel_scale && !down.saturates &&
           !down.rounds_before_bias && !down.scaled &&
           down.weight_at == MOEBIT_ROUTER_WEIGHT_AT_SUM &&
           down.scale_order == MOEBIT_SCALE_ORDER_TOGETHER &&
           !moebit_scales_whole_rows(&layer.requantize);
}

static bool has_plain_tokens(const moebit_context *context, const moebit_layer &layer)
{
    const moebit_source &source = layer.quantize.source;
    return has_fused_quantizer(context, layer.quantize, layer.gemm1) &&
           (source.x.dtype == MOEBIT_DTYPE_BF16 ||
            (source.x.dtype == MOEBIT_DTYPE_F16 &&
             layer.quantize.out.format != MOEBIT_FORMAT_BF16)) &&
           aligned(source.x.data, 2 * source.x.stride) && source.x.stride <= INT32_MAX / 2 &&
           !source.route_weights;
}

/* Routes the tokens, and returns them as GEMM1 reads them: BF16 ones where they lie. */
static made_tokens begin_layer(moebit_context *context, const moebit_layer &layer, experts_job *job)
{
    const moebit_view x = layer.quantize.source.x;
    made_tokens made = {{}, const_cast<float *>(layer.gate_up.token_scale)};
    if (layer.quantized) {
        made.tokens = tokens_for(context, layer.gemm1);
    } else if (!has_plain_tokens(context, layer)) {
        run_prologue(context, layer, job, nullptr);
        return quantize_tokens(context, layer.quantize, &job->gemm);
    } else if (method_of(context, layer.gemm1) == gemm_method::native) {
        made.tokens = blackwell::quantize_tokens(context, layer.quantize);
    } else if (layer.quantize.out.format == MOEBIT_FORMAT_BF16) {
        made.tokens = {MOEBIT_FORMAT_BF16,
                       MOEBIT_SCALE_LAYOUT_LINEAR,
                       1,
                       static_cast<uint8_t *>(x.data),
                       2 * x.stride,
                       nullptr,
                       0};
    } else {
        made.tokens = take_tokens(context, layer.gemm1);
        if (moebit_scales_whole_rows(&layer.quantize))
            made.row_scales = take<float>(context, layer.quantize.rows);
        run_prologue(context, layer, job, &made);
        return made;
    }
    run_prologue(context, layer, job, nullptr);
    return made;
}

static void run_together(moebit_context *context, const moebit_layer &layer, experts_job job,
                         experts_launch size)
{
    const moebit_operand h = take_tokens(context, layer.gemm2);
    job.part = experts_part::both;
    job.activate = layer.activate;
    job.plain_activation = has_plain_activation(layer);
    job.rule = index_of(layer.activate.rule);
    job.requantize = layer.requantize;
    job.h = h.data;
    job.h_scales = static_cast<float *>(h.scales);
    job.phases[1] = describe_phase(layer.gemm2, h);
    if (!layer.gemm1.b.gated)
        note(context, path::ungated);
    if (moebit_scales_whole_rows(&layer.requantize)) {
        note(context, path::row_scales);
        job.activated = take<float>(context, size.routes * layer.requantize.width);
        job.down.token_scale = job.requantize.token_scale = take<float>(context, size.routes);
        job.phases[rows_phase].weights = job.phases[1].weights;
        job.phases[rows_phase].tokens = h.data;
        job.phases[rows_phase].chunks = 1;
    }
    run_experts(context, job, size);
}

static void run_apart(moebit_context *context, moebit_layer layer, experts_job job,
                      experts_launch size)
{
    job.part = experts_part::first;
    job.sums = take<float>(context, size.routes * layer.gate_up.cols);
    job.sums_stride = layer.gate_up.cols;
    run_experts(context, job, size);

    layer.gate_up = job.gate_up;
    job.part = experts_part::second;
    job.gemm = layer.gemm2;
    const made_tokens h = activate_tokens(context, layer, job.sums, &job.gemm);
    job.phases[0] = describe_phase(layer.gemm2, h.tokens);
    job.down.token_scale = h.row_scales;
    run_experts(context, job, size);
}

bool fused_layer(moebit_context *context, const moebit_layer *layer)
{
    const gemm_method method = method_of(context, layer->gemm1);
    const moebit_view rows = layer->down.out;
    const bool together = has_fused_activation(*layer) && has_fused_requantizer(context, *layer);
    const bool general = method != gemm_method::native; /* tokens.cu does not serve those kernels */
    if (method == gemm_method::none || method_of(context, layer->gemm2) != method ||
        !is_aligned_bf16(rows) || rows.stride > INT32_MAX ||
        !(together || (general && can_make_tokens(layer->requantize))) ||
        !(layer->quantized || has_plain_tokens(context, *layer) ||
          (general && can_make_tokens(layer->quantize))))
        return false;
    const int64_t routes = layer->gemm1.routes;
    experts_job job = {};
    job.gemm = layer->gemm1;
    job.experts = static_cast<int>(layer->gemm1.b.experts);
    job.counters = state_of(context)->counters;
    job.capacity = static_cast<int>(routes);
    job.gate_up = layer->gate_up;
    job.act_format = layer->requantize.out.format;
    job.down = layer->down;
    job.plain_rows = has_plain_rows(*layer);
    if (job.down.clears && moebit_running(context))
        context->backend.fill(context, rows.data, 0, 2 * job.down.cols, routes, 2 * rows.stride);
    const made_tokens x = begin_layer(context, *layer, &job);
    job.phases[0] = describe_phase(layer->gemm1, x.tokens);
    job.gate_up.token_scale = x.row_scales;
    const experts_launch size = {routes, routes / moebit_most(layer->slots.num_experts, 1)};
    if (size.routes_per_expert > 0) /* most experts will be used */
        job.speculated_bytes = static_cast<int>(moebit_least(
            most_speculated_bytes, packed_shape(layer->gemm1.b).offset(job.experts, 0, 0)));
    if (moebit_running(context) && !job.order)
        note(context, path::lone_token);
    if (together)
        run_together(context, *layer, job, size);
    else
        run_apart(context, *layer, job, size);
    state_of(context)->after_experts = true;
    return true;
}

} // namespace moebit
