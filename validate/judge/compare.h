/* How two tensors with the same number of elements differ. */
#ifndef MOEBIT_VALIDATE_JUDGE_COMPARE_H
#define MOEBIT_VALIDATE_JUDGE_COMPARE_H

#include "io/error.h"

typedef struct moebit_difference {
    int64_t count; /* of elements that differ */
    int64_t first;
    /* |expected - actual| / |actual| over all elements. Infinite if the tensors hold codes or
     * indices that differ, or if a NaN or Inf in one is not in the other. */
    double distance;
    double worst_row; /* of those with several elements, over the larger of its two norms */
} moebit_difference;

/* Bytes compare as bytes whatever they are typed as. Other types that differ compare by value,
 * the sign of a zero included. */
bool moebit_comparable(moebit_dtype expected, moebit_dtype actual);
moebit_difference moebit_compare(const moebit_tensor *expected, const moebit_tensor *actual);

/* "3 of 64 elements differ, first at [1, 7]: 0.5 (0x3f00), not 0.25 (0x3e80)", actual first. */
void moebit_describe_difference(const moebit_tensor *expected, const moebit_tensor *actual,
                                const moebit_difference *difference, char *text, size_t size);

#endif
