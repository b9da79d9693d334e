/* The kernel's access to cases, its router and its norm. */
#include "tests/judge/kernel.h"

#include "validate/case/elements.h"

#include <math.h>
#include <stdlib.h>

style random_style(void)
{
    style how = {0};
    bool *flags[] = {&how.bf16_gemm1, &how.bf16_h, &how.bf16_gemm2, &how.bf16_weights, &how.atomic};
    how.division = random_between(0, 2);
    how.summing = random_between(0, 2);
    how.sigmoid = random_between(0, 2);
    for (int i = 0; i < COUNT(flags); i++)
        *flags[i] = random_between(0, 1);
    how.f32_output = random_between(0, 3) == 0;
    return how;
}

float *floats(int64_t count)
{
    return scratch((size_t)count * sizeof(float));
}

float *input(const kernel *k, const char *name)
{
    if (!moebit_file_find(k->file, name))
        return NULL;
    moebit_tensor tensor = view_of(k->file, name);
    float *values = floats(moebit_count_elements(&tensor));
    for (int64_t i = 0; i < moebit_count_elements(&tensor); i++)
        values[i] = (float)moebit_element_value(&tensor, i);
    return values;
}

int64_t extent(const kernel *k, const char *name, int axis)
{
    const moebit_entry *entry = moebit_file_find(k->file, name);
    return entry && axis < entry->rank ? entry->shape[axis] : 1;
}

float number(const kernel *k, const char *key, float fallback)
{
    const char *text = moebit_file_get(k->file, key);
    return text ? strtof(text, NULL) : fallback;
}

bool key_is(const kernel *k, const char *key, const char *value)
{
    const char *text = moebit_file_get(k->file, key);
    return text && strcmp(text, value) == 0;
}

float round_bits(float value, int bits, int least)
{
    int exponent = 0;
    frexpf(value, &exponent);
    exponent = (exponent - 1 < least ? least + 1 : exponent) - bits;
    return isfinite(value) ? ldexpf(nearbyintf(ldexpf(value, -exponent)), exponent) : value;
}

float bf16(float value)
{
    return round_bits(value, 8, -126);
}

void store(const kernel *k, const char *name, const float *values, int64_t rows, int64_t cols,
           moebit_dtype dtype)
{
    moebit_tensor tensor = moebit_tensor_2d(NULL, dtype, rows, cols);
    assert_done(moebit_file_add(k->file, name, &tensor, &error));
    bool truncates = has(k, "G4") && strcmp(name, "out.y") == 0;
    for (int64_t i = 0; i < rows * cols; i++) {
        float value = dtype == MOEBIT_DTYPE_BF16 && !truncates ? bf16(values[i]) : values[i];
        uint32_t bits = 0;
        memcpy(&bits, &value, sizeof bits);
        if (!moebit_is_float(dtype))
            bits = (uint32_t)(int32_t)value;
        moebit_element_put(&tensor, i, dtype == MOEBIT_DTYPE_BF16 ? bits >> 16 : bits);
    }
}

static int best_of(const float *keys, int first, int end, float floor)
{
    int best = first;
    for (int i = first; i < end; i++)
        if (keys[i] > floor)
            floor = keys[best = i];
    return best;
}

static void close_worst_groups(const kernel *k, float *keys, int experts)
{
    int groups = (int)number(k, "n_group", 1), size = experts / groups;
    float *worth = floats(groups);
    for (int group = 0; groups > 1 && group < groups; group++) {
        int best = best_of(keys, group * size, (group + 1) * size, -INFINITY);
        float top = keys[best];
        keys[best] = -INFINITY;
        worth[group] = top + keys[best_of(keys, group * size, (group + 1) * size, -INFINITY)];
        keys[best] = top;
    }
    for (int i = 0; i < (int)number(k, "topk_group", 1); i++)
        worth[best_of(worth, 0, groups, -INFINITY)] = NAN;
    for (int expert = 0; expert < experts; expert++)
        keys[expert] = size > 0 && isnan(worth[expert / size]) ? keys[expert] : -INFINITY;
}

static float *routing_bias(const kernel *k, int experts)
{
    float *bias = has(k, "R3") ? NULL : input(k, "routing_bias");
    if (bias && has(k, "R2")) {
        moebit_tensor halves = view_of(k->file, "routing_bias");
        halves.dtype = MOEBIT_DTYPE_BF16;
        for (int i = 0; i < experts; i++)
            bias[i] = (float)moebit_element_value(&halves, i);
    }
    return bias;
}

void route_tokens(const kernel *k, float factor, int top_k, float *ids, float *weights)
{
    int experts = (int)extent(k, "logits", 1);
    bool deepseek = key_is(k, "routing_method", "deepseek_v3");
    bool sigmoid = deepseek || key_is(k, "routing_method", "llama4");
    bool renormalizes = (deepseek || key_is(k, "routing_method", "renormalize")) != has(k, "R5");
    const float *logits = input(k, "logits"), *bias = routing_bias(k, experts);
    float *scores = floats(experts), *keys = floats(experts);
    for (int64_t token = 0; token < extent(k, "logits", 0); token++, logits += experts) {
        float top = logits[best_of(logits, 0, experts, -INFINITY)], all = 0, chosen = 0;
        for (int e = 0; e < experts; e++) {
            scores[e] = sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - top);
            keys[e] = deepseek ? scores[e] + (bias ? bias[e] : 0) : logits[e];
            all += scores[e];
        }
        if (deepseek)
            close_worst_groups(k, keys, experts);
        for (int slot = 0; slot < top_k; slot++) {
            int best = best_of(keys, 0, experts, has(k, "R4") && top <= 0 ? 0 : -INFINITY);
            keys[best] = -INFINITY;
            ids[token * top_k + slot] = (float)best;
            chosen += weights[token * top_k + slot] = scores[best];
        }
        for (int slot = 0; slot < top_k; slot++) {
            float *weight = &weights[token * top_k + slot];
            *weight = *weight / (renormalizes ? chosen : sigmoid ? 1 : all) * factor;
        }
    }
}

