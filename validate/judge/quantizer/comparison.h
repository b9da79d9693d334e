/* A quantizer's stored blocks beside those of one recipe. Private to this folder. */
#ifndef MOEBIT_VALIDATE_JUDGE_QUANTIZER_COMPARISON_H
#define MOEBIT_VALIDATE_JUDGE_QUANTIZER_COMPARISON_H

#include "validate/judge/quantizer/review.h"

/* What a quotient may be off by after a few operations in fp32, approximate ones among them. */
#define MOEBIT_QUOTIENT_SLOP 0x1p-20

enum {
    MOEBIT_WRONG_SCALE = 1 << 0,
    MOEBIT_WRONG_ELEMENTS = 1 << 1,
};

typedef struct moebit_comparison {
    const moebit_stage_result *result;
    moebit_tensor x; /* F32 */
    moebit_blocks stored, expected;
    moebit_numerics numerics; /* that give `expected` */
    moebit_recomputation run;
    float encode;    /* the global scale, or 1 */
    int64_t across;  /* blocks in a row; a tile counts once in each of its rows */
    uint8_t *faults; /* by block */
    int64_t wrong_scales, wrong_elements, other_bytes; /* blocks */
    int others;                                        /* recipes whose scales fit as well */
} moebit_comparison;

/* The elements of one row that share a scale. */
typedef struct moebit_block {
    int64_t row, first, count;
    const float *x; /* the first `given` of them; the rest is padding */
    int64_t given;
    float amax;
    double step;   /* what an element of 1 stands for, under the stored scale */
    bool is_exact; /* dividing by the step rounds nothing */
} moebit_block;

moebit_block moebit_block_at(const moebit_comparison *pair, int64_t index);

/* elements.c */

float moebit_code_value(const moebit_blocks *blocks, uint32_t code);
uint32_t moebit_nearest_code(const moebit_blocks *blocks, double quotient);

/* The first element that is not the nearest for the stored scale, or -1. */
int64_t moebit_first_wrong_element(const moebit_comparison *pair, const moebit_block *block);

void moebit_name_element_faults(const moebit_comparison *pair, moebit_review *review);

/* scales.c */

/* Whether the stored scale is the expected one, or the other side of a tie. */
bool moebit_scale_fits(const moebit_comparison *pair, const moebit_block *block);

/* Looks among the rules of `recipes`, a set of bits. */
void moebit_name_scale_fault(const moebit_comparison *pair, uint32_t recipes,
                             moebit_review *review);

static inline void moebit_add_cause(moebit_review *review, const char *id, const char *description)
{
    if (review->cause_count < MOEBIT_MAX_CAUSES)
        review->causes[review->cause_count++] = (moebit_cause){
            id, moebit_step_name(MOEBIT_STEP_QUANTIZE), description, .reproduces = true};
}

#endif
