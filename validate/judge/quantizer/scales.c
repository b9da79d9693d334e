/* The first step: whether scales follow a recipe's rule, and if not, which mistake gives them. */
#include "validate/judge/quantizer/comparison.h"

#include "common/numerics/recipe_fp8.h"
#include "common/numerics/recipe_mx.h"
#include "common/numerics/recipe_nvfp4.h"

#define LOG2_SLOP 0x1p-17 /* of a maximum, within which an fp32 logarithm rounds to an integer */
#define HUGE_MAXIMUM 0x1p110f
#define HIGHEST_FLOOR 0.25f

typedef enum mistake {
    BF16_MAXIMUM,
    F16_MAXIMUM,
    CUT_MAXIMUM,
    SIGNED_MAXIMUM,
    UNSHIFTED,
    UNDIVIDED,
    DOUBLED,
    HALVED,
    BF16_SCALE,
    MISTAKE_COUNT,
} mistake;

static const char *const descriptions[MISTAKE_COUNT] = {
    [BF16_MAXIMUM] = "a block's maximum (amax) is rounded to BF16 before its scale is taken",
    [F16_MAXIMUM] = "a block's maximum (amax) is rounded to FP16 before its scale is taken",
    [CUT_MAXIMUM] = "a block's maximum (amax) is truncated to BF16 before its scale is taken",
    [SIGNED_MAXIMUM] = "a block's maximum is taken of its values, not of their magnitudes",
    [UNSHIFTED] = "the scale bytes are too high: log2(amax), without the elements' own exponent",
    [UNDIVIDED] = "the scales are too high: amax is not divided by the largest element",
    [DOUBLED] = "the scales are twice too high",
    [HALVED] = "the scales are half what they should be",
    [BF16_SCALE] = "the scales are rounded to BF16",
};

static bool is_close(double a, double b)
{
    return a == b || fabs(a - b) <= MOEBIT_QUOTIENT_SLOP * fabs(b);
}

static bool is_tie(const moebit_comparison *pair, const moebit_block *block, float stored,
                   float expected)
{
    if (moebit_is_float(pair->stored.scale.dtype))
        return is_close(stored, expected);
    float low = fminf(stored, expected), high = fmaxf(stored, expected);
    if (pair->stored.format == MOEBIT_FORMAT_NVFP4) {
        const moebit_tensor *tokens = &pair->stored.token_scale;
        double encode =
            moebit_present(tokens) ? 1 / moebit_element_value(tokens, block->row) : pair->encode;
        return moebit_e4m3_encode(high) == moebit_e4m3_encode(low) + 1 &&
               is_close(block->amax * encode / MOEBIT_E2M1_MAX, ((double)low + high) / 2);
    }
    /* Every rule's boundaries are short numbers. On one of them, no arithmetic is inexact. */
    double off = fabs((double)block->amax - moebit_round_bf16(block->amax));
    return high == 2 * low && off > 0 && off < LOG2_SLOP * block->amax;
}

bool moebit_scale_fits(const moebit_comparison *pair, const moebit_block *block)
{
    const moebit_tensor *tokens = &pair->stored.token_scale;
    if (moebit_present(tokens) &&
        !is_close(moebit_element_value(tokens, block->row),
                  moebit_element_value(&pair->expected.token_scale, block->row)))
        return false;
    float stored = moebit_block_scale(&pair->stored, block->row, block->first);
    float expected = moebit_block_scale(&pair->expected, block->row, block->first);
    return stored == expected ||
           (isfinite(stored + expected) && is_tie(pair, block, stored, expected));
}

static float mistaken_maximum(const moebit_comparison *pair, const moebit_block *block,
                              mistake kind)
{
    bool fp4 = moebit_is_fp4(pair->stored.format);
    float amax = block->amax;
    switch (kind) {
    case BF16_MAXIMUM:
        return moebit_round_bf16(amax);
    case F16_MAXIMUM:
        return moebit_f16_decode(moebit_f16_encode(amax));
    case CUT_MAXIMUM:
        return moebit_float(moebit_bits(amax) & 0xffff0000);
    case SIGNED_MAXIMUM:
        amax = 0;
        for (int64_t i = 0; i < block->given; i++)
            amax = fmaxf(amax, block->x[i]);
        return amax;
    case UNSHIFTED:
        return moebit_is_mx(pair->stored.format) ? amax * (fp4 ? 4.0f : 256.0f) : amax;
    case UNDIVIDED:
        return amax * (fp4 ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX);
    case DOUBLED:
        return amax * 2;
    case HALVED:
        return amax / 2;
    case BF16_SCALE:
    case MISTAKE_COUNT:
        break;
    }
    return amax;
}

