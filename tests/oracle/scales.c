/* An expert's global scales, from each kind of terms. With a1 and a2 the scales of tokens and
 * intermediates, and Gg, Gu and G2 those of the weights, the kernels' contracts are:
 *
 *   cutedsl, cutlass  w1_alpha = a1 * G, fc2_input_scale = 1 / a2, w2_alpha = a2 * G2
 *   trtllm            scale_gate = a1 * Gg, scale_2 = a2 * G2, and scale_c = (a1 * Gu) / a2 where h
 *                     is linear in up, or else 1 / a2. h is then quantized with a global scale of 1
 */
#include "tests/oracle/oracle.h"

static float or_one(moebit_tensor tensor, int64_t row, int64_t col)
{
    return tensor.dtype ? get(tensor, row, col) : 1;
}

static bool is_unfolded(const moebit_weights_args *w)
{
    return IS_ONE_OF(w->scale_terms, MOEBIT_SCALE_TERMS_CHECKPOINT,
                     MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS);
}

static bool is_raw(const moebit_numerics *n, const moebit_weights_args *w)
{
    return is_unfolded(w) ? IS_ONE_OF(n->scale_folding, MOEBIT_SCALE_FOLDING_RAW,
                                      MOEBIT_SCALE_FOLDING_DEFERRED)
                          : w->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM;
}

static bool is_deferred(const moebit_numerics *n, const moebit_weights_args *w)
{
    return is_raw(n, w) && n->scale_folding == MOEBIT_SCALE_FOLDING_DEFERRED &&
           w->act_format == MOEBIT_FORMAT_NVFP4 && !w->per_token_scale;
}

/* As the checkpoint stores it; absent for 1. */
static moebit_tensor input_scale(const moebit_numerics *n, const moebit_weights_args *w, int expert,
                                 bool intermediate)
{
    moebit_tensor scale = intermediate ? w->w2_input_scale : w->w13_input_scale;
    if (n->input_scales != MOEBIT_INPUT_SCALES_PER_EXPERT || !scale.dtype)
        return scale;
    return intermediate ? slice(scale, cols_of(scale) > 1 ? expert : 0, 1) : scalar_of(1);
}

static float decoding(const moebit_weights_args *w, moebit_tensor stored, int64_t row, int64_t col)
{
    float scale = or_one(stored, row, col);
    return w->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS ? 1 / scale : scale;
}

static oracle_scales fold(const moebit_numerics *n, const moebit_weights_args *w, int expert)
{
    float a1 = decoding(w, input_scale(n, w, expert, false), 0, 0);
    float a2 = decoding(w, input_scale(n, w, expert, true), 0, 0);
    float up = a1 * decoding(w, w->w13_global_scale, expert, 1);
    bool linear_in_up = is_linear_in_up(w->activation);
    return (oracle_scales){.gate = a1 * decoding(w, w->w13_global_scale, expert, 0),
                           .up = up,
                           .down = a2 * decoding(w, w->w2_global_scale, 0, expert),
                           .raw = is_raw(n, w),
                           .deferred = is_deferred(n, w),
                           .apart = true,
                           .inputs = {a1, a1, a2},
                           .weights = {decoding(w, w->w13_global_scale, expert, 0),
                                       decoding(w, w->w13_global_scale, expert, 1),
                                       decoding(w, w->w2_global_scale, 0, expert)},
                           .output = (linear_in_up ? up : 1) / a2};
}

oracle_scales oracle_expert_scales(const moebit_numerics *numerics,
                                   const moebit_weights_args *weights, int expert)
{
    const moebit_weights_args *w = weights;
    switch (w->scale_terms) {
    case MOEBIT_SCALE_TERMS_CHECKPOINT:
    case MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS:
        return fold(numerics, w, expert);
    case MOEBIT_SCALE_TERMS_TRTLLM:
        return (oracle_scales){.gate = or_one(w->output1_scale_gate_scalar, 0, expert),
                               .up = or_one(w->output1_scale_gate_scalar, 0, expert),
                               .down = or_one(w->output2_scale_scalar, 0, expert),
                               .raw = true,
                               .divided = true,
                               .deferred = is_deferred(numerics, w),
                               .output = or_one(w->output1_scale_scalar, 0, expert)};
    case MOEBIT_SCALE_TERMS_CUTEDSL:
    case MOEBIT_SCALE_TERMS_CUTLASS:
        return (oracle_scales){.gate = or_one(w->w1_alpha, expert, 0),
                               .up = or_one(w->w1_alpha, expert, 1),
                               .down = or_one(w->w2_alpha, 0, expert)};
    }
    oracle_unknown("scale_terms", (int)w->scale_terms);
}

void oracle_set_global_scale(const moebit_numerics *numerics, const moebit_weights_args *weights,
                             int expert, bool intermediate, moebit_quantize_args *args)
{
    const moebit_weights_args *w = weights;
    if (intermediate && is_deferred(numerics, w))
        args->global_scale = scalar_of(oracle_expert_scales(numerics, w, expert).output);
    else if (intermediate && is_raw(numerics, w))
        args->global_scale = w->act_format == MOEBIT_FORMAT_FP8_TENSOR ||
                                     (w->act_format == MOEBIT_FORMAT_NVFP4 && !w->per_token_scale)
                                 ? scalar_of(1)
                                 : ABSENT;
    else if (!is_unfolded(w))
        args->global_scale =
            intermediate ? slice(w->fc2_input_scale, expert, 1) : w->fc1_input_scale;
    else if (w->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS)
        args->global_scale = input_scale(numerics, w, expert, intermediate);
    else
        args->global_decode_scale = input_scale(numerics, w, expert, intermediate);
}

float oracle_folded(const oracle_scales *scales, float value, float scale)
{
    return scales->raw && !scales->divided ? value / scale : value;
}
