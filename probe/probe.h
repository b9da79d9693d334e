/* Measuring a GPU's arithmetic, and holding it against the models. */
#ifndef MOEBIT_PROBE_H
#define MOEBIT_PROBE_H

#include "probe/device.h"
#include "probe/fit.h"

#include <jansson.h>

typedef enum probe_kind {
    PROBE_INSTRUCTION,
    PROBE_FUNCTION,
    PROBE_MATMUL,
} probe_kind;

/* catalogue.c */

typedef struct probe_item {
    char name[40];
    probe_kind kind;
    bool twin;
    moebit_accumulate expected;           /* what moebit takes the architecture for */
    const probe_instruction *instruction; /* the rest depends on the kind */
    moebit_function function;
    moebit_format format;
    bool row_scales; /* fp8_block: b too has scales for each row */
} probe_item;

#define PROBE_MAX_ITEMS 88

/* What a GPU of this capability has, and the twins if asked for. A kernel that fails takes the
 * CUDA context with it, so those that have never run on hardware come last. */
int probe_list(int capability, bool twins, probe_item items[PROBE_MAX_ITEMS]);

moebit_accumulate probe_expected_model(int capability);

/* A probe: instructions.c, functions.c and matmul.c */

typedef enum probe_outcome {
    PROBE_AGREES,
    PROBE_DIFFERS,
    PROBE_SKIPPED,
    PROBE_FAILED,
    PROBE_OUTCOME_COUNT,
} probe_outcome;

#define PROBE_MODEL_BIT(accumulate) (1u << (accumulate))

typedef struct probe_finding {
    probe_outcome outcome;
    int64_t samples;
    int64_t differing; /* from what moebit expects */
    char detail[512];
    moebit_file *recording; /* a case with the GPU's results; the caller closes it */

    /* Of an instruction. Neither depends on what was expected. */
    unsigned models; /* a bit for each that gives every result */
    probe_fit fit;
} probe_finding;

typedef struct probe_setup {
    const probe_device *device;
    moebit_context *host; /* computes the models */
    uint64_t seed;
} probe_setup;

/* These fill in a zeroed finding, all but its outcome, and pass on the device's failures. */
typedef moebit_status probe_method(const probe_setup *setup, const probe_item *item,
                                   probe_finding *finding, moebit_error *error);
probe_method probe_measure_instruction, probe_measure_function, probe_measure_matmul;

/* survey.c */

typedef struct probe_tally {
    int outcomes[PROBE_OUTCOME_COUNT];
    int instructions;      /* that ran, without twins */
    unsigned models;       /* that all of those follow */
    int fp4_term_products; /* the first tiny_term_products that was found */
} probe_tally;

/* Fails only if the host does. Close the finding's recording in any case. */
moebit_status probe_run(const probe_setup *setup, const probe_item *item, probe_finding *finding,
                        probe_tally *tally, moebit_error *error);

/* report.c. Lines have no newline, and JSON is NULL if memory runs out. */

#define PROBE_LINE_BYTES 1024

void probe_describe_setup(const probe_setup *setup, char line[PROBE_LINE_BYTES]);
void probe_describe_finding(const probe_item *item, const probe_finding *finding,
                            char line[PROBE_LINE_BYTES]);
void probe_describe_tally(const probe_setup *setup, const probe_tally *tally,
                          char line[PROBE_LINE_BYTES]);

json_t *probe_finding_json(const probe_item *item, const probe_finding *finding);
json_t *probe_tally_json(const probe_setup *setup, const probe_tally *tally);

#endif
