/* The layer, one route at a time, from the oracle's other operations. */
#include "tests/oracle/oracle.h"
#include "tests/support/calls.h"

#include <math.h>
#include <stdlib.h>

typedef struct route {
    const moebit_weights_args *w;
    const moebit_moe_args *m;
    int64_t token, index;
    int expert;
    float weight;
} route;

/* One row of quantized activations, inside the caller's tensors. */
typedef struct quantized_row {
    moebit_tensor data, scale, token_scale;
} quantized_row;

static float or_one(moebit_tensor tensor, int64_t row, int64_t col)
{
    return tensor.dtype ? get(tensor, row, col) : 1;
}

static float channel_scale(const route *r, moebit_tensor scales, int64_t col)
{
    return r->w->format == MOEBIT_FORMAT_FP8_TOKEN
               ? get(scales, r->expert * scales.shape[1] + col, 0)
               : 1;
}

static bool weights_activation(const moebit_moe_args *m)
{
    return m->numerics->router_weight_at == MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION &&
           !m->router_weight_on_input;
}

static bool weights_rows(const moebit_moe_args *m)
{
    return !IS_ONE_OF(m->numerics->router_weight_at, 0, MOEBIT_ROUTER_WEIGHT_AT_SUM,
                      MOEBIT_ROUTER_WEIGHT_AT_ACTIVATION) &&
           !m->router_weight_on_input;
}

static float to_bf16(const moebit_numerics *n, float value)
{
    float rounded = round_to(&BF16, value);
    return isinf(rounded) && n->overflow == MOEBIT_OVERFLOW_SATURATE
               ? copysignf(float_of(0x7f7f0000), value)
               : rounded;
}

/* The scales of one sum. `extra` multiplies whichever comes first. */
typedef struct factors {
    float input, weight, token, channel, extra;
} factors;

static factors factors_of(const oracle_scales *scales, int which, float both)
{
    if (scales->raw || !scales->apart)
        return (factors){1, scales->raw ? 1 : both, 1, 1, 1};
    return (factors){scales->inputs[which], scales->weights[which], 1, 1, 1};
}

static float scaled(const moebit_numerics *n, float sum, factors f)
{
    if (n->scale_order == MOEBIT_SCALE_ORDER_INPUT_FIRST)
        return sum * (f.input * f.token * f.extra) * f.weight * f.channel;
    if (n->scale_order == MOEBIT_SCALE_ORDER_WEIGHT_FIRST)
        return sum * (f.weight * f.extra) * f.channel * (f.input * f.token);
    return sum * (f.input * f.weight * f.token * f.extra) * f.channel;
}

static void copy_values(moebit_tensor to, moebit_tensor from)
{
    for (int64_t col = 0; col < cols_of(from); col++)
        set(to, 0, col, get(from, 0, col));
}

static void quantize_row(const route *r, moebit_tensor x, bool intermediate, quantized_row to)
{
    if (r->w->act_format == MOEBIT_FORMAT_BF16) {
        copy_values(to.data, x);
        return;
    }
    moebit_numerics numerics = *r->m->numerics;
    if (intermediate && numerics.requantize_recipe)
        numerics.recipe = numerics.requantize_recipe;
    moebit_quantize_args args = quantize_args_for(r->w->act_format, x, "");
    args.numerics = &numerics;
    args.data = to.data;
    args.scale = to.scale.dtype ? to.scale : args.scale;
    args.token_scale = to.token_scale;
    if (r->w->act_format == MOEBIT_FORMAT_FP8_TOKEN)
        args.scale = to.token_scale;
    oracle_set_global_scale(r->m->numerics, r->w, r->expert, intermediate, &args);
    /* Only the intermediate's constant follows `scale_max`. */
    bool narrow = numerics.scale_max == MOEBIT_SCALE_MAX_256 && intermediate;
    if (r->w->per_token_scale)
        args.per_token_base = narrow ? 1.0f / 1536 : 1.0f / 2688;
    oracle_quantize(&args);
}

static moebit_format element_format(moebit_format format)
{
    return format == MOEBIT_FORMAT_FP8_TENSOR || format == MOEBIT_FORMAT_FP8_TOKEN
               ? MOEBIT_FORMAT_E4M3
               : format;
}

static int warps_of(moebit_warp_split split)
{
    if (IS_ONE_OF(split, MOEBIT_WARP_SPLIT_4X32, MOEBIT_WARP_SPLIT_4X64))
        return 4;
    return IS_ONE_OF(split, MOEBIT_WARP_SPLIT_2X32, MOEBIT_WARP_SPLIT_2X64) ? 2 : 1;
}

