/* One MoE layer of a checkpoint, in the same terms whatever family it comes from. */
#ifndef MOEBIT_IO_CHECKPOINT_LAYER_H
#define MOEBIT_IO_CHECKPOINT_LAYER_H

#include "io/checkpoint/linear.h"
#include "io/checkpoint/names.h"
#include "moebit/moe.h"

typedef enum moebit_part {
    MOEBIT_PART_GATE,
    MOEBIT_PART_UP,
    MOEBIT_PART_DOWN,
    MOEBIT_PART_COUNT,
} moebit_part;

typedef struct moebit_stored_expert {
    moebit_linear parts[MOEBIT_PART_COUNT];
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

typedef struct moebit_stored_layer {
    moebit_block block;
    moebit_model model;
    int64_t hidden, intermediate;
    int32_t routed, shared;           /* a wide shared expert counts as several */
    int32_t first_local, local;       /* the routed experts that were asked for */
    moebit_part first_part;           /* up, if there is no gate */
    moebit_linear router;             /* absent in a layer of the shared expert alone */
    const moebit_entry *routing_bias; /* or NULL */
    moebit_stored_expert *experts;    /* all routed ones, then the shared ones */
} moebit_stored_layer;

/* Opens only the shards that hold the layer, and reads only their headers. The layer is valid as
 * long as the checkpoint; release it with moebit_layer_free, after a failure too. */
moebit_status moebit_layer_read(moebit_checkpoint *checkpoint,
                                const moebit_checkpoint_options *options,
                                moebit_stored_layer *layer, moebit_error *error);
void moebit_layer_free(moebit_stored_layer *layer);

/* selection.c. Adds the shared expert, which may be absent, and narrows the layer. */
moebit_status moebit_layer_select(moebit_stored_layer *layer, const moebit_stored_expert *shared,
                                  const moebit_checkpoint_options *options, moebit_error *error);

/* The expert at an index among those that were asked for, the shared ones last. */
static inline int32_t moebit_layer_expert(const moebit_stored_layer *layer, int32_t index)
{
    return index < layer->local ? layer->first_local + index : layer->routed + index - layer->local;
}

/* model.c. `type` serves if config.json names none; it may be NULL. */
moebit_status moebit_model_read(const moebit_checkpoint *checkpoint, const char *type,
                                moebit_model *model, moebit_error *error);

/* Leaves `*value` as it is if config.json lacks the key. */
moebit_status moebit_model_count(const moebit_checkpoint *checkpoint, const char *key,
                                 int32_t *value, moebit_error *error);

#endif
