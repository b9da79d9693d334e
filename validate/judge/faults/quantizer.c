/* Faults of a quantizer. Blocks that a flaw does not touch keep the recipe's own bytes. */
#include "validate/judge/faults/faults.h"

#define E4M3_NAN 0x7f
#define E4M3_OVERFLOW 464.0f /* from here on, rounding gives more than 448 */
#define E2M1_OVERFLOW 7.0f
#define TIE_SLOP 0x1p-22f
#define ROUNDED_SLOP 0x1.4p-7f /* of tokens that were computed in BF16, */
#define ROUNDED_REACH 0.005f   /* and of their RMS */

typedef enum flaw {
    UNCLAMPED_SCALE,
    TRUNCATES,
    TIES_AWAY,
    TRUNCATED_SCALE,
    FLUSHES,
    FIRST_HALF_AMAX,
    SECOND_HALF_AMAX,
    UNSATURATED,
    DIVIDES_BY_ZERO,
    LEANS_UP, /* no fault: arithmetic that is a few ulps off */
    LEANS_DOWN,
    ELEMENTS_UP, /* and the scale down */
    ELEMENTS_DOWN,
    SCALE_UP, /* and the elements neither way */
    SCALE_DOWN,
} flaw;

typedef struct quantizer {
    moebit_blocks out;
    flaw flaw;
    bool fp4;
    float largest;
    float slop;  /* how far from a tie a value may go either way */
    float reach; /* and further in this row, in its own units, if the values are sums */
} quantizer;

static float magnitude_of(const quantizer *q, uint32_t code)
{
    return q->fp4 ? moebit_e2m1_decode((uint8_t)code) : moebit_e4m3_decode((uint8_t)code);
}

/* The code of `value`, which is `code` without the flaw. */
static uint32_t flawed_code(const quantizer *q, float value, uint32_t code)
{
    uint32_t sign_bit = q->fp4 ? 8 : 0x80, sign = code & sign_bit, steps = code & (sign_bit - 1);
    float size = fabsf(value), rounded = magnitude_of(q, steps);
    switch (q->flaw) {
    case TRUNCATES:
        return steps > 0 && rounded > size * (1 + TIE_SLOP) ? code - 1 : code;
    case TIES_AWAY:
        return rounded < q->largest && 2 * size == rounded + magnitude_of(q, steps + 1) ? code + 1
                                                                                        : code;
    case FLUSHES:
        return steps < (q->fp4 ? 2U : 8U) ? sign : code;
    case UNSATURATED:
        if (q->fp4)
            return size >= E2M1_OVERFLOW ? sign_bit : code;
        return size > E4M3_OVERFLOW ? E4M3_NAN : code;
    case UNCLAMPED_SCALE:
    case TRUNCATED_SCALE:
    case FIRST_HALF_AMAX:
    case SECOND_HALF_AMAX:
    case DIVIDES_BY_ZERO:
    case LEANS_UP:
    case LEANS_DOWN:
    case ELEMENTS_UP:
    case ELEMENTS_DOWN:
    case SCALE_UP:
    case SCALE_DOWN:
        break;
    }
    return code;
}

/* Replaces a block's scale with one for this amax, which is in units of the global scale. */
static void rescale(const quantizer *q, int64_t at, float amax)
{
    float wanted = amax / q->largest;
    if (q->out.scale.dtype == MOEBIT_DTYPE_F32) {
        ((float *)q->out.scale.data)[at] = wanted;
        return;
    }
    uint8_t byte = q->out.format == MOEBIT_FORMAT_NVFP4 ? moebit_e4m3_encode(wanted)
                                                        : moebit_e8m0_encode_up(wanted);
    if (q->flaw == TRUNCATED_SCALE && byte > 0 && moebit_e4m3_decode(byte) > wanted)
        byte--;
    moebit_element_put(&q->out.scale, at, byte);
}

/* Settles the ties that the order of the arithmetic decides. Scaling by a power of two is exact in
 * any order. */
