/* A case without some of its tokens, slots, experts or columns. */
#ifndef MOEBIT_VALIDATE_SEARCH_SUBSET_H
#define MOEBIT_VALIDATE_SEARCH_SUBSET_H

#include "io/error.h"

/* In the order in which cutting them saves the most work. */
typedef enum moebit_axis {
    MOEBIT_AXIS_TOKENS,
    MOEBIT_AXIS_SLOTS,
    MOEBIT_AXIS_EXPERTS,
    MOEBIT_AXIS_OUTPUTS, /* a layer's intermediate size, or the rows of b */
    MOEBIT_AXIS_COLUMNS,
    MOEBIT_AXIS_COUNT,
} moebit_axis;

/* Into how many parts the axis can be cut; 0 if the case lacks it or its layout forbids that. */
int64_t moebit_count_parts(const moebit_file *file, moebit_axis axis);

/* The case without the parts from `first` to before `end`, but for experts that its ids name. It
 * borrows from `file`, and may be invalid. MOEBIT_UNSUPPORTED if those parts cannot go. Close it
 * even after a failure. */
moebit_status moebit_drop_parts(const moebit_file *file, moebit_axis axis, int64_t first,
                                int64_t end, moebit_file **subset, moebit_error *error);

#endif
