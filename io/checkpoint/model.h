/* What a family and config.json together say of one layer. */
#ifndef MOEBIT_IO_CHECKPOINT_MODEL_H
#define MOEBIT_IO_CHECKPOINT_MODEL_H

#include "io/checkpoint/family.h"
#include "moebit/moe.h"

/* A block's float tensors beside its linear modules, as a case names them, and their shapes. */
#define MOEBIT_VECTORS(X)                                   \
    X(ROUTING_BIAS, routing_bias, ONE, EXPERTS)             \
    X(PER_EXPERT_SCALE, per_expert_scale, ONE, EXPERTS)     \
    X(GATE_NORM, gate_norm_weight, ONE, TOKEN)              \
    X(LATENT_IN_NORM, latent_in_norm_weight, ONE, HIDDEN)   \
    X(LATENT_OUT_NORM, latent_out_norm_weight, ONE, HIDDEN) \
    X(ROW_NORM, norm_weight, ONE, HIDDEN)                   \
    X(EXPERT_NORM, expert_norm_weight, EXPERTS, HIDDEN)     \
    X(SHARED_NORM, shared_expert_norm_weight, ONE, TOKEN)   \
    X(OUTPUT_BIAS, output_bias, ONE, HIDDEN)

#define MOEBIT_VECTOR_VALUE(id, ...) MOEBIT_VECTOR_##id,
typedef enum moebit_vector {
    MOEBIT_VECTORS(MOEBIT_VECTOR_VALUE) MOEBIT_VECTOR_COUNT
} moebit_vector;

/* Here and below, a name is relative to the block and lists alternatives, or is NULL. */
typedef struct moebit_expert_names {
    const char *gate, *up, *gate_up, *down;
} moebit_expert_names;

typedef struct moebit_block_names {
    const char *block, *router, *other_models;
    moebit_expert_names routed, shared;
    const char *shared_owner, *shared_router;
    const char *latent_in, *latent_out, *hash_table;
    const char *vectors[MOEBIT_VECTOR_COUNT];
    const char *interleaved, *transposed, *ignored;
} moebit_block_names;

/* A size that the tensors must have if config.json states it. */
typedef struct moebit_size {
    int32_t value;              /* -1 if not even the family has one */
    char key[MOEBIT_WORD_SIZE]; /* empty unless stated */
} moebit_size;

typedef struct moebit_nonlinearity {
    moebit_activation kind;
    float swiglu_alpha, swiglu_beta, swiglu_limit, situ_beta, situ_linear_beta;
} moebit_nonlinearity;

typedef struct moebit_model {
    const char *type;
    moebit_block_names names;
    moebit_size hidden, intermediate, experts, shared_experts, shared_size, latent, hash_layers;
    bool router_bias, expert_bias, shared_bias, latent_bias; /* that there must be one */

    moebit_route_args route;     /* without tensors */
    bool divides_logits_by_root; /* of the hidden size */
    moebit_router_weight_on_input router_weight_on_input;
    bool apply_routed_scale_to_output;
    bool averages; /* the routed experts' sum and the shared expert */

    moebit_nonlinearity activation, shared_activation;
    float eps, latent_norm_eps, gain_center;
    bool weight_before_norm;
} moebit_model;

/* The names that suffice to find a block. */
moebit_status moebit_model_names(const moebit_family *family, moebit_block_names *names,
                                 moebit_error *error);

moebit_status moebit_model_read(moebit_family *family, const moebit_config *config,
                                moebit_model *model, moebit_error *error);

#endif