static bool lean_block(const quantizer *q, const float *x, float encode, int64_t row, int64_t first)
{
    const moebit_blocks *out = &q->out;
    int64_t count = moebit_least(out->block, out->cols - first);
    const int elements = (q->flaw == LEANS_UP || q->flaw == ELEMENTS_UP) -
                         (q->flaw == LEANS_DOWN || q->flaw == ELEMENTS_DOWN);
    const bool scale_up = q->flaw == LEANS_UP || q->flaw == ELEMENTS_DOWN || q->flaw == SCALE_UP;
    float lean = 1 + (float)elements * q->slop, scale_lean = 1 + (scale_up ? q->slop : -q->slop),
          amax = 0;
    for (int64_t i = 0; i < count; i++)
        amax = fmaxf(amax, fabsf(x[i]));
    float wanted = amax * encode / q->largest;
    bool rescaled =
        out->format == MOEBIT_FORMAT_NVFP4 &&
        moebit_e4m3_encode(wanted * scale_lean) != moebit_e4m3_encode(wanted / scale_lean);
    if (rescaled)
        rescale(q, moebit_block_of(out, row, first), amax * encode * scale_lean);
    float scale = moebit_block_scale(out, row, first);
    bool exact = q->slop < ROUNDED_SLOP &&
                 ((moebit_bits(encode) | moebit_bits(scale)) & ~MOEBIT_INF_BITS) == 0;
    bool changed = rescaled;
    for (int64_t i = 0; scale != 0 && (rescaled || !exact) && i < count; i++) {
        float size = fmaxf(fabsf(x[i]) + (float)elements * q->reach, 0);
        float value = copysignf(size, x[i]) * encode / scale * lean;
        uint32_t code = q->fp4 ? moebit_e2m1_encode(value) : moebit_e4m3_encode(value);
        changed |= code != moebit_code_at(out, row, first + i);
        moebit_put_code(out, row, first + i, code);
    }
    return changed;
}

static bool spoil_block(const quantizer *q, const float *x, float encode, int64_t row,
                        int64_t first)
{
    const moebit_blocks *out = &q->out;
    int64_t count = moebit_least(out->block, out->cols - first);
    int64_t from = q->flaw == SECOND_HALF_AMAX ? count / 2 : 0;
    float amax = 0;
    for (int64_t i = from; i < (q->flaw == FIRST_HALF_AMAX ? count / 2 : count); i++)
        amax = fmaxf(amax, fabsf(x[i]));
    bool nvfp4 = out->format == MOEBIT_FORMAT_NVFP4;
    bool own_scale = moebit_present(&out->scale) && out->block_rows == 1;
    int64_t at = moebit_block_of(out, row, first);
    float old_scale = moebit_block_scale(out, row, first);
    if (q->flaw == UNCLAMPED_SCALE) {
        if (!nvfp4 || !(amax * encode / q->largest > E4M3_OVERFLOW))
            return false;
        moebit_element_put(&out->scale, at, E4M3_NAN);
        return true;
    }
    if (own_scale &&
        (q->flaw == TRUNCATED_SCALE ? nvfp4
                                    : q->flaw == FIRST_HALF_AMAX || q->flaw == SECOND_HALF_AMAX))
        rescale(q, at, amax * encode);
    float scale = moebit_block_scale(out, row, first);
    bool changed = scale != old_scale, anew = changed || (q->flaw == DIVIDES_BY_ZERO && amax == 0);
    for (int64_t i = 0; i < count; i++) {
        float value = scale != 0 ? x[i] * encode / scale : 0;
        if (q->flaw == DIVIDES_BY_ZERO && amax == 0)
            value = NAN;
        uint32_t old = moebit_code_at(out, row, first + i), code = old;
        if (anew)
            code = q->fp4 ? moebit_e2m1_encode(value) : moebit_e4m3_encode(value);
        code = flawed_code(q, value, code);
        changed |= code != old;
        moebit_put_code(out, row, first + i, code);
    }
    return changed;
}

static float lone_encode_scale(const moebit_recomputation *run, moebit_format format)
{
    moebit_tensor used = moebit_tensor_named(run->judge, run->results, "out.global_scale");
    return format == MOEBIT_FORMAT_NVFP4 && used.data ? (float)moebit_element_value(&used, 0) : 1;
}

