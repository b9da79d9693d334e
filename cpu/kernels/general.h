/* What the parts of the GEMM for any formats and plan share. Both operands are decoded to doubles,
 * LANES rows and one interval of K at a time, with a row in each lane. */
#ifndef MOEBIT_CPU_GENERAL_H
#define MOEBIT_CPU_GENERAL_H

#include "cpu/kernels/functions.h"
#include "cpu/kernels/kernels.h"

#define INTERVAL MOEBIT_DOT_INTERVAL

#define decode_interval KERNEL(decode_interval)
#define extend_model KERNEL(extend_model)
#define extend_exact KERNEL(extend_exact)
#define start_magnitudes KERNEL(start_magnitudes)
#define end_magnitudes KERNEL(end_magnitudes)
#define round_exact KERNEL(round_exact)

/* LANES rows of an operand. A group that is short of rows repeats its first. */
typedef struct row_group {
    const moebit_operand *operand;
    int64_t rows[LANES];
    const uint8_t *strip; /* if they are packed; rows[0] then tells their first lane */
} row_group;

/* A value for each lane, as two vectors or one by one. */
typedef union lane_doubles {
    vdouble halves[2];
    double lanes[LANES];
} lane_doubles;

/* The moebit_factor of each element, padded with zeros to a multiple of MOEBIT_DOT_SPAN. */
typedef struct factors {
    lane_doubles values[INTERVAL];
    lane_doubles powers[INTERVAL]; /* 2^exponent, or 0 for a zero; only for the models */
} factors;

/* Of a group's elements in the current chain; only for exact sums. */
typedef struct magnitudes {
    lane_doubles squares;
    lane_doubles least; /* other than zero, and one step down */
    vlong bits[2];      /* the OR of all, which shows the longest significand */
    lane_doubles norm;  /* this and the next are set as the chain ends */
    lane_doubles unit, norm_in_units;
} magnitudes;

/* moebit_dot_sum for a route and a group of columns. */
typedef struct dot_sums {
    union {
        vfloat chain;
        lane_doubles exact; /* the chain without c, in plain double arithmetic */
    };
    vfloat intervals, slices;
    vint overflows; /* only in packed.h: the sign is set where a step's integers wrapped around */
} dot_sums;

typedef struct chain_end {
    bool ends_slice, in_first_slice;
} chain_end;

INLINE chain_end chain_end_at(const moebit_dot_plan *plan, int64_t end)
{
    return (chain_end){end == plan->depth || (end >= plan->slice && end % plan->slice == 0),
                       end <= plan->slice};
}

/* Promotes a chain's `value` or adds it to the slices, and starts the next chain. */
INLINE void end_chain(const moebit_dot_plan *plan, chain_end at, float a_scale, vfloat b_scales,
                      vfloat value, dot_sums *sums)
{
    sums->exact.halves[0] = sums->exact.halves[1] = vd_all(0);
    if (plan->promoted)
        value = sums->intervals =
            v_promote(plan->scale_order, v_all(a_scale), b_scales, value, sums->intervals);
    if (at.ends_slice) {
        sums->slices = at.in_first_slice ? value : sums->slices + value;
        sums->intervals = v_all(0);
    }
}

INLINE vfloat decode_element(moebit_element_type type, vint code)
{
    switch (type) {
    case MOEBIT_ELEMENT_E2M1:
        return v_e2m1_decode(code);
    case MOEBIT_ELEMENT_INT4:
        return __builtin_convertvector((code & 0xF) - 8, vfloat);
    case MOEBIT_ELEMENT_E4M3:
        return v_e4m3_decode(code);
    case MOEBIT_ELEMENT_E5M2:
        return v_e5m2_decode(code);
    case MOEBIT_ELEMENT_BF16:
        return v_bf16_decode(code);
    case MOEBIT_ELEMENT_F16:
        return v_f16_decode(code);
    case MOEBIT_ELEMENT_F32:
        return (vfloat)code;
    case MOEBIT_ELEMENT_NONE:
        break;
    }
    return v_all(moebit_nan());
}

/* decode.c. `first` starts an interval. `sizes` may be NULL. */
void decode_interval(const moebit_dot_plan *plan, const row_group *group, int64_t first,
                     factors *decoded, magnitudes *sizes);

/* model.c and exact.c: each extends the chains of the first `routes` lanes of `a`. */
void extend_model(const moebit_dot_plan *plan, const factors *a, const factors *b, int count,
                  int routes, dot_sums *sums);
void extend_exact(const factors *a, const factors *b, int count, int routes, dot_sums *sums);

/* exact.c */

/* The elements [first, end) of one lane of `a` with all of `b`. */
typedef struct exact_chain {
    const moebit_dot_plan *plan;
    const row_group *a, *b;
    const magnitudes *a_sizes, *b_sizes;
    int lane;
    int64_t first, end;
    factors *spare; /* two */
} exact_chain;

void start_magnitudes(magnitudes *sizes);
void end_magnitudes(magnitudes *sizes);

/* The true sum of the chain and c, rounded once. `sum` is what extend_exact() made of it. */
vfloat round_exact(const exact_chain *chain, const lane_doubles *sum, vfloat c);

#endif