static void multiply(const route *r, quantized_row a, moebit_tensor b, moebit_tensor b_scale,
                     moebit_tensor sums)
{
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.numerics = r->m->numerics;
    args.a_format = element_format(r->w->act_format), args.a = a.data, args.a_scale = a.scale;
    args.b_format = element_format(r->w->format);
    args.b = slice(b, r->expert, 1),
    args.b_scale = slice(args.b_format == MOEBIT_FORMAT_E4M3 ? ABSENT : b_scale, r->expert, 1);
    args.d = sums;
    oracle_dot(&args);
}

/* One warp's sums of the elements [first, end). */
static moebit_tensor warp_sums(const route *r, quantized_row a, bool down, int64_t first,
                               int64_t end, int warp)
{
    const moebit_warp_split split = r->m->numerics->warp_split;
    const int64_t turn = IS_ONE_OF(split, MOEBIT_WARP_SPLIT_2X32, MOEBIT_WARP_SPLIT_4X32) ? 32 : 64;
    const int64_t packing = moebit_format_describe(r->w->act_format)->packing;
    const moebit_tensor b = down ? r->w->w2 : r->w->w13,
                        sums = new_matrix(MOEBIT_DTYPE_F32, 1, b.shape[1]);
    a.data = copy_of(a.data);
    for (int64_t col = 0, k = 0; col < cols_of(a.data); col++, k += packing)
        if (k < first || k >= end || k / turn % warps_of(split) != warp)
            set_code(a.data, 0, col, 0);
    multiply(r, a, b, down ? r->w->w2_scale : r->w->w13_scale, sums);
    return sums;
}

/* Returns whether the sums are BF16 partial sums, which have their global scale. */
static bool multiply_in_parts(const route *r, quantized_row a, bool down,
                              const oracle_scales *scales, moebit_tensor sums)
{
    const moebit_numerics *n = r->m->numerics;
    const int64_t depth = cols_of(a.data) * moebit_format_describe(r->w->act_format)->packing;
    const int stream_k = (int)(down ? n->stream_k2 : n->stream_k1), warps = warps_of(n->warp_split);
    const int64_t named = strtol(moebit_choice_name("stream_k1", stream_k), NULL, 10);
    const int64_t length = named ? named : depth, slices = (depth + length - 1) / length;
    const bool narrow = slices > 1 && n->stream_k_sum == MOEBIT_PRECISION_BF16;
    fill(sums, -0.0f);
    for (int64_t slice = slices - 1; slice >= 0; slice--) {
        moebit_tensor parts[4];
        for (int warp = 0; warp < warps; warp++)
            parts[warp] = warp_sums(r, a, down, slice * length, (slice + 1) * length, warp);
        for (int64_t col = 0; col < cols_of(sums); col++) {
            float sum = -0.0f;
            for (int i = 0; i < warps; i++)
                sum += get(parts[n->warp_split == MOEBIT_WARP_SPLIT_4X32 ? 3 - i : i], 0, col);
            float scale = down                              ? scales->down
                          : col < cols_of(r->m->activation) ? scales->gate
                                                            : scales->up;
            sum = get(sums, 0, col) +
                  (narrow ? round_to(&BF16, sum * (scales->raw ? 1 : scale)) : sum);
            set(sums, 0, col, narrow ? round_to(&BF16, sum) : sum);
        }
    }
    return narrow;
}

static void pass_through_fp8_block(moebit_tensor values)
{
    moebit_quantize_args args =
        quantize_args_for(MOEBIT_FORMAT_FP8_BLOCK, values, "recipe=trtllm_gemm");
    oracle_quantize(&args);
    for (int64_t col = 0; col < cols_of(values); col++)
        set(values, 0, col, get(args.data, 0, col) * get(args.scale, 0, col / 128));
}