/* What the step's quantizer reads, in F32. */
static moebit_tensor source_of(moebit_recomputation *run, int64_t rows)
{
    static const char key[] = "router_weight_on_input";
    bool tokens = moebit_in_first_half(run);
    moebit_tensor x =
        moebit_widened(run->judge, &run->pool, moebit_input(run, tokens ? "x" : "activation"));
    if (!x.data || !tokens || !run->judge->layer ||
        moebit_choice_key(run->inputs, key, key, 0) != MOEBIT_WEIGHT_ON_INPUT_X)
        return x;
    moebit_tensor weights = moebit_input(run, "topk_weights");
    int64_t cols = moebit_tensor_cols(&x), top_k = moebit_tensor_cols(&weights);
    int64_t slots = rows / run->result->tokens;
    moebit_tensor weighted = moebit_new_tensor(
        run->judge, &run->pool, moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, rows, cols));
    for (int64_t row = 0; weighted.data && row < rows; row++) {
        int64_t token = row / slots, slot = row % slots;
        float weight =
            slot < top_k ? (float)moebit_element_value(&weights, token * top_k + slot) : 1;
        bool local = moebit_expert_of(run->judge, run->inputs, row) >= 0;
        for (int64_t col = 0; local && col < cols; col++)
            ((float *)weighted.data)[row * cols + col] = moebit_round_bf16(
                ((float *)x.data)[token * cols + col] * moebit_round_bf16(weight));
    }
    return weighted;
}

static float rms_of(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return (float)sqrt(sum / (double)count);
}

static bool spoil(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    bool tokens = moebit_in_first_half(run), layer = judge->layer;
    moebit_format format = moebit_format_key(run, layer ? "act_format" : "format");
    /* The flaws are written for these two types of element. */
    if (!moebit_is_quantized(format) ||
        !(moebit_is_fp4(format) || moebit_element_of(format) == MOEBIT_ELEMENT_E4M3))
        return false;
    int layout = layer ? 0 : moebit_choice_key(run->inputs, "scale_layout", "scale_layout", 0);
    quantizer q = {
        moebit_blocks_named(judge, run->results, tokens ? "out.x" : "out.h", format, layout),
        (flaw)moebit_parameter_of(run),
        moebit_is_fp4(format),
        moebit_is_fp4(format) ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX,
        run->result->rounded_tokens ? ROUNDED_SLOP : 2 * TIE_SLOP,
        0};
    moebit_tensor x = source_of(run, q.out.rows);
    if (!x.data || moebit_count_elements(&x) != q.out.rows * q.out.cols)
        return false;
    bool global = moebit_has_global_scale(format);
    /* What later stages make of a NaN depends on the kernel. */
    bool makes_nan = run->step < run->result->last &&
                     (q.flaw == UNCLAMPED_SCALE ||
                      (!q.fp4 && (q.flaw == UNSATURATED || q.flaw == DIVIDES_BY_ZERO)));
    bool changed = false;
    for (int64_t row = 0; row < q.out.rows; row++) {
        int64_t expert = layer && !tokens ? moebit_expert_of(judge, run->inputs, row) : 0;
        float encode = !layer   ? lone_encode_scale(run, format)
                       : global ? moebit_encode_scale(run, expert)
                                : 1;
        if (moebit_present(&q.out.token_scale))
            encode = 1 / (float)moebit_element_value(&q.out.token_scale, row);
        if (run->result->rounded_tokens)
            q.reach = ROUNDED_REACH * rms_of((float *)x.data + row * q.out.cols, q.out.cols);
        bool spoilt = false;
        for (int64_t col = 0; expert >= 0 && col < q.out.cols; col += q.out.block)
            spoilt |= (q.flaw >= LEANS_UP ? lean_block : spoil_block)(
                &q, (float *)x.data + row * q.out.cols + col, encode, row, col);
        if (spoilt && makes_nan)
            moebit_mark_poisoned(run, row / (q.out.rows / run->result->tokens));
        changed |= spoilt;
    }
    return changed;
}

/* Gives the tokens or the intermediate the format in the model's parameter. */
static bool reformat(moebit_recomputation *run)
{
    moebit_format format = (moebit_format)moebit_parameter_of(run);
    bool plain = moebit_format_key(run, "act_format") == MOEBIT_FORMAT_BF16;
    /* A stored out.x or out.h has the case's format, and would meet bytes of another. */
    if (plain == (format == MOEBIT_FORMAT_BF16) ||
        (MOEBIT_BIT(run->result->last) & MOEBIT_QUANTIZERS))
        return false;
    moebit_change_key(run, "act_format", moebit_choice_name("format", (int)format));
    moebit_change_key(run, "per_token_scale", NULL);
    moebit_change_key(run, "recipe", NULL);
    moebit_change_key(run, "requantize_recipe", NULL);
    return run->reweighted = true;
}