static void run_router(const kernel *k)
{
    int top_k = (int)number(k, "top_k", 0);
    int64_t tokens = extent(k, "logits", 0);
    float *ids = floats(tokens * top_k), *weights = floats(tokens * top_k);
    route_tokens(k, has(k, "R1") ? 1 : number(k, "routed_scaling_factor", 1), top_k, ids, weights);
    store(k, "out.topk_ids", ids, tokens, top_k, MOEBIT_DTYPE_I32);
    store(k, "out.topk_weights", weights, tokens, top_k,
          k->style.bf16_weights ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F32);
}

static void run_norm(const kernel *k)
{
    int64_t tokens = extent(k, "x", 0), cols = extent(k, "x", 1);
    float *x = input(k, "x"), *gain = input(k, "weight"), *residual = input(k, "residual");
    float center = number(k, "gain_center", 0), eps = number(k, "eps", 0);
    for (int64_t col = 0; col < cols; col++)
        gain[col] += has(k, "N2") ? 1 - center : center;
    for (int64_t i = 0; residual && i < tokens * cols; i++)
        x[i] = k->style.bf16_h ? bf16(x[i] + residual[i]) : x[i] + residual[i];
    if (residual)
        store(k, "out.residual", x, tokens, cols, MOEBIT_DTYPE_BF16);
    for (float *at = x; at < x + tokens * cols; at += cols) {
        float square = 0;
        for (int64_t col = 0; col < cols; col++)
            square += powf(has(k, "N3") ? at[col] * gain[col] : at[col], 2) / (float)cols;
        float root = has(k, "N1 outside") ? sqrtf(square) + eps
                                          : sqrtf(square + (has(k, "N1") ? eps / 10 : eps));
        for (int64_t col = 0; col < cols; col++)
            at[col] = (k->style.bf16_gemm2 ? bf16(at[col] / root) : at[col] / root) * gain[col];
    }
    store(k, "out.y", x, tokens, cols, MOEBIT_DTYPE_BF16);
}

static void run_sum(const kernel *k)
{
    const char *map_name = "expanded_idx_to_permuted_idx";
    moebit_tensor slots = view_of(k->file, map_name), rows = view_of(k->file, "gemm2_permuted");
    int64_t tokens = moebit_tensor_rows(&slots), top_k = moebit_tensor_cols(&slots);
    int64_t cols = (int64_t)number(k, "hidden_size", 0);
    const float *map = input(k, map_name), *weights = input(k, "expert_weights");
    const float *terms = input(k, "gemm2_permuted");
    float *y = floats(tokens * cols);
    for (int64_t at = 0; at < tokens * cols; at++) {
        for (int64_t i = 0; i < top_k; i++) {
            int64_t route = at / cols * top_k + (k->style.summing ? top_k - 1 - i : i);
            if (map[route] < 0 || map[route] >= (float)moebit_tensor_rows(&rows))
                continue;
            float term =
                weights[route] * terms[(int64_t)map[route] * moebit_tensor_cols(&rows) + at % cols];
            y[at] = k->style.atomic && !has(k, "G4") ? bf16(y[at] + bf16(term)) : y[at] + term;
        }
        y[at] *= number(k, "routed_scale", 1);
    }
    store(k, "out.y", y, tokens, cols, MOEBIT_DTYPE_BF16);
}

static void run_quantizer(const kernel *k)
{
    int64_t count = extent(k, "x", 0), cols = extent(k, "x", 1);
    const float *x = input(k, "x"), *encode = input(k, "global_scale");
    const char *format = moebit_file_get(k->file, "format");
    row *rows = scratch((size_t)count * sizeof *rows);
    for (int64_t i = 0; i < count; i++)
        rows[i] = quantized(k, format, x + i * cols, cols, encode ? *encode : 1);
    store_quantized(k, "out.x", format, rows, count, cols, key_is(k, "scale_layout", "128x4"));
}

bool run_kernel(moebit_file *file, const style *how, const char *fault)
{
    kernel k = {file, *how, .fault = fault};
    if (moebit_file_get(file, "parallel"))
        run_ranks(k);
    else if (key_is(&k, "op", "moe"))
        run_layer(&k);
    else if (key_is(&k, "op", "route"))
        run_router(&k);
    else if (key_is(&k, "op", "norm"))
        run_norm(&k);
    else if (key_is(&k, "op", "finalize"))
        run_sum(&k);
    else if (key_is(&k, "op", "quantize"))
        run_quantizer(&k);
    else
        return false;
    return true;
}