static void first_half(const route *r, quantized_row x)
{
    const moebit_weights_args *w = r->w;
    const moebit_numerics *n = r->m->numerics;
    moebit_tensor sums = slice(r->m->gemm1, r->index, 1), h = slice(r->m->activation, r->index, 1);
    int64_t width = cols_of(h);
    const oracle_scales scales = oracle_expert_scales(n, w, r->expert);
    const bool has_scale = multiply_in_parts(r, x, false, &scales, sums);
    const bool bias_after =
        w->w13_bias.dtype && IS_ONE_OF(n->bias1, MOEBIT_BIAS1_AFTER, MOEBIT_BIAS1_ACTIVATION);
    const bool rounds_last = !(bias_after && n->bias1 == MOEBIT_BIAS1_ACTIVATION);
    for (int64_t col = 0; col < cols_of(sums); col++) {
        float global = col < width ? scales.gate : scales.up;
        factors f =
            has_scale ? (factors){1, 1, 1, 1, 1} : factors_of(&scales, col >= width, global);
        f.token = or_one(x.token_scale, 0, 0), f.channel = channel_scale(r, w->w13_scale, col);
        if (r->m->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR)
            f.extra = round_to(&BF16, r->weight);
        float value = scaled(n, get(sums, 0, col), f);
        if (n->gemm1_out == MOEBIT_GEMM1_OUT_BF16 && bias_after)
            value = round_to(&BF16, value);
        value += w->w13_bias.dtype
                     ? oracle_folded(&scales, get(w->w13_bias, r->expert, col), global)
                     : -0.0f;
        set(sums, 0, col,
            n->gemm1_out == MOEBIT_GEMM1_OUT_BF16 && rounds_last ? to_bf16(n, value) : value);
    }
    if (n->gemm1_out == MOEBIT_GEMM1_OUT_FP8_BLOCK)
        pass_through_fp8_block(sums);
    for (int64_t col = 0; col < width; col++) {
        float value = oracle_activation(n, w, r->expert, &scales, get(sums, 0, col),
                                        get(sums, 0, cols_of(sums) - width + col));
        value *= weights_activation(r->m) ? r->weight : 1;
        bool narrow = x.token_scale.dtype || n->intermediate == MOEBIT_PRECISION_BF16;
        set(h, 0, col, narrow ? to_bf16(n, value) : value);
    }
}

/* An element of a row that carries its router weight, as vLLM's kernels and transformers make it.
 */
static float weighted_row(const route *r, const oracle_scales *scales, factors f, float sum,
                          int64_t col)
{
    const moebit_numerics *n = r->m->numerics;
    const moebit_tensor bias = r->w->w2_bias;
    if (n->router_weight_at == MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED && !bias.dtype) {
        f.input = f.weight = 1;
        return round_to(&BF16, scaled(n, sum, f)) * round_to(&BF16, r->weight * scales->down);
    }
    bool rounds = IS_ONE_OF(n->router_weight_at, MOEBIT_ROUTER_WEIGHT_AT_ROW,
                            MOEBIT_ROUTER_WEIGHT_AT_ROW_FOLDED);
    float value = scaled(n, sum, f);
    if (bias.dtype && rounds && n->bias2 == MOEBIT_ORDER_AFTER)
        value = round_to(&BF16, value);
    value += bias.dtype ? oracle_folded(scales, get(bias, r->expert, col), scales->down) : -0.0f;
    value *= scales->raw ? scales->down : 1;
    if (n->router_weight_at == MOEBIT_ROUTER_WEIGHT_AT_ACCUMULATOR)
        return value * r->weight;
    return (rounds ? round_to(&BF16, value) : value) * round_to(&BF16, r->weight);
}

/* Also writes the row that finalize adds to `term`. */
static void second_half(const route *r, float weight, moebit_tensor term)
{
    const moebit_weights_args *w = r->w;
    const moebit_moe_args *m = r->m;
    const moebit_numerics *n = m->numerics;
    quantized_row h = {slice(m->h, r->index, 1), slice(m->h_scale, r->index, 1),
                       slice(m->h_token_scale, r->index, 1)};
    quantize_row(r, slice(m->activation, r->index, 1), true, h);
    oracle_scales scales = oracle_expert_scales(n, w, r->expert);
    if (multiply_in_parts(r, h, true, &scales, term) && !scales.raw)
        scales.down = scales.inputs[2] = scales.weights[2] = 1;
    float token_scale = or_one(h.token_scale, 0, 0);
    bool bias_later = n->bias2 == MOEBIT_ORDER_AFTER && n->combine != MOEBIT_COMBINE_ATOMIC &&
                      !weights_activation(m);
    for (int64_t col = 0; col < cols_of(term); col++) {
        float given = w->w2_bias.dtype ? get(w->w2_bias, r->expert, col) : -0.0f;
        factors f = factors_of(&scales, 2, scales.down);
        f.token = token_scale, f.channel = channel_scale(r, w->w2_scale, col);
        if (weights_rows(m)) {
            set(m->gemm2, r->index, col,
                to_bf16(n, weighted_row(r, &scales, f, get(term, 0, col), col)));
            set(term, 0, col, get(m->gemm2, r->index, col));
            continue;
        }
        if (scales.raw && !bias_later) { /* o = (acc + bias2') * scale_2 */
            float sum = scaled(n, get(term, 0, col), f);
            if (w->w2_bias.dtype)
                sum += (weights_activation(m) ? r->weight : 1) *
                       oracle_folded(&scales, given, scales.down);
            set(m->gemm2, r->index, col, to_bf16(n, sum * (scales.down * weight)));
            set(term, 0, col, get(m->gemm2, r->index, col));
            continue;
        }
        given *= scales.divided ? scales.down : 1;
        float bias =
            w->w2_bias.dtype ? (weights_activation(m) ? r->weight : weight) * given : -0.0f;
        f.token *= weight, f.weight = scales.raw ? scales.down : f.weight;
        float value = scaled(n, get(term, 0, col), f);
        set(m->gemm2, r->index, col, to_bf16(n, bias_later ? value : value + bias));
        set(term, 0, col, get(m->gemm2, r->index, col) + (bias_later ? bias : -0.0f));
    }
}

