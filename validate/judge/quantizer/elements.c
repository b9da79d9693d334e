/* The second step: whether elements are the nearest for their stored scale, and if not, how they
 * came about. */
#include "validate/judge/quantizer/comparison.h"

#include "common/numerics/formats.h"

#include <inttypes.h>

#define MOST_KINDS 3

/* Where several explain as many blocks, the first is named. */
typedef enum rounding {
    NEAREST,
    TIES_AWAY,
    TIES_DOWN,
    FLUSHED_INPUTS,
    FLUSHED_CODES,
    ALL_ZERO,
    TWICE_THE_SCALE,
    HALF_THE_SCALE,
    THROUGH_BF16,
    UNROUNDED_SCALE,
    TRUNCATED,
    ROUNDING_COUNT,
} rounding;

static const struct {
    const char *id, *description;
} kinds[ROUNDING_COUNT] = {
    [TIES_AWAY] = {"Q2", "ties go away from zero, not to even"},
    [TIES_DOWN] = {"Q2", "ties go toward zero, not to even"},
    [FLUSHED_INPUTS] = {"Q4", "subnormal inputs are flushed to zero"},
    [FLUSHED_CODES] = {"Q4", "subnormal elements are flushed to zero"},
    [ALL_ZERO] = {"Q4", "the elements are all zero, though the stored scale can hold them"},
    [TWICE_THE_SCALE] = {"Q9", "the elements were divided by twice the scale that is stored"},
    [HALF_THE_SCALE] = {"Q9", "the elements were divided by half the scale that is stored"},
    [THROUGH_BF16] = {"Q10", "the scaled values are rounded to BF16 first, and so twice"},
    [UNROUNDED_SCALE] = {"Q9", "the elements were divided by the scale before it was rounded"},
    [TRUNCATED] = {"Q1", "elements are truncated, not rounded"},
};

float moebit_code_value(const moebit_blocks *blocks, uint32_t code)
{
    return moebit_is_fp4(blocks->format) ? moebit_e2m1_decode((uint8_t)code)
                                         : moebit_e4m3_decode((uint8_t)code);
}

uint32_t moebit_nearest_code(const moebit_blocks *blocks, double quotient)
{
    return moebit_is_fp4(blocks->format) ? moebit_e2m1_encode((float)quotient)
                                         : moebit_e4m3_encode((float)quotient);
}

/* The magnitude that an element gets, for a magnitude `x` of the input. */
static float rounded(const moebit_blocks *blocks, const moebit_block *block, rounding kind,
                     double x)
{
    float top = moebit_is_fp4(blocks->format) ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX;
    double quotient = kind == UNROUNDED_SCALE ? x * top / block->amax : x / block->step;
    quotient = kind == TWICE_THE_SCALE  ? quotient / 2
               : kind == HALF_THE_SCALE ? quotient * 2
               : kind == THROUGH_BF16   ? moebit_round_bf16((float)quotient)
                                        : quotient;
    uint32_t code = moebit_nearest_code(blocks, quotient);
    float value = moebit_code_value(blocks, code);
    float below = code > 0 ? moebit_code_value(blocks, code - 1) : 0;
    float above = value < top ? moebit_code_value(blocks, code + 1) : top;
    bool subnormal = value < (moebit_is_fp4(blocks->format) ? 1 : 0x1p-6f);
    if (kind == ALL_ZERO || (kind == FLUSHED_INPUTS && x < FLT_MIN) ||
        (kind == FLUSHED_CODES && subnormal))
        return 0;
    if (kind == TIES_AWAY && 2 * quotient == value + above)
        return above;
    return (kind == TIES_DOWN && 2 * quotient == value + below) ||
                   (kind == TRUNCATED && value > quotient)
               ? below
               : value;
}

static int64_t first_unlike(const moebit_comparison *pair, const moebit_block *block, rounding kind)
{
    const moebit_blocks *stored = &pair->stored;
    double slop = block->is_exact && kind != UNROUNDED_SCALE ? 0 : MOEBIT_QUOTIENT_SLOP;
    for (int64_t i = 0; i < block->count; i++) {
        float x = i < block->given ? block->x[i] : 0;
        float value =
            moebit_code_value(stored, moebit_code_at(stored, block->row, block->first + i));
        if (!isfinite(x) || !isfinite(block->step) || isnan(value))
            return i;
        /* Under a scale of 0 every code means zero. */
        float size = signbit(x) ? -value : value;
        if (block->step != 0 && size != rounded(stored, block, kind, fabsf(x) * (1 - slop)) &&
            size != rounded(stored, block, kind, fabsf(x) * (1 + slop)))
            return i;
    }
    return -1;
}

int64_t moebit_first_wrong_element(const moebit_comparison *pair, const moebit_block *block)
{
    return first_unlike(pair, block, NEAREST);
}

/* Takes the kind that explains most of the wrong blocks, then the same for those that are left. */
void moebit_name_element_faults(const moebit_comparison *pair, moebit_review *review)
{
    moebit_judge_state *judge = pair->result->judge;
    int64_t blocks = pair->stored.rows * pair->across, left = pair->wrong_elements;
    uint32_t *explaining = moebit_pool_take(judge, &judge->pool, blocks, sizeof *explaining);
    for (int64_t index = 0; explaining && index < blocks; index++) {
        if (!(pair->faults[index] & MOEBIT_WRONG_ELEMENTS))
            continue;
        moebit_block block = moebit_block_at(pair, index);
        for (int kind = 0; kind < ROUNDING_COUNT; kind++)
            explaining[index] |= (uint32_t)(first_unlike(pair, &block, kind) < 0) << kind;
        /* Right elements under a scale that was spoilt afterwards look the same. */
        if (pair->faults[index] & MOEBIT_WRONG_SCALE)
            explaining[index] &= ~MOEBIT_BIT(UNROUNDED_SCALE);
    }
    int before = review->cause_count;
    for (int round = 0; explaining && round < MOST_KINDS && left > 0; round++) {
        int64_t counts[ROUNDING_COUNT] = {0}, first = -1;
        int best = NEAREST;
        for (int kind = 0; kind < ROUNDING_COUNT; kind++) {
            for (int64_t index = 0; index < blocks; index++)
                counts[kind] += explaining[index] >> kind & 1;
            best = counts[kind] > counts[best] ? kind : best;
        }
        if (counts[best] == 0)
            break;
        bool least_scale = true;
        for (int64_t index = blocks - 1; index >= 0; index--) {
            if (!(explaining[index] >> best & 1))
                continue;
            least_scale &= moebit_block_at(pair, index).step == 0x1p-127;
            explaining[first = index] = 0;
        }
        left -= counts[best];
        const char *where = !least_scale              ? ""
                            : best == TWICE_THE_SCALE ? ": it is 2^-127, and the divisor 2^-126"
                                                      : ", where the scale is 2^-127";
        moebit_add_cause(review, kinds[best].id,
                         moebit_report_text(judge,
                                            "%s%s (%" PRId64 " block%s, from row %" PRId64 ")",
                                            kinds[best].description, where, counts[best],
                                            counts[best] > 1 ? "s" : "", first / pair->across));
    }
    /* Among blocks that are scrambled, a few fit one kind or another by chance. */
    if (10 * left > pair->wrong_elements)
        review->cause_count = before;
}
