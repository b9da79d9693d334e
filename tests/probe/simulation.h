/* A GPU made of the models, which a test can alter. It defines probe_open_gpu. */
#ifndef TESTS_PROBE_SIMULATION_H
#define TESTS_PROBE_SIMULATION_H

#include "probe/probe.h"

typedef struct simulation {
    int capability;               /* what it says it is; 0 if it is absent */
    moebit_accumulate accumulate; /* what it does */

    /* Its faults. */
    void (*alter_plan)(moebit_dot_plan *plan);
    void (*alter_results)(const moebit_tensor *results);
    const char *trapping; /* an instruction that fails */
    bool fours_without_c; /* FlashInfer's model: sums of 4 are cut unless c is the largest term */
} simulation;

extern simulation simulated;

#endif
