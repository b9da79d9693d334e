/* What the parts of the GEMM for any formats and plan share. Both operands are decoded to doubles,
 * LANES rows and one interval of K at a time, with a row in each lane. */
#ifndef MOEBIT_CPU_GENERAL_H
#define MOEBIT_CPU_GENERAL_H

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
    lane_doubles norm_in_units;
} magnitudes;

/* moebit_dot_sum for a route and a group of columns. */
typedef struct dot_sums {
    union {
        vfloat chain;
        lane_doubles exact; /* the chain without c, in plain double arithmetic */
    };
    vfloat intervals, slices;
} dot_sums;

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
