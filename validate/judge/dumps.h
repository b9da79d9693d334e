/* A case and its stored results, brought into the one form that claims are made from. */
#ifndef MOEBIT_JUDGE_DUMPS_H
#define MOEBIT_JUDGE_DUMPS_H

#include "validate/judge/trial.h"

typedef struct moebit_dumps {
    moebit_file *inputs; /* routing unpacked, and no permuted rows asked for */
    moebit_file *stored; /* a row for each route, linear scales, and no shared slots in routing */
    moebit_file *computed;
    int64_t tokens; /* of a layer */
    moebit_tensor row_map;
    uint32_t permuted; /* a bit for each step whose rows were stored by that map */
} moebit_dumps;

/* False, without failing the inquiry, if a stored result fits no known layout. Release the dumps
 * in any case. */
bool moebit_read_dumps(moebit_inquiry *inquiry, const moebit_file *file, moebit_dumps *dumps);
void moebit_release_dumps(moebit_dumps *dumps);

/* columns.c. Brings the stored out.gemm1 from the kernel's order of columns to gate, then up. */
void moebit_order_gemm1(moebit_inquiry *inquiry, const moebit_dumps *dumps,
                        const moebit_numerics *numerics);

/* From -1 to 1: how well two tensors of one size agree, whatever their units. */
double moebit_likeness(const moebit_tensor *ours, const moebit_tensor *theirs);

/* permutation.c. Whether a `permute` case differs only in the order of each expert's rows. */
bool moebit_is_valid_permutation(moebit_inquiry *inquiry, const moebit_dumps *dumps);

#endif
