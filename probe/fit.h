/* The parameters of a tensor core, from its results alone. */
#ifndef MOEBIT_PROBE_FIT_H
#define MOEBIT_PROBE_FIT_H

#include "common/numerics/dot.h"
#include "io/error.h"
#include "moebit/dot.h"

/* The fields of moebit_mma_model. */
typedef enum probe_parameter {
    PROBE_PRODUCTS,
    PROBE_TERM_PRODUCTS,
    PROBE_GRID_BITS,
    PROBE_RESULT_BITS,
    PROBE_LEAST_EXPONENT,
    PROBE_PARAMETER_COUNT,
} probe_parameter;

typedef struct probe_fit {
    moebit_reading reading; /* NATIVE, GROUPED or AS_FP16 */
    int values[PROBE_PARAMETER_COUNT];
    bool pinned[PROBE_PARAMETER_COUNT]; /* every other value explains fewer results */
    int64_t misses;                     /* results that these parameters do not give */
    int tiny_term_products; /* of NVFP4: the only T that gives the tiny groups' results; or 0 */
} probe_fit;

/* `recording` holds paired rows in host memory, with c, and the results in d. */
moebit_status probe_fit_parameters(const moebit_dot_args *recording, probe_fit *fit,
                                   moebit_error *error);

#endif