static bool exchange_scale_type(moebit_recomputation *run)
{
    if (!run->judge->layer || moebit_format_key(run, "act_format") != MOEBIT_FORMAT_FP8_BLOCK)
        return false;
    const bool powers = moebit_numerics_in_force(&run->hypothesis.numerics, "scale_type") ==
                        MOEBIT_SCALE_TYPE_UE8M0;
    moebit_note(run, "the block scales of %s are %s, but the case's scale_type is %s",
                run->hypothesis.model->description, powers ? "fp32" : "powers of two",
                powers ? "ue8m0" : "f32");
    return moebit_change_key(run, "scale_type", powers ? "f32" : "ue8m0");
}

#define FLAW(id, flaw, text, traits)                                            \
    {id, MOEBIT_AT(QUANTIZE), NULL, spoil, flaw, text " (in x)", traits},       \
        {id, MOEBIT_AT(REQUANTIZE), NULL, spoil, flaw, text " (in h)", traits}, \
    {                                                                           \
        id, MOEBIT_QUANTIZERS, NULL, spoil, flaw, text " (in x and h)", traits  \
    }
#define TOKENS (MOEBIT_AT(QUANTIZE) | MOEBIT_AT(GEMM1))
#define INTERMEDIATES (MOEBIT_AT(REQUANTIZE) | MOEBIT_AT(GEMM2))
#define REFORMAT(steps, format, text)                                                       \
    {                                                                                       \
        "Q6", steps, reformat, NULL, MOEBIT_FORMAT_##format, text, MOEBIT_FAULT_FLIPS_CODES \
    }
#define SCALE_TYPE(steps, operands)                                                   \
    {                                                                                 \
        "B9", steps, exchange_scale_type, NULL, 0, operands, MOEBIT_FAULT_FLIPS_CODES \
    }

const moebit_fault_model moebit_tie_probes[6] = {
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = LEANS_UP},
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = LEANS_DOWN},
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = ELEMENTS_UP},
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = ELEMENTS_DOWN},
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = SCALE_UP},
    {.steps = MOEBIT_AT(QUANTIZE), .after = spoil, .parameter = SCALE_DOWN},
};

const moebit_fault_model moebit_quantizer_faults[] = {
    FLAW("S7", UNCLAMPED_SCALE, "a block scale is cast to E4M3 without a clamp at 448", 0),
    FLAW("Q1", TRUNCATES, "elements are truncated, not rounded", MOEBIT_FAULT_FLIPS_CODES),
    /* That may also be the last bit of a reciprocal. */
    FLAW("Q2", TIES_AWAY, "ties go away from zero, not to even", MOEBIT_FAULT_INCONCLUSIVE),
    FLAW("Q3", TRUNCATED_SCALE, "block scales are truncated to E4M3", MOEBIT_FAULT_FLIPS_CODES),
    FLAW("Q4", FLUSHES, "subnormal elements are flushed to zero", MOEBIT_FAULT_FLIPS_CODES),
    FLAW("Q5", FIRST_HALF_AMAX, "a block's amax covers only its first half",
         MOEBIT_FAULT_FLIPS_CODES),
    FLAW("Q5", SECOND_HALF_AMAX, "a block's amax covers only its second half",
         MOEBIT_FAULT_FLIPS_CODES),
    SCALE_TYPE(MOEBIT_AT(QUANTIZE), "x"),
    SCALE_TYPE(MOEBIT_AT(REQUANTIZE), "h"),
    SCALE_TYPE(MOEBIT_QUANTIZERS, "x and h"),
    REFORMAT(INTERMEDIATES, BF16, "h is not quantized"),
    REFORMAT(TOKENS, BF16, "x is not quantized"),
    REFORMAT(TOKENS | INTERMEDIATES, BF16, "neither x nor h is quantized"),
    REFORMAT(INTERMEDIATES, NVFP4, "h is quantized to NVFP4"),
    REFORMAT(INTERMEDIATES, MXFP8, "h is quantized to MXFP8"),
    FLAW("Q7", UNSATURATED, "elements do not saturate", MOEBIT_FAULT_FLIPS_CODES),
    FLAW("Q8", DIVIDES_BY_ZERO, "a block of zeros is divided by its scale",
         MOEBIT_FAULT_FLIPS_CODES),
    {0},
};
