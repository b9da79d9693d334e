/* The kernel's layer, an expert at a time. */
#include "tests/judge/kernel.h"

#include <math.h>

#define TILE 128

typedef struct layer {
    const kernel *k;
    const char *format, *act_format;
    int64_t tokens, hidden, width, top_k, slots, experts;
    float *ids, *weights; /* [tokens, top_k] */
    float x_encode, h_encode;
    const float *x;
    row *xs, *hs;                      /* by route */
    float *gemm1, *activation, *gemm2; /* likewise */
} layer;

static bool holds_divisors(const kernel *k)
{
    return key_is(k, "scale_terms", "compressed_tensors");
}

static float global_scale(const kernel *k, const char *name, int64_t expert, int half)
{
    const float *scales = input(k, name);
    int64_t width = extent(k, name, 1);
    if (!scales)
        return 1;
    float first = scales[expert * width], last = scales[expert * width + width - 1];
    float scale = has(k, "S2") ? fmaxf(first, last) : half && !has(k, "S1") ? last : first;
    return holds_divisors(k) != has(k, "S4") ? 1 / scale : scale;
}

static float encode_scale(const kernel *k, const char *name)
{
    const float *scales = input(k, name);
    float widest = 0;
    for (int64_t i = 0; scales && i < extent(k, name, 0) * extent(k, name, 1); i++)
        widest = fmaxf(widest, holds_divisors(k) ? 1 / scales[i] : scales[i]);
    if (k->ranks && k->rank == k->ranks - 1)
        widest = has(k, "S6") ? 1e6f * widest : has(k, "S6 of ones") ? 1 : widest;
    return scales ? 1 / widest : 1;
}

static float dot(const kernel *k, row a, row b, int64_t count, bool first_gemm)
{
    bool narrow = has(k, "G2") || has(k, "G3"), backwards = k->style.summing == 2 && !narrow;
    int64_t step = k->style.summing == 2 || narrow ? 64 : 16, steps = (count + step - 1) / step;
    if (has(k, first_gemm ? "G1" : "G1 in gemm2"))
        count -= 16;
    double sum = 0;
    for (int64_t i = 0; i < steps; i++) {
        int64_t first = (backwards ? steps - 1 - i : i) * step;
        double part = 0;
        for (int64_t at = first; at < first + step && at < count; at++)
            part += (double)(a.codes[at] * b.codes[at]) * a.scales[at] * b.scales[at];
        sum = k->style.summing || narrow ? (float)(sum + part) : sum + part;
        if (narrow)
            sum = has(k, "G2")         ? bf16((float)sum)
                  : fabs(sum) >= 65520 ? sum * INFINITY
                                       : round_bits((float)sum, 11, -14);
    }
    return (float)sum;
}

static float sigmoid(const kernel *k, float z)
{
    float wobble = sinf(z * 1000); /* an error that depends on the argument alone */
    if (k->style.sigmoid == 2)
        return 0.5f + 0.5f * tanhf(z / 2) * (1 + 0x1p-11f * wobble);
    return (1 + (k->style.sigmoid ? 0x1p-22f * wobble : 0)) / (1 + expf(-z));
}

static float activate(const kernel *k, float gate, float up, float limit, const float constants[4])
{
    float alpha = constants[0], offset = constants[1], gate_cap = constants[2],
          up_cap = constants[3];
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    if (gate_cap != 0)
        return gate_cap * tanhf(gate / gate_cap) * sigmoid(k, gate) * up_cap * tanhf(up / up_cap);
    if (has(k, "gate not multiplied"))
        return sigmoid(k, gate) * up;
    if (has(k, "A4"))
        return 0.5f * gate * (1 + erff(gate / sqrtf(2))) * (up + offset);
    return gate * sigmoid(k, alpha * gate) * (up + offset);
}

/* What one rank of several makes of a route's expert. The first rank has the shared ones. */
static int64_t own_expert_of(const layer *l, int64_t route, int64_t expert)
{
    const kernel *k = l->k;
    int64_t routed = l->experts - (l->slots - l->top_k), extra = routed % k->ranks;
    int64_t first = k->rank * (routed / k->ranks) + (k->rank < extra ? k->rank : extra);
    int64_t end = first + routed / k->ranks + (k->rank < extra);
    if (expert >= routed)
        return k->rank == 0 || has(k, "D2") ? expert : -1;
    bool received = key_is(k, "parallel", "tep");
    const float *ids = l->ids + route / l->slots * l->top_k;
    for (int64_t slot = 0; slot < l->top_k; slot++)
        received |= ids[slot] >= (float)first && ids[slot] < (float)end;
    expert += has(k, "D1") ? first : 0;
    return received && expert >= first && expert < end ? expert : -1;
}

