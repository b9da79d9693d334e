/* One MoE layer of a checkpoint, in the same terms whatever family it comes from. */
#ifndef MOEBIT_IO_CHECKPOINT_LAYER_H
#define MOEBIT_IO_CHECKPOINT_LAYER_H

#include "io/checkpoint/linear.h"
#include "io/checkpoint/names.h"

typedef enum moebit_part {
    MOEBIT_PART_GATE,
    MOEBIT_PART_UP,
    MOEBIT_PART_DOWN,
    MOEBIT_PART_COUNT,
} moebit_part;

typedef struct moebit_stored_expert {
    moebit_linear parts[MOEBIT_PART_COUNT];
} moebit_stored_expert;

static inline int64_t moebit_expert_width(const moebit_stored_expert *expert) /* 0 if absent */
{
    return expert->parts[MOEBIT_PART_UP].rows;
}

/* What is absent has no rows, or is NULL. */
typedef struct moebit_stored_layer {
    moebit_block block;
    moebit_model model;
    int64_t token_size;           /* the model's hidden size */
    int64_t hidden, intermediate; /* of the routed experts; the first differs in a latent layer */
    int32_t routed, shared;       /* a wide shared expert counts as several */
    int32_t first_local, local;   /* the routed experts that were asked for */
    int32_t shared_elsewhere;     /* those among `experts` that another rank's part holds */
    moebit_part first_part;       /* up, if there is no gate */
    moebit_linear router, shared_router;
    const moebit_entry *vectors[MOEBIT_VECTOR_COUNT], *hash_table;
    moebit_stored_expert *experts;     /* all routed ones, then the shared ones */
    moebit_stored_expert shared_apart; /* a shared expert that cannot be among those */
    moebit_stored_expert latent;       /* up projects into the experts' space, and down back */
} moebit_stored_layer;

/* Opens only the shards that hold the layer, and reads only their headers. The layer is valid as
 * long as the checkpoint; release it with moebit_layer_free, after a failure too. Of the options it
 * reads `layer` and `prefix`. */
moebit_status moebit_layer_read(moebit_checkpoint *checkpoint,
                                const moebit_checkpoint_options *options,
                                moebit_stored_layer *layer, moebit_error *error);
void moebit_layer_free(moebit_stored_layer *layer);

/* When the shared expert moves among the others, if its width and activation allow that. */
typedef enum moebit_joining {
    MOEBIT_JOIN_NEVER,
    MOEBIT_JOIN_IF_ALIKE,
    MOEBIT_JOIN_ANY_FORMAT,
} moebit_joining;

/* selection.c. Follows moebit_layer_read, and narrows the layer to what the options ask for. */
moebit_status moebit_layer_select(moebit_stored_layer *layer,
                                  const moebit_checkpoint_options *options, moebit_joining joining,
                                  moebit_error *error);

/* A layer of `shared_apart` or of `latent` alone. It borrows from `layer`, and is not freed. */
moebit_stored_layer moebit_layer_of_shared(moebit_stored_layer *layer);
moebit_stored_layer moebit_layer_of_latent(moebit_stored_layer *layer);

static inline bool moebit_layer_norms_rows(const moebit_stored_layer *layer)
{
    return layer->vectors[MOEBIT_VECTOR_ROW_NORM] || layer->vectors[MOEBIT_VECTOR_EXPERT_NORM];
}

/* The expert at an index among those that were asked for, the shared ones last. */
static inline int32_t moebit_layer_expert(const moebit_stored_layer *layer, int32_t index)
{
    return index < layer->local ? layer->first_local + index : layer->routed + index - layer->local;
}

#endif
