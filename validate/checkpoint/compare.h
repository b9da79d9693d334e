/* A case's prepared weights beside the checkpoint that they were made from. */
#ifndef MOEBIT_CHECKPOINT_COMPARE_H
#define MOEBIT_CHECKPOINT_COMPARE_H

#include "validate/checkpoint/defects.h"
#include "validate/checkpoint/import.h"
#include "validate/ops/moe/moe.h"

#include <math.h>

typedef struct moebit_comparison {
    moebit_context *context;
    moebit_stored_layer layer;
    moebit_layer_arguments *given; /* the case's keys, and its experts' tensors */
    int64_t hidden, intermediate;  /* of the case, which may be padded */
    int32_t slots;                 /* matrices in its stacks */
    int32_t *experts;              /* for each slot its expert in the layer, or -1 if unused */
    moebit_defect_list defects;
    moebit_file *buffers;
} moebit_comparison;

/* compare.c */

/* The case's layout, without tensors. */
moebit_arrange_args moebit_claimed_layout(const moebit_comparison *c, int gemm);

/* One slot's share of a tensor, as a vector. */
moebit_tensor moebit_slot_of(const moebit_comparison *c, const moebit_tensor *stack, int32_t slot);

/* Of a tensor with one entry, or one or two for each slot. */
double moebit_slot_value(const moebit_comparison *c, const moebit_tensor *tensor, int32_t slot,
                         int half);

/* Integrations fold scales in different orders, each with a few fp32 roundings. */
static inline bool moebit_near(double a, double b)
{
    return a == b || (isfinite(b) && fabs(a - b) <= 0x1p-21 * fabs(b));
}

/* compare_matrices.c: the data and the scales of blocks or rows. */
moebit_status moebit_compare_matrices(moebit_comparison *c, int gemm, moebit_error *error);

/* compare_scales.c: all that global and input scales are folded into. */
moebit_status moebit_compare_scales(moebit_comparison *c, moebit_error *error);

/* compare_addends.c. `units` are what the case divides by, for each part of the expert. */
moebit_status moebit_compare_addends(moebit_comparison *c, int32_t slot, const double *units,
                                     moebit_error *error);

#endif