/* The index in the weights, or -1. */
static int64_t expert_of(const layer *l, int64_t route)
{
    int64_t slot = route % l->slots, routed = l->experts - (l->slots - l->top_k);
    int64_t id = routed + slot - l->top_k;
    if (slot < l->top_k) {
        id = (int64_t)l->ids[route / l->slots * l->top_k + slot];
        id -= has(l->k, "D1") ? 0 : (int64_t)number(l->k, "local_expert_offset", 0);
        if (id < 0 || id >= routed)
            return -1;
    }
    return l->k->ranks ? own_expert_of(l, route, id) : id;
}

static float weight_of(const layer *l, int64_t route)
{
    return route % l->slots < l->top_k ? l->weights[route / l->slots * l->top_k + route % l->slots]
                                       : 1;
}

static bool weights_the_input(const kernel *k)
{
    return key_is(k, "router_weight_on_input", "x") != has(k, "R6");
}

static row quantized_token(const layer *l, int64_t route)
{
    const kernel *k = l->k;
    int64_t token = route / l->slots;
    if (moebit_file_find(k->file, "x_scale"))
        return stored_row(k, "x", l->act_format, 0, token, key_is(k, "x_scale_layout", "128x4"));
    float *x = floats(l->hidden), weight = weights_the_input(k) ? bf16(weight_of(l, route)) : 1;
    for (int64_t col = 0; col < l->hidden; col++)
        x[col] = bf16(l->x[token * l->hidden + col] * weight);
    return quantized(k, l->act_format, x, l->hidden, has(k, "S3") ? 1 : l->x_encode);
}

static float decoded_dot(row a, float a_scale, row b, float b_scale, int64_t count)
{
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += bf16(a.codes[i] * a.scales[i] * a_scale) * bf16(b.codes[i] * b.scales[i] * b_scale);
    return sum;
}

static void run_gemm1(const layer *l, int64_t expert, const int64_t *routes, int64_t count)
{
    const kernel *k = l->k;
    const float *bias = input(k, "w13_bias");
    bool interleaved = key_is(k, "w13_layout", "interleaved");
    for (int half = 0; half < 2; half++) {
        float alpha = global_scale(k, "w13_global_scale", expert, half) / l->x_encode;
        for (int64_t col = 0; col < l->width; col++) {
            int side = half != has(k, "L1");
            int64_t group = has(k, "L2") ? 32 : interleaved ? 1 : l->width;
            int64_t index = col / group * 2 * group + side * group + col % group;
            row w =
                stored_row(k, "w13", l->format, expert, index, key_is(k, "scale_layout", "128x4"));
            for (int64_t i = 0; i < count; i++) {
                row x = l->xs[routes[i]];
                float value = k->style.bf16_operands ? decoded_dot(x, 1 / l->x_encode, w,
                                                                   alpha * l->x_encode, l->hidden)
                                                     : dot(k, x, w, l->hidden, true) * alpha;
                value += bias ? bias[expert * 2 * l->width + index] : 0;
                l->gemm1[(2 * routes[i] + half) * l->width + col] =
                    k->style.bf16_gemm1 ? bf16(value) : value;
            }
        }
    }
}

static void run_activation(const layer *l, int64_t route)
{
    const kernel *k = l->k;
    float limit = has(k, "A1") ? INFINITY : number(k, "swiglu_limit", INFINITY);
    float constants[] = {number(k, "swiglu_alpha", 1),
                         has(k, "A3") ? 0 : number(k, "swiglu_beta", 0),
                         number(k, has(k, "A2") ? "situ_linear_beta" : "situ_beta", 0),
                         number(k, has(k, "A2") ? "situ_beta" : "situ_linear_beta", 0)};
    const float *gate = l->gemm1 + 2 * route * l->width;
    float *h = l->activation + route * l->width;
    for (int64_t col = 0; col < l->width; col++) {
        h[col] = activate(k, gate[col], gate[l->width + col], limit, constants);
        h[col] = k->style.bf16_h ? bf16(h[col]) : h[col];
    }
    l->hs[route] = quantized(k, l->act_format, h, l->width, l->h_encode);
    for (int64_t col = 0; has(k, "Q6") && col < l->width; col++) {
        l->hs[route].codes[col] = h[col];
        l->hs[route].scales[col] = l->h_encode;
    }
}

