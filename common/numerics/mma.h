/* One step of a tensor core, d = c + sum a[k] b[k]: terms are cut toward zero to a common grid,
 * added exactly, and the sum is cut again. docs/explanation/status.md has the evidence. */
#ifndef MOEBIT_NUMERICS_MMA_H
#define MOEBIT_NUMERICS_MMA_H

#include "common/numerics/bits.h"

#define MOEBIT_FP4_GROUP 16

/* An element times its block scale, and the exponent that it brings to the alignment. */
typedef struct moebit_factor {
    double value;
    int32_t exponent;
} moebit_factor;

typedef struct moebit_mma_model {
    int32_t products;      /* in a step */
    int32_t term_products; /* summed exactly into one term: 1, or MOEBIT_FP4_GROUP */
    int32_t grid_bits;     /* kept below the largest exponent */
    int32_t result_bits;   /* fraction bits of d */
    int32_t least_exponent;
} moebit_mma_model;

/* Subnormals are not normalised: they align as the format's least normal number does. */
MOEBIT_INLINE int32_t moebit_align_exponent(float x, int32_t least)
{
    const int32_t exponent = moebit_exponent_field(x) - 127;
    return exponent > least ? exponent : least;
}

MOEBIT_INLINE float moebit_mma_cut(const moebit_mma_model *model, double sum)
{
    if (fabs(sum) >= 0x1p128)
        return sum > 0 ? moebit_inf() : -moebit_inf();
    const int exponent = (int)(moebit_double_bits(sum) >> 52 & 0x7FF) - 1023;
    const int unit = (exponent > -126 ? exponent : -126) - model->result_bits;
    const int64_t units = (int64_t)(sum * moebit_pow2_double(-unit));
    return (float)((double)units * moebit_pow2_double(unit));
}

/* `count` is at most model->products and a multiple of model->term_products. */
MOEBIT_INLINE float moebit_mma_step(const moebit_mma_model *model, const moebit_factor *a,
                                    const moebit_factor *b, int count, float c)
{
    /* A double holds every product, so IEEE addition decides NaN and infinity as hardware does. */
    double special = c;
    int32_t top = model->least_exponent;
    if (c != 0 && moebit_align_exponent(c, -126) > top)
        top = moebit_align_exponent(c, -126);
    for (int k = 0; k < count; k++) {
        const double product = a[k].value * b[k].value;
        special += product;
        if (product != 0 && a[k].exponent + b[k].exponent > top)
            top = a[k].exponent + b[k].exponent;
    }
    if (!isfinite(special))
        return moebit_canonical((float)special);

    const double to_grid = moebit_pow2_double(model->grid_bits - top);
    int64_t sum = (int64_t)(c * to_grid);
    for (int first = 0; first < count; first += model->term_products) {
        double term = 0;
        for (int k = first; k < first + model->term_products; k++)
            term += a[k].value * b[k].value;
        sum += (int64_t)(term * to_grid);
    }
    return moebit_mma_cut(model, (double)sum * moebit_pow2_double(top - model->grid_bits));
}

#define MOEBIT_LONG_STEP 96 /* B300's, of NVFP4 */

/* A group of products as a term of a step: their sum, and the largest exponent among them. */
MOEBIT_INLINE moebit_factor moebit_mma_group(const moebit_mma_model *model, const moebit_factor *a,
                                             const moebit_factor *b)
{
    moebit_factor term = {0, model->least_exponent};
    for (int k = 0; k < MOEBIT_FP4_GROUP; k++) {
        term.value += a[k].value * b[k].value;
        if (a[k].value * b[k].value != 0 && a[k].exponent + b[k].exponent > term.exponent)
            term.exponent = a[k].exponent + b[k].exponent;
    }
    return term;
}

/* moebit_mma_step() for a step that is longer than what the caller holds of its operands. */
MOEBIT_INLINE float moebit_mma_step_of_groups(const moebit_mma_model *model,
                                              const moebit_factor *terms, int count, float c)
{
    double special = c;
    int32_t top = c != 0 ? moebit_align_exponent(c, -126) : model->least_exponent;
    for (int i = 0; i < count; i++) {
        special += terms[i].value;
        top = terms[i].exponent > top ? terms[i].exponent : top;
    }
    if (!isfinite(special))
        return moebit_canonical((float)special);
    const double to_grid = moebit_pow2_double(model->grid_bits - top);
    int64_t sum = (int64_t)(c * to_grid);
    for (int i = 0; i < count; i++)
        sum += (int64_t)(terms[i].value * to_grid);
    return moebit_mma_cut(model, (double)sum * moebit_pow2_double(top - model->grid_bits));
}

/* An FP8 mma.sync where it is not native: two FP16 steps from zero, then an ordinary addition. */
MOEBIT_INLINE float moebit_mma_lowered_step(const moebit_mma_model *model, const moebit_factor *a,
                                            const moebit_factor *b, int count, float c)
{
    float sum = 0;
    for (int half = 0; half < 2; half++) {
        moebit_factor a_half[16], b_half[16];
        int taken = 0;
        for (int k = 0; k < count; k++) {
            if (k % 4 / 2 == half) {
                a_half[taken] = a[k];
                b_half[taken++] = b[k];
            }
        }
        sum = moebit_mma_step(model, a_half, b_half, taken, sum);
    }
    return moebit_canonical(c + sum);
}

#endif