static float scale_by(const moebit_comparison *pair, moebit_recipe recipe, float amax)
{
    moebit_format format = pair->stored.format;
    if (moebit_is_mx(format))
        return moebit_e8m0_decode(moebit_mx_block_scale(recipe, moebit_is_fp4(format), amax, true));
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        return moebit_fp8_block_scale(recipe, pair->numerics.scale_type, MOEBIT_DTYPE_F32, amax);
    if (format != MOEBIT_FORMAT_NVFP4)
        return amax / MOEBIT_E4M3_MAX;
    moebit_global_scale global = {pair->encode, 1 / pair->encode, 0};
    return moebit_e4m3_decode(
        moebit_nvfp4_block_scale(recipe, amax, global, MOEBIT_DTYPE_F32).byte);
}

/* The blocks whose scale the mistake does not give, counted up to `most`. */
static int64_t count_misses(const moebit_comparison *pair, moebit_recipe recipe, mistake kind,
                            int64_t most)
{
    int64_t misses = 0;
    for (int64_t index = 0; index < pair->stored.rows * pair->across && misses < most; index++) {
        moebit_block block = moebit_block_at(pair, index);
        float amax = mistaken_maximum(pair, &block, kind), scale = scale_by(pair, recipe, amax);
        if (kind == BF16_SCALE)
            scale = moebit_round_bf16(scale);
        /* Near the ends of the range, every kernel clamps in its own way. */
        if (isfinite(amax) && block.amax > 0x1p-110f)
            misses += !is_close(moebit_block_scale(&pair->stored, block.row, block.first), scale);
    }
    return misses;
}

/* Whether the wrong scales are all one value, and belong to the least blocks or to the largest. */
static bool name_limit(const moebit_comparison *pair, moebit_review *review)
{
    float most[2] = {0, 0}; /* of the maxima, by being wrong */
    float least = INFINITY, stored = NAN, lowest = INFINITY;
    bool above = true;
    for (int64_t index = 0; index < pair->stored.rows * pair->across; index++) {
        moebit_block block = moebit_block_at(pair, index);
        bool wrong = pair->faults[index] & MOEBIT_WRONG_SCALE;
        float scale = moebit_block_scale(&pair->stored, block.row, block.first);
        if (wrong && most[true] > 0 && moebit_bits(scale) != moebit_bits(stored))
            return false;
        if (wrong) {
            stored = scale;
            least = fminf(least, block.amax);
            above &= scale > moebit_block_scale(&pair->expected, block.row, block.first);
        }
        /* Zeros are right under any scale. */
        lowest = block.amax > 0 ? fminf(lowest, scale) : lowest;
        most[wrong] = fmaxf(most[wrong], block.amax);
    }
    moebit_judge_state *judge = pair->result->judge;
    if (least > HUGE_MAXIMUM && least > most[false])
        moebit_add_cause(review, "B7",
                         moebit_report_text(judge,
                                            "the scale overflows for a maximum of %.4g or more, "
                                            "and becomes %.4g",
                                            (double)least, (double)stored));
    else if (above && stored <= HIGHEST_FLOOR && stored == lowest && most[false] > most[true])
        moebit_add_cause(
            review, "B8",
            moebit_report_text(judge, "the scales have a floor of %.4g, which the recipe has not",
                               (double)stored));
    return review->cause_count > 0;
}

void moebit_name_scale_fault(const moebit_comparison *pair, uint32_t recipes, moebit_review *review)
{
    if (name_limit(pair, review))
        return;
    int64_t ordinary = 0;
    for (int64_t index = 0; index < pair->stored.rows * pair->across; index++)
        if (pair->faults[index] & MOEBIT_WRONG_SCALE) {
            float amax = moebit_block_at(pair, index).amax;
            ordinary += amax > 0x1p-110f && amax < HUGE_MAXIMUM;
        }
    int64_t least = (ordinary + 9) / 10;
    const char *text = NULL;
    for (int kind = 0; kind < MISTAKE_COUNT; kind++)
        for (int recipe = 1; recipes >> recipe; recipe++) {
            int64_t misses =
                recipes >> recipe & 1 ? count_misses(pair, recipe, kind, least) : least;
            if (misses < least)
                text = moebit_report_text(pair->result->judge,
                                          "%s; otherwise they follow the recipe %s",
                                          descriptions[kind], moebit_choice_name("recipe", recipe));
            least = moebit_least(least, misses);
        }
    if (text)
        moebit_add_cause(review, "B5", text);
}