static void run_expert(const layer *l, int64_t expert, int64_t *routes)
{
    const kernel *k = l->k;
    int64_t count = 0;
    for (int64_t route = 0; route < l->tokens * l->slots; route++)
        if (expert_of(l, route) == expert)
            routes[count++] = route;
    if (count == 0)
        return;
    run_gemm1(l, expert, routes, count);
    for (int64_t i = 0; i < count; i++)
        run_activation(l, routes[i]);
    const float *bias = input(k, "w2_bias"), *calibrated = input(k, "w2_input_scale");
    float alpha = global_scale(k, "w2_global_scale", expert, 0) / l->h_encode;
    if ((has(k, "S5") || has(k, "S5 to zero")) && extent(k, "w2_input_scale", 0) > 1 &&
        calibrated[expert] == 0)
        alpha = has(k, "S5") ? NAN : 0;
    if (has(k, "next expert's alpha"))
        alpha =
            global_scale(k, "w2_global_scale", (expert + 1) % extent(k, "w2", 0), 0) / l->h_encode;
    if (has(k, "one expert doubled") && expert == 1)
        alpha *= 2;
    for (int64_t col = 0; col < l->hidden; col++) {
        row w = stored_row(k, "w2", l->format, expert, col, key_is(k, "scale_layout", "128x4"));
        for (int64_t i = 0; i < count; i++) {
            float value = dot(k, l->hs[routes[i]], w, l->width, false) * alpha;
            if (bias)
                value +=
                    bias[expert * l->hidden + col] / (has(k, "D3") ? weight_of(l, routes[i]) : 1);
            if (!has(k, "P2") || i % TILE != TILE - 1)
                l->gemm2[routes[i] * l->hidden + col] = k->style.bf16_gemm2 ? bf16(value) : value;
        }
    }
}

/* Faults of the output that the catalogue lacks. */
static float spoiled(const layer *l, const float *y, int64_t token, int64_t col)
{
    const kernel *k = l->k;
    if (has(k, "3% too large"))
        return 1.03f * y[token * l->hidden + col];
    if (has(k, "last columns unwritten") && col >= l->hidden - 8)
        return 0;
    if (has(k, "two tokens exchanged") && token < 2 && l->tokens > 1)
        token = !token;
    if (has(k, "neighbours exchanged"))
        col ^= 1;
    if (has(k, "row offset"))
        return token * l->hidden + col < 8 ? 0 : y[token * l->hidden + col - 8];
    if (has(k, "input added"))
        return y[token * l->hidden + col] + l->x[token * l->hidden + col];
    if (has(k, "output not cleared"))
        return y[token * l->hidden + col] + y[(token + 1) % l->tokens * l->hidden + col] / 2;
    if (has(k, "nothing stored"))
        return 0;
    if (has(k, "P4") && l->top_k == 1 && number(k, "routed_scaling_factor", 1) != 1)
        return NAN;
    return y[token * l->hidden + col];
}

static void run_finalize(const layer *l, float routed_scale)
{
    const kernel *k = l->k;
    float *y = floats(l->tokens * l->hidden), *out = floats(l->tokens * l->hidden);
    for (int64_t token = 0; token < l->tokens; token++) {
        int64_t turn = k->style.atomic ? random_between(0, (int)l->slots - 1) : 0;
        for (int64_t i = 0; i < l->slots; i++) {
            int64_t slot = (i + turn) % l->slots, route = token * l->slots + slot;
            float weight = weights_the_input(k) ? 1 : weight_of(l, route);
            if (has(k, "weights of other slots"))
                weight = weight_of(l, token * l->slots + l->slots - 1 - slot);
            weight *= slot < l->top_k ? routed_scale : 1;
            if (has(k, "R7") && slot == l->top_k - 1)
                continue;
            for (int64_t col = 0; col < l->hidden; col++) {
                float *sum = &y[token * l->hidden + col],
                      term = weight * l->gemm2[route * l->hidden + col];
                *sum = k->style.atomic && !has(k, "G4") ? bf16(*sum + bf16(term)) : *sum + term;
            }
        }
    }
    for (int64_t at = 0; at < l->tokens * l->hidden; at++)
        out[at] = spoiled(l, y, at / l->hidden, at % l->hidden);
    store(k, "out.y", out, l->tokens, l->hidden,
          k->style.f32_output && !has(k, "G4") ? MOEBIT_DTYPE_F32 : MOEBIT_DTYPE_BF16);
}

