/* A case and its stored results, brought into the one form that stage results are made from. */
#ifndef MOEBIT_VALIDATE_JUDGE_STORED_RESULTS_H
#define MOEBIT_VALIDATE_JUDGE_STORED_RESULTS_H

#include "validate/judge/recompute.h"

typedef struct moebit_stored_results {
    moebit_file *inputs; /* routing unpacked, and no permuted rows asked for */
    moebit_file *stored; /* a row for each route, linear scales, and no shared slots in routing */
    moebit_file *computed;
    int64_t tokens; /* of a layer */
    moebit_tensor row_map;
    uint32_t permuted; /* a bit for each step whose rows were stored by that map */
} moebit_stored_results;

/* False, without failing the judge, if a stored result fits no known layout. Release them
 * in any case. */
bool moebit_load_stored_results(moebit_judge_state *judge, const moebit_file *file,
                                moebit_stored_results *loaded);
void moebit_release_stored_results(moebit_stored_results *loaded);

/* columns.c. Brings the stored out.gemm1 from the kernel's order of columns to gate, then up. */
void moebit_order_gemm1(moebit_judge_state *judge, const moebit_stored_results *loaded,
                        const moebit_numerics *numerics);

/* From -1 to 1: how well two tensors of one size agree, whatever their units. */
double moebit_likeness(const moebit_tensor *expected, const moebit_tensor *actual);

/* permutation.c. Whether a `permute` case differs only in the order of each expert's rows. */
bool moebit_is_valid_permutation(moebit_judge_state *judge, const moebit_stored_results *loaded);

#endif
