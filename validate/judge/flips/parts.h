/* A result that is made of plainer layers: the routed experts' sum, perhaps behind a latent
 * projection, a shared expert that is kept apart, and a norm of the whole. */
#ifndef MOEBIT_VALIDATE_JUDGE_FLIPS_PARTS_H
#define MOEBIT_VALIDATE_JUDGE_FLIPS_PARTS_H

#include "validate/judge/assessment.h"

/* part_cases.c. Close the files that these give. */

/* The weights behind `prefix` as a layer of one expert, without tokens or routing. */
moebit_file *moebit_case_of_part(moebit_judge_state *judge, const moebit_file *whole,
                                 const char *prefix);

/* The result's case with nothing added to the routed experts' output, and no norm behind it. */
moebit_file *moebit_case_without_additions(const moebit_stage_result *result);

/* The same without the latent projections, so that it starts and ends in their space. */
moebit_file *moebit_case_of_routed_sum(const moebit_stage_result *result,
                                       const moebit_numerics *numerics);

/* The shared expert on the result's tokens, with a weight of 1. Fits `numerics` to it. */
moebit_file *moebit_case_of_shared(const moebit_stage_result *result, moebit_numerics *numerics);

/* maps.c */

/* How a row reaches a later one: through a norm, a gain for each column and a matrix, each if
 * there is one, and a factor. */
typedef struct moebit_row_map {
    int64_t from, to;    /* columns */
    const float *source; /* [rows, from]: ours */
    bool normalizes;
    const float *gains;  /* [from] */
    const float *matrix; /* [to, from] */
    float *sizes;        /* [from]: the squared norms of its columns */
    float *factors;      /* by row */
    float *work;
} moebit_row_map;

/* Fits the factors, so that the source gives `target`, [rows, to]. */
bool moebit_map_fit(moebit_judge_state *judge, moebit_row_map *map, const float *target,
                    int64_t rows);

/* Adds to `change` what becomes of a change of the source's row. */
void moebit_map_push(const moebit_row_map *map, int64_t row, const float *of_source, float *change);

/* The change of the source's row that comes nearest to giving `change`. */
void moebit_map_pull(const moebit_row_map *map, int64_t row, const float *change, float *of_source);

/* The norm of what the source's row becomes. */
double moebit_map_size(const moebit_row_map *map, int64_t row);

/* explain.c */

typedef struct moebit_ranked_row {
    float distance;
    int64_t row;
} moebit_ranked_row;

/* Takes every flip that it finds out of those rows of a plain layer. Only a `thorough` look settles
 * the ties of x, and says where an error comes from. */
bool moebit_explain_part(const moebit_stage_result *result, moebit_assessment *assessment,
                         const moebit_ranked_row *rows, int64_t count, bool thorough);

/* Whether a layer's own flips can be told apart. */
bool moebit_has_plain_flips(const moebit_stage_result *result, const moebit_numerics *numerics);

/* parts.c */

typedef struct moebit_assembly moebit_assembly;

bool moebit_has_parts(const moebit_stage_result *result);

/* NULL if the result cannot be taken apart. */
moebit_assembly *moebit_assembly_open(const moebit_stage_result *result,
                                      moebit_assessment *assessment);
bool moebit_assembly_explain(moebit_assembly *whole, const moebit_ranked_row *rows, int64_t count);
void moebit_assembly_close(moebit_assembly *whole);

#endif
