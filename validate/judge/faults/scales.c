/* Faults of global scales, and of the scales of FP8 weights. */
#include "validate/judge/faults/faults.h"

#define FP8_TILE 128

enum {
    GATES,
    LARGER,
    EXCHANGED
};

/* Some kernels leave GEMM1's sums as they are, and scale them in the activation. */
static bool scales_sums(const moebit_recomputation *run)
{
    return run->step != MOEBIT_STEP_ACTIVATION ||
           moebit_numerics_in_force(&run->hypothesis.numerics, "scale_folding") !=
               MOEBIT_SCALE_FOLDING_REAL;
}

static bool share_halves(moebit_recomputation *run)
{
    if (!scales_sums(run))
        return false;
    const char *name = moebit_file_find(run->inputs, "w1_alpha") ? "w1_alpha" : "w13_global_scale";
    moebit_tensor scales = moebit_edit_wide(run, name);
    if (!scales.data || moebit_count_elements(&scales) != 2 * moebit_input(run, "w2").shape[0])
        return false;
    bool changed = false;
    for (int64_t i = 0; i < moebit_count_elements(&scales); i += 2) {
        float *pair = (float *)scales.data + i;
        changed |= pair[0] != pair[1];
        const float gate = pair[0], up = pair[1], larger = fmaxf(gate, up);
        const float used[][2] = {
            [GATES] = {gate, gate}, [LARGER] = {larger, larger}, [EXCHANGED] = {up, gate}};
        memcpy(pair, used[(int)moebit_parameter_of(run)], sizeof *used);
    }
    return run->reweighted = changed;
}

/* Raises a scale to the model's parameter: 0 leaves it out, -1 inverts it and 2 applies it twice.
 */
static bool raise_scale(moebit_recomputation *run, const char *name)
{
    moebit_tensor scales = moebit_edit_wide(run, name);
    float power = moebit_parameter_of(run);
    bool changed = false;
    for (int64_t i = 0; scales.data && i < moebit_count_elements(&scales); i++) {
        float *scale = (float *)scales.data + i;
        changed |= *scale != 1;
        *scale = power == 0 ? 1 : power == 2 ? *scale * *scale : 1 / *scale;
    }
    run->reweighted |= changed;
    return changed;
}

static bool raise_input_scale(moebit_recomputation *run)
{
    static const char *const names[][2] = {{"w13_input_scale", "w2_input_scale"},
                                           {"fc1_input_scale", "fc2_input_scale"},
                                           {"global_scale", "global_decode_scale"}};
    bool changed = false;
    for (int i = 0; i < 2; i++)
        changed |= run->judge->layer ? raise_scale(run, names[i][!moebit_in_first_half(run)])
                                     : raise_scale(run, names[2][i]);
    return changed;
}

static bool raise_weight_scale(moebit_recomputation *run)
{
    return scales_sums(run) &&
           raise_scale(run,
                       run->step == MOEBIT_STEP_GEMM2 ? "w2_global_scale" : "w13_global_scale");
}

static bool use_first_experts_scale(moebit_recomputation *run)
{
    const char *name = run->step == MOEBIT_STEP_GEMM2 ? "w2_global_scale" : "w13_global_scale";
    return scales_sums(run) && moebit_repeat_first_expert(run, name);
}

static bool exchange_input_scales(moebit_recomputation *run)
{
    static const char *const names[] = {"w13_input_scale", "w2_input_scale"};
    const bool first = moebit_in_first_half(run);
    const moebit_tensor other = moebit_input(run, names[first]);
    const moebit_tensor own = moebit_edit_wide(run, names[!first]);
    if (!own.data || !other.data)
        return false;
    double widest = 0;
    for (int64_t i = 0; i < moebit_count_elements(&other); i++)
        widest = fmax(widest, moebit_element_value(&other, i));
    for (int64_t i = 0; i < moebit_count_elements(&own); i++)
        ((float *)own.data)[i] = (float)widest;
    return run->reweighted = true;
}

static bool raise_both_scales(moebit_recomputation *run)
{
    bool changed = (MOEBIT_BIT(run->step) & MOEBIT_GEMMS) && raise_weight_scale(run);
    return raise_input_scale(run) || changed;
}

/* An infinite scale makes the expert's contribution vanish, or with a parameter of 0 makes it NaN.
 */