static quantized_row quantize_input(const route *r)
{
    const moebit_moe_args *m = r->m;
    bool weighted = m->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X;
    int64_t row = weighted ? r->index : r->token;
    quantized_row to = {slice(m->x_data, row, 1), slice(m->x_scale, row, 1),
                        slice(m->x_token_scale, row, 1)};
    moebit_tensor x =
        converted(slice(m->x, r->token, 1), weighted ? MOEBIT_DTYPE_BF16 : m->x.dtype);
    for (int64_t col = 0; weighted && col < cols_of(x); col++)
        set(x, 0, col, get(m->x, r->token, col) * round_to(&BF16, r->weight));
    if (r->expert >= 0 || !weighted)
        quantize_row(r, x, false, to);
    return to;
}

static route route_at(const moebit_weights_args *w, const moebit_moe_args *m, int64_t token,
                      int slot)
{
    int top_k = (int)cols_of(m->topk_ids), routed = (int)w->w13.shape[0] - w->num_shared_experts;
    route r = {w, m, token, token * (top_k + w->num_shared_experts) + slot, routed + slot - top_k,
               1};
    if (slot < top_k) {
        r.expert = (int)get(m->topk_ids, token, slot) - m->local_expert_offset;
        r.expert = r.expert < routed ? r.expert : -1;
        r.weight = get(m->topk_weights, token, slot);
    }
    return r;
}

/* y = bf16(y_routed + bf16(o_shared)): the shared slots leave `sum` for a sum of their own. */
static void sum_shared_apart(moebit_finalize_args *sum, int64_t top_k)
{
    moebit_finalize_args shared = *sum;
    shared.row_map = converted(sum->row_map, MOEBIT_DTYPE_I32);
    shared.y = sum->shared_output = new_like(sum->y);
    for (int64_t token = 0; token < rows_of(sum->y); token++)
        for (int64_t slot = 0; slot < cols_of(sum->row_map); slot++)
            set(slot < top_k ? shared.row_map : sum->row_map, token, slot, -1);
    oracle_finalize(&shared);
}

void oracle_moe(const moebit_weights_args *weights, const moebit_moe_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("scale_terms", (int)weights->scale_terms);
    oracle_require("router_weight_on_input", (int)args->router_weight_on_input);
    const moebit_tensor zeroed[] = {args->x_data,  args->x_scale,       args->x_token_scale,
                                    args->gemm1,   args->activation,    args->h,
                                    args->h_scale, args->h_token_scale, args->gemm2};
    for (int i = 0; i < COUNT(zeroed); i++)
        fill(zeroed[i], 0);
    int slots = (int)cols_of(args->topk_ids) + weights->num_shared_experts;
    bool atomic = args->numerics->combine == MOEBIT_COMBINE_ATOMIC;
    moebit_finalize_args sum;
    moebit_finalize_defaults(&sum, sizeof sum);
    sum.numerics = args->numerics, sum.y = args->y;
    sum.rows = new_matrix(MOEBIT_DTYPE_F32, rows_of(args->gemm2), cols_of(args->y));
    sum.row_map = new_matrix(MOEBIT_DTYPE_I32, rows_of(args->y), slots);
    sum.weights = new_matrix(MOEBIT_DTYPE_F32, rows_of(args->y), slots);
    if (IS_ONE_OF(args->numerics->atomic_order, 0, MOEBIT_ATOMIC_ORDER_EXPERT))
        sum.arrival = new_like(sum.row_map);

    for (int64_t i = 0; i < rows_of(sum.rows); i++) {
        route r = route_at(weights, args, i / slots, (int)(i % slots));
        float weight =
            args->router_weight_on_input || weights_activation(args) || weights_rows(args)
                ? 1
                : r.weight;
        set(sum.row_map, 0, i, r.expert < 0 ? -1 : (float)i);
        set(sum.weights, 0, i, atomic ? 1 : weight);
        if (sum.arrival.dtype)
            set(sum.arrival, 0, i, (float)r.expert);
        quantized_row x = quantize_input(&r);
        if (r.expert < 0)
            continue;
        first_half(&r, x);
        second_half(&r, atomic ? weight : 1, slice(sum.rows, i, 1));
    }
    if (weights->num_shared_experts && args->numerics->shared_sum == MOEBIT_SHARED_SUM_SEPARATE)
        sum_shared_apart(&sum, cols_of(args->topk_ids));
    oracle_finalize(&sum);
}
