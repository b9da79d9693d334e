/* One MoE layer of a checkpoint, in the same terms whatever family it comes from. */
#ifndef MOEBIT_IO_CHECKPOINT_LAYER_H
#define MOEBIT_IO_CHECKPOINT_LAYER_H

#include "io/checkpoint.h"
#include "moebit/moebit.h"

#define MOEBIT_FIRST_MOE_LAYER (-1)

/* Float elements of a stored tensor, as [outputs, inputs]. Offsets and steps count elements. */
typedef struct moebit_stored_matrix {
    const moebit_entry *entry; /* NULL if there is no such matrix */
    int64_t offset;
    int64_t rows, row_step;
    int64_t cols, col_step;
} moebit_stored_matrix;

typedef struct moebit_projection {
    moebit_stored_matrix weight;
    moebit_stored_matrix bias; /* one row */
} moebit_projection;

typedef struct moebit_stored_expert {
    moebit_projection gate, up, down;
} moebit_stored_expert;

/* What config.json says, with the family's defaults filled in. */
typedef struct moebit_model {
    const char *type;
    moebit_route_args route; /* without tensors */
    moebit_router_weight_on_input router_weight_on_input;
    moebit_activation activation;
    float swiglu_alpha, swiglu_beta, swiglu_limit;
    bool interleaved; /* gate and up alternate in a fused tensor */
} moebit_model;

typedef struct moebit_layer {
    char block[512]; /* what its tensors' names start with, as in "model.layers.3.mlp." */
    moebit_model model;
    int64_t hidden, intermediate;
    int32_t routed, shared; /* a wide shared expert counts as several */
    moebit_projection router;
    moebit_stored_matrix routing_bias;
    moebit_stored_expert *experts; /* the shared ones last */
} moebit_layer;

/* Opens only the shards that hold the layer. `prefix` is what comes before "layers." in its names,
 * or NULL if there is no choice. The layer is valid as long as the checkpoint; release it with
 * moebit_layer_free, after a failure too. */
moebit_status moebit_layer_read(moebit_checkpoint *checkpoint, int64_t index, const char *prefix,
                                moebit_layer *layer, moebit_error *error);
void moebit_layer_free(moebit_layer *layer);

moebit_status moebit_model_read(const moebit_checkpoint *checkpoint, moebit_model *model,
                                moebit_error *error);

/* Leaves `*value` as it is if config.json lacks the key. */
moebit_status moebit_model_count(const moebit_checkpoint *checkpoint, const char *key,
                                 int32_t *value, moebit_error *error);

/* Copies the matrix to rows without gaps. */
void moebit_stored_matrix_copy(const moebit_stored_matrix *matrix, void *to);

#endif