static bool invert_zero_scale(moebit_recomputation *run)
{
    static const char *const names[] = {"w13_input_scale", "w2_input_scale"};
    moebit_tensor ids = moebit_edit_wide(run, "topk_ids");
    int64_t experts = moebit_input(run, "w2").shape[0], top_k = moebit_tensor_cols(&ids);
    bool any = false;
    for (int i = 0; ids.data && i < 2; i++) {
        moebit_tensor scales = moebit_input(run, names[i]);
        int64_t width = scales.data ? moebit_count_elements(&scales) / experts : 0;
        for (int64_t route = 0; width && route < moebit_count_elements(&ids); route++) {
            int64_t expert = moebit_place_of(run->judge, run->inputs,
                                             (int64_t)moebit_element_value(&ids, route));
            if (expert < 0 || moebit_element_value(&scales, expert * width) != 0)
                continue;
            if (moebit_parameter_of(run) != 0)
                ((int32_t *)ids.data)[route] = -1;
            else
                run->unpredicted[route / top_k] = true;
            any = true;
        }
    }
    return any;
}

/* Four floats are shifted together into a word whose bytes are then taken as their exponents. */
static bool pack_exponents(moebit_recomputation *run)
{
    if (moebit_format_key(run, "format") != MOEBIT_FORMAT_FP8_BLOCK)
        return false;
    moebit_tensor scales =
        moebit_edit_wide(run, moebit_in_first_half(run) ? "w13_scale" : "w2_scale");
    int64_t cols = moebit_tensor_cols(&scales);
    bool spills = moebit_parameter_of(run) != 0;
    for (int64_t row = 0; scales.data && row < moebit_tensor_rows(&scales); row++)
        for (int64_t col = 0; col < cols; col += 4) {
            float *four = (float *)scales.data + row * cols + col;
            int64_t count = moebit_least(4, cols - col);
            uint64_t word = 0;
            for (int64_t i = 0; i < count; i++)
                word |= (uint64_t)(moebit_bits(four[i]) & (spills ? ~0U : MOEBIT_INF_BITS))
                            << (8 * i) >>
                        23;
            for (int64_t i = 0; i < count; i++)
                four[i] = moebit_e8m0_decode((uint8_t)(word >> (8 * i)));
        }
    for (int64_t token = 0; spills && token < run->result->tokens; token++)
        moebit_mark_poisoned(run, token);
    return run->reweighted = true;
}

static void requantize_tile(const uint8_t *from, uint8_t *to, int64_t stride, float *scale)
{
    float amax = 0;
    for (int64_t i = 0; i < FP8_TILE * FP8_TILE; i++)
        amax = fmaxf(amax, fabsf(moebit_e4m3_decode(from[i / FP8_TILE * stride + i % FP8_TILE])));
    float fresh = moebit_e8m0_decode(moebit_e8m0_encode_up(amax * *scale / MOEBIT_E4M3_MAX));
    for (int64_t i = 0; i < FP8_TILE * FP8_TILE; i++) {
        int64_t at = i / FP8_TILE * stride + i % FP8_TILE;
        to[at] = moebit_e4m3_encode(moebit_e4m3_decode(from[at]) * *scale / fresh);
    }
    *scale = fresh;
}

static bool requantize_weights(moebit_recomputation *run)
{
    if (moebit_format_key(run, "format") != MOEBIT_FORMAT_FP8_BLOCK)
        return false;
    bool first = moebit_in_first_half(run);
    moebit_tensor scales = moebit_edit_wide(run, first ? "w13_scale" : "w2_scale"), fresh;
    const bool *used = NULL;
    moebit_tensor old = moebit_edit_experts(run, first ? "w13" : "w2", &fresh, &used);
    if (!old.data ||
        moebit_count_elements(&scales) * FP8_TILE * FP8_TILE != moebit_count_elements(&old))
        return false;
    int64_t cols = old.shape[2], across = cols / FP8_TILE;
    for (int64_t tile = 0; tile < moebit_count_elements(&scales); tile++) {
        int64_t row = tile / across * FP8_TILE, at = row * cols + tile % across * FP8_TILE;
        if (used[row / old.shape[1]])
            requantize_tile((uint8_t *)old.data + at, (uint8_t *)fresh.data + at, cols,
                            (float *)scales.data + tile);
    }
    return true;
}

#define SUMS (MOEBIT_AT(GEMM1) | MOEBIT_AT(ACTIVATION))
#define TOKENS (MOEBIT_AT(QUANTIZE) | MOEBIT_AT(GEMM1))
#define INTERMEDIATES (MOEBIT_AT(REQUANTIZE) | MOEBIT_AT(GEMM2))
#define SCALE(id, steps, change, power, text)   \
    {                                           \
        id, steps, change, NULL, power, text, 0 \
    }
