/* Seeded cross-checks of the backends, drawn from the registry. */
#ifndef MOEBIT_VALIDATE_SELFTEST_H
#define MOEBIT_VALIDATE_SELFTEST_H

#include "validate/case/runner.h"
#include "validate/generate/generator.h"

/* checksums.c */

typedef struct moebit_checksum {
    moebit_function function;
    uint32_t first; /* the bits of the first fp32 input */
    uint32_t end;
    uint32_t recorded; /* the CRC-32 of an H100's results */
} moebit_checksum;

#define MOEBIT_CHECKSUM_COUNT 4
extern const moebit_checksum moebit_checksums[MOEBIT_CHECKSUM_COUNT];

moebit_status moebit_compute_checksum(moebit_context *context, const moebit_checksum *checksum,
                                      uint32_t *crc, moebit_error *error);

/* suites.c */

/* A sweep tries every option of an operation at small sizes. A tuned suite keeps to plain presets
 * and to sizes that reach the tuned kernels. */
typedef struct moebit_selftest_group {
    const char *name;
    const moebit_operation *operation;
    int rounds;
    bool tuned;
    const struct moebit_tuned_case *cases; /* that a tuned suite takes in turn */
    int case_count;
} moebit_selftest_group;

/* False past the last. */
bool moebit_selftest_group_at(int index, moebit_selftest_group *suite);

/* One case of a suite, which is a function of the seed and the round alone. */
typedef struct moebit_round {
    moebit_generator generator; /* holds the file, which the caller closes even after a failure */
    int64_t work_per_token;     /* multiply-adds, in a tuned suite */
    bool strided;
} moebit_round;

moebit_status moebit_draw_round(const moebit_selftest_group *suite, uint64_t seed, int64_t number,
                                moebit_round *round, moebit_error *error);

/* crosscheck.c */

typedef struct moebit_subject {
    moebit_context *context;
    char name[24];       /* "cpu/avx2" */
    const char *planted; /* NULL, or an `accumulate` that it uses in place of the case's */
} moebit_subject;

#define MOEBIT_MAX_SUBJECTS 12

typedef struct moebit_panel {
    moebit_subject reference;
    moebit_subject fast; /* stands in for the reference on all but a few tokens of large cases */
    moebit_subject subjects[MOEBIT_MAX_SUBJECTS];
    int count;
} moebit_panel;

typedef enum moebit_outcome {
    MOEBIT_AGREED,
    MOEBIT_REFUSED,     /* by all alike, as invalid */
    MOEBIT_NOT_OFFERED, /* by a subject, as unsupported */
    MOEBIT_DISAGREED,
    MOEBIT_OUTCOME_COUNT,
} moebit_outcome;

typedef struct moebit_round_result {
    moebit_outcome outcome;
    const moebit_subject *subject; /* at fault */
    moebit_file *expected;         /* the reference's results; the caller closes it */
    moebit_error cause;
} moebit_round_result;

/* Fails only for lack of memory. */
moebit_status moebit_cross_check(const moebit_panel *panel, moebit_round *round,
                                 moebit_round_result *finding, moebit_error *error);

/* coverage.c */

#define MOEBIT_MAX_NUMERICS_KEYS 64

/* What the agreed rounds of one sweep have had, as a bit for each value. Start it zeroed. */
typedef struct moebit_coverage {
    uint32_t fields[MOEBIT_MAX_FIELDS];
    uint32_t numerics[MOEBIT_MAX_NUMERICS_KEYS];
    uint32_t presets;
    uint32_t traits;
    uint32_t possible_traits;
} moebit_coverage;

moebit_status moebit_cover(moebit_coverage *coverage, const moebit_round *round,
                           const moebit_file *results, moebit_error *error);

typedef struct moebit_gaps {
    int items; /* values of options, tensors and kinds of data that the registry offers */
    int missing;
    char list[512];
} moebit_gaps;

moebit_gaps moebit_find_gaps(const moebit_coverage *coverage, const moebit_operation *operation);

/* Among the subjects' fast paths and their ways back. No items if no backend counts them. */
moebit_gaps moebit_find_untaken_paths(const moebit_panel *panel);

#endif
