/* The true sum of doubles, rounded once to fp32. Terms are products of two operand elements:
 * multiples of 2^-298, below 2^272, and fewer than 2^31. */
#ifndef MOEBIT_NUMERICS_EXACT_SUM_H
#define MOEBIT_NUMERICS_EXACT_SUM_H

#include "common/numerics/bits.h"

#define MOEBIT_LIMBS 24
#define MOEBIT_LIMB_BITS 32
#define MOEBIT_LIMB_MASK 0xFFFFFFFFu
#define MOEBIT_LIMB_UNIT (-352) /* the exponent of the lowest bit */

/* Most sums fit `head`. What an addition rounds away goes to the fixed-point limbs. */
typedef struct moebit_exact_sum {
    double head;
    bool spilled;
    int64_t limbs[MOEBIT_LIMBS]; /* set only once spilled */
} moebit_exact_sum;

MOEBIT_INLINE void moebit_exact_start(moebit_exact_sum *sum, double first)
{
    sum->head = first;
    sum->spilled = false;
}

MOEBIT_INLINE void moebit_exact_spill(moebit_exact_sum *sum, double term)
{
    if (!sum->spilled)
        memset(sum->limbs, 0, sizeof sum->limbs);
    sum->spilled = true;
    const uint64_t bits = moebit_double_bits(term);
    const uint64_t significand = (bits & 0xFFFFFFFFFFFFFu) | 0x10000000000000u;
    const int position = (int)(bits >> 52 & 0x7FF) - 1075 - MOEBIT_LIMB_UNIT;
    const int shift = position % MOEBIT_LIMB_BITS;
    const uint64_t upper = significand >> (MOEBIT_LIMB_BITS - shift);
    const int64_t sign = term < 0 ? -1 : 1;
    int64_t *limb = &sum->limbs[position / MOEBIT_LIMB_BITS];
    limb[0] += sign * (int64_t)(significand << shift & MOEBIT_LIMB_MASK);
    limb[1] += sign * (int64_t)(upper & MOEBIT_LIMB_MASK);
    limb[2] += sign * (int64_t)(upper >> MOEBIT_LIMB_BITS);
}

/* Knuth's two-sum. */
MOEBIT_INLINE double moebit_exact_add_to(moebit_exact_sum *sum, double head, double term)
{
    const double rounded = head + term;
    const double taken = rounded - head;
    const double lost = (head - (rounded - taken)) + (term - taken);
    if (lost != 0 && isfinite(rounded))
        moebit_exact_spill(sum, lost);
    return rounded;
}

/* Leaves digits in the limbs and returns the last carry, which is -1 for a negative sum. */
MOEBIT_INLINE int64_t moebit_exact_carry(moebit_exact_sum *sum, int64_t sign)
{
    int64_t carry = 0;
    for (int i = 0; i < MOEBIT_LIMBS; i++) {
        const int64_t value = sign * sum->limbs[i] + carry;
        sum->limbs[i] = value & MOEBIT_LIMB_MASK;
        carry = (value - sum->limbs[i]) / ((int64_t)1 << MOEBIT_LIMB_BITS);
    }
    return carry;
}

/* Ends the sum. A sum of zero is +0. */
MOEBIT_INLINE float moebit_exact_round(moebit_exact_sum *sum)
{
    if (!sum->spilled || !isfinite(sum->head))
        return moebit_canonical((float)(sum->head + 0.0));
    if (sum->head != 0)
        moebit_exact_spill(sum, sum->head);
    const bool negative = moebit_exact_carry(sum, 1) < 0;
    if (negative)
        moebit_exact_carry(sum, -1);

    int top = MOEBIT_LIMBS - 1;
    while (top > 1 && sum->limbs[top] == 0)
        top--;
    uint64_t window = (uint64_t)sum->limbs[top] << MOEBIT_LIMB_BITS | (uint64_t)sum->limbs[top - 1];
    int exponent = (top - 1) * MOEBIT_LIMB_BITS + MOEBIT_LIMB_UNIT;
    /* Rounding to odd at 33 bits or more keeps the final rounding right. */
    for (int i = 0; i < top - 1; i++)
        window |= sum->limbs[i] != 0;
    if (window >> 53 != 0) {
        window = window >> 11 | ((window & 0x7FF) != 0);
        exponent += 11;
    }
    const float magnitude = (float)((double)window * moebit_pow2_double(exponent));
    return negative ? -magnitude : magnitude;
}

#endif