#define MISTAKEN(steps, change, parameter, text)                        \
    {                                                                   \
        "S10", steps, change, NULL, parameter, text, MOEBIT_FAULT_WHOLE \
    }

const moebit_fault_model moebit_scale_faults[] = {
    SCALE("S1", SUMS, share_halves, GATES, "the gate's global scale is used for up too"),
    SCALE("S2", SUMS, share_halves, LARGER,
          "the larger of the gate's and up's global scales is used for both"),
    SCALE("S3", MOEBIT_AT(QUANTIZE), raise_input_scale, 0,
          "the quantizer takes x's global scale as 1"),
    SCALE("S3", MOEBIT_AT(REQUANTIZE), raise_input_scale, 0,
          "the quantizer takes h's global scale as 1"),
    SCALE("S3", MOEBIT_QUANTIZERS, raise_input_scale, 0,
          "both quantizers take the global scale as 1"),
    SCALE("S3", MOEBIT_AT(GEMM1), raise_input_scale, 0, "GEMM1's alpha lacks x's global scale"),
    SCALE("S3", MOEBIT_AT(GEMM2), raise_input_scale, 0, "GEMM2's alpha lacks h's global scale"),
    SCALE("S3", MOEBIT_GEMMS, raise_input_scale, 0,
          "both alphas lack the activations' global scales"),
    SCALE("S4", SUMS, raise_weight_scale, 0, "w13's global scale is left out"),
    SCALE("S4", MOEBIT_AT(GEMM2), raise_weight_scale, 0, "w2's global scale is left out"),
    SCALE("S4", MOEBIT_GEMMS, raise_weight_scale, 0, "the weights' global scales are left out"),
    SCALE("S4", SUMS, raise_weight_scale, -1, "w13's global scale is inverted"),
    SCALE("S4", MOEBIT_AT(GEMM2), raise_weight_scale, -1, "w2's global scale is inverted"),
    SCALE("S4", MOEBIT_GEMMS, raise_weight_scale, -1, "the weights' global scales are inverted"),
    SCALE("S4", TOKENS, raise_input_scale, -1, "x's global scale is inverted"),
    SCALE("S4", INTERMEDIATES, raise_input_scale, -1, "h's global scale is inverted"),
    SCALE("S4", TOKENS | INTERMEDIATES, raise_both_scales, -1, "every global scale is inverted"),
    SCALE("S4", SUMS, raise_weight_scale, 2, "w13's global scale is applied twice"),
    SCALE("S4", MOEBIT_AT(GEMM2), raise_weight_scale, 2, "w2's global scale is applied twice"),
    SCALE("S4", MOEBIT_AT(GEMM1), raise_input_scale, 2, "GEMM1's alpha has x's global scale twice"),
    SCALE("S4", MOEBIT_AT(GEMM2), raise_input_scale, 2, "GEMM2's alpha has h's global scale twice"),
    SCALE("S5", MOEBIT_AT(GEMM1), invert_zero_scale, 1,
          "an expert's input scale of 0 is inverted, and its terms vanish"),
    SCALE("S5", MOEBIT_AT(GEMM1), invert_zero_scale, 0, "an expert's input scale of 0 is inverted"),
    /* This moves only the gate's function, so a fault of that comes first. */
    {"S10", SUMS, share_halves, NULL, EXCHANGED, "the gate's and up's global scales are exchanged",
     MOEBIT_FAULT_WHOLE | MOEBIT_FAULT_COSTLY},
    MISTAKEN(SUMS, use_first_experts_scale, 0, "every expert has the first one's w13 global scale"),
    MISTAKEN(MOEBIT_AT(GEMM2), use_first_experts_scale, 0,
             "every expert has the first one's w2 global scale"),
    MISTAKEN(MOEBIT_GEMMS, use_first_experts_scale, 0,
             "every expert has the first one's global scales"),
    MISTAKEN(TOKENS | INTERMEDIATES, exchange_input_scales, 0,
             "x's and h's global scales are exchanged"),
    SCALE("S8", MOEBIT_GEMMS, pack_exponents, 1,
          "fp32 scales are packed as exponent bytes, and their mantissas spill"),
    SCALE("S8", MOEBIT_GEMMS, pack_exponents, 0, "fp32 scales are cut to their exponents"),
    {"S9", MOEBIT_GEMMS, requantize_weights, NULL, 0,
     "FP8 weights are quantized again under power-of-two scales", MOEBIT_FAULT_COSTLY},
    {0},
};