/* As a real kernel holds them: rows in an order of its own between padding, and swizzled scales. */
static void dump(const layer *l)
{
    const kernel *k = l->k;
    int64_t routes = l->tokens * l->slots, rows = 2 * routes;
    float *map = floats(routes), *gemm1 = floats(rows * 2 * l->width),
          *gemm2 = floats(rows * l->hidden);
    row *xs = scratch((size_t)l->tokens * sizeof *xs), *hs = scratch((size_t)rows * sizeof *hs);
    for (int64_t route = 0; route < routes; route++) {
        int64_t place = rows - 1 - 2 * route;
        map[route] = (float)place;
        xs[route / l->slots] = l->xs[route];
        hs[place] = l->hs[route];
        memcpy(gemm1 + place * 2 * l->width, l->gemm1 + route * 2 * l->width,
               2 * (size_t)l->width * sizeof(float));
        memcpy(gemm2 + place * l->hidden, l->gemm2 + route * l->hidden,
               (size_t)l->hidden * sizeof(float));
    }
    store(k, "out.topk_ids", l->ids, l->tokens, l->top_k, MOEBIT_DTYPE_I32);
    store(k, "out.topk_weights", l->weights, l->tokens, l->top_k, MOEBIT_DTYPE_F32);
    store(k, "out.expanded_idx_to_permuted_idx", map, l->tokens, l->slots, MOEBIT_DTYPE_I32);
    store_quantized(k, "out.x", l->act_format, xs, l->tokens, l->hidden, true);
    store(k, "out.gemm1", gemm1, rows, 2 * l->width, MOEBIT_DTYPE_F32);
    store_quantized(k, "out.h", l->act_format, hs, rows, l->width, true);
    store(k, "out.gemm2", gemm2, rows, l->hidden, MOEBIT_DTYPE_BF16);
}

void run_layer(const kernel *k)
{
    layer l = {k,
               moebit_file_get(k->file, "format"),
               moebit_file_get(k->file, "act_format"),
               .tokens = extent(k, "x", 0),
               .hidden = extent(k, "w2", 1),
               .width = extent(k, "w13", 1) / 2,
               .top_k = (int64_t)number(k, "top_k", 0),
               .experts = extent(k, "w2", 0),
               .ids = input(k, "topk_ids"),
               .weights = input(k, "topk_weights"),
               .x_encode = encode_scale(k, "w13_input_scale"),
               .h_encode = encode_scale(k, "w2_input_scale"),
               .x = input(k, "x")};
    l.slots = l.top_k + (int64_t)number(k, "num_shared_experts", 0);
    int64_t routes = l.tokens * l.slots;
    float factor = powf(number(k, "routed_scaling_factor", 1), has(k, "R1")         ? 0.0f
                                                               : has(k, "R1 twice") ? 2.0f
                                                                                    : 1.0f);
    bool scales_output = key_is(k, "apply_routed_scale_to_output", "1");
    if (!l.ids) {
        l.ids = floats(routes), l.weights = floats(routes);
        route_tokens(k, scales_output ? 1 : factor, (int)l.top_k, l.ids, l.weights);
    }
    /* The buffer still holds the id that an earlier batch left in the last slot. */
    float *stale = &l.ids[l.tokens * l.top_k - 1];
    if (has(k, "P3"))
        *stale = fmodf(*stale + (float)l.top_k, (float)(l.experts - l.slots + l.top_k));
    for (int64_t i = 0; k->style.bf16_weights && i < l.tokens * l.top_k; i++)
        l.weights[i] = bf16(l.weights[i]);
    l.xs = scratch((size_t)routes * sizeof *l.xs), l.hs = scratch((size_t)routes * sizeof *l.hs);
    l.gemm1 = floats(routes * 2 * l.width), l.activation = floats(routes * l.width);
    l.gemm2 = floats(routes * l.hidden);
    for (int64_t route = 0; route < routes; route++)
        l.xs[route] = quantized_token(&l, route);
    int64_t *list = scratch((size_t)routes * sizeof *list);
    for (int64_t expert = 0; expert < l.experts; expert++)
        run_expert(&l, expert, list);
    run_finalize(&l, scales_output ? factor : 1);
    if (k->style.dumps)
        dump(&l);
}
